// A program written for NCCL. "conformance" lists its cases, and "conformance NAME" runs one.
#ifndef HARNESS_H
#define HARNESS_H

#include <nccl.h>
#include <pthread.h>
#include <rccl/rccl.h>
#include <stdbool.h>

#define CASE(name)                                                                    \
  static void name(void);                                                             \
  __attribute__((constructor)) static void enrol_##name(void) { enrol(#name, name); } \
  static void name(void)
void enrol(const char* name, void (*run)(void));

#define CHECK(condition) ((condition) ? (void)0 : give_up(__FILE__, __LINE__, #condition, ""))
#define OK(call) GIVES(call, ncclSuccess, "")
// Also requires the last error to contain the text.
#define GIVES(call, result, text) expect(__FILE__, __LINE__, #call, call, result, text)
void give_up(const char* file, int line, const char* what, const char* detail);
void expect(const char* file, int line, const char* call, ncclResult_t got, ncclResult_t wanted, const char* text);

#define MAX_RANKS 4

// What ranks share, outside the library.
typedef struct {
  ncclUniqueId id;
  ncclComm_t comms[MAX_RANKS];
  pthread_barrier_t barrier;
} world;

typedef struct {
  int rank, size;
  ncclComm_t comm;  // destroyed when the rank returns, unless it has been set to null
  cudaStream_t stream;
  world* world;
} rank;

// Each rank has joined when its body starts.
void in_threads(int size, void (*body)(rank*));
// The victim must die by SIGKILL. It is -1 if there is none.
void in_processes(int size, void (*body)(rank*), int victim);
void barrier(rank* r);
// Runs the body in a child, which must exit normally.
void in_child(void (*body)(void));

// Whether the core has the GPU emulator, whose device memory the host can read. Buffers are then on its GPU.
bool emulated(void);
cudaStream_t new_stream(ncclComm_t comm);
void synchronize(cudaStream_t stream);
// Holds start + i at i, until the process exits.
int* new_ints(size_t count, int start);

// Polls until the communicator is no longer in progress.
ncclResult_t settle(ncclComm_t comm);
// Polls until the communicator has failed.
ncclResult_t await_failure(ncclComm_t comm);
// Requires a sum over the communicator to be right.
void check_sum(ncclComm_t comm, cudaStream_t stream);
void pause_briefly(void);

#endif
