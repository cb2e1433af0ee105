// The interface of libshoal-core.so, the Go library that all front ends of a process share.
//
// It is private: a front end works only with the core of its own build. Any thread may call any function.
// Each returns a shoal_status, and fills in the error only for a failure.
#ifndef SHOAL_CORE_H
#define SHOAL_CORE_H

#include <stddef.h>
#include <stdint.h>

// Raised whenever anything here changes.
#define SHOAL_CORE_VERSION 10

typedef enum {
  SHOAL_OK,
  SHOAL_INVALID,  // this and the next six are the Go package's kinds of error
  SHOAL_CLOSED,
  SHOAL_MISMATCH,
  SHOAL_RANK_LOST,
  SHOAL_TIMEOUT,
  SHOAL_ABORTED,
  SHOAL_DEVICE,
  SHOAL_SYSTEM,     // any other failure
  SHOAL_FORKED,     // the process was forked from one that had loaded the core
  SHOAL_REENTERED,  // the caller is a signal handler that has interrupted a call of the core
} shoal_status;

typedef struct {
  char message[2048];
} shoal_error;

// Handles are numbers that are never reused, so a stale one is an error and no crash. Zero is none.
typedef uint64_t shoal_comm;
typedef uint64_t shoal_scope;  // lets another thread cancel what waits under it
typedef uint64_t shoal_work;
typedef uint64_t shoal_queue;  // of work that has ended
typedef uint64_t shoal_registration;
typedef uint64_t shoal_window;

typedef struct {
  char bytes[128];
} shoal_id;

// How a function waits. A null pointer and a zeroed struct both mean until SHOAL_TIMEOUT, or without it for ever.
typedef struct {
  shoal_scope scope;
  int64_t timeout_ns;
  // If set, it is called on the waiting thread about every idle_ns while a wait lasts. It may abort or close the
  // same communicator, but make no other call on it. A result other than zero cancels the wait, which fails the
  // communicator. During a join it may raise timeout_ns.
  int (*idle)(void* argument);
  void* idle_argument;
  int64_t idle_ns;
} shoal_wait;

typedef enum {
  SHOAL_ALL_REDUCE,
  SHOAL_REDUCE,
  SHOAL_BROADCAST,
  SHOAL_ALL_GATHER,
  SHOAL_REDUCE_SCATTER,
  SHOAL_GATHER,
  SHOAL_SCATTER,
  SHOAL_ALL_TO_ALL,
  SHOAL_ALL_GATHER_V,
  SHOAL_REDUCE_SCATTER_V,
  SHOAL_ALL_TO_ALL_V,
  SHOAL_SEND,
  SHOAL_RECV,
  SHOAL_BARRIER,
  // These two are for host memory. A receive takes the earliest send with its tag, whatever was sent before that,
  // and compares no types: the send may have fewer bytes, and fails the communicator if it has more. No timeout runs
  // and nobody is called late while no thread waits for the call in run, wait_for or finish, whose timeout then
  // replaces the communicator's. A communicator's sends and receives on the host all have tags, or none has.
  SHOAL_SEND_TAGGED,
  SHOAL_RECV_TAGGED,
  // As SHOAL_ALL_TO_ALL_V, but its four arrays lie where its buffers do, and a GPU reads them when the call runs.
  SHOAL_ALL_TO_ALL_DYNAMIC,
  // These four are one-sided. In a group, puts and signals go first, and waits last. A wait takes count signals.
  SHOAL_PUT,
  SHOAL_PUT_SIGNAL,
  SHOAL_SIGNAL,
  SHOAL_WAIT_SIGNAL,
} shoal_collective;

// How many counters of signals a rank has for each peer.
enum { SHOAL_COUNTERS = 512 };

// As the peer of SHOAL_RECV_TAGGED.
enum { SHOAL_ANY_RANK = -1 };

// Types, and operations up to the average, have NCCL's numbers. As in RCCL, the 8-bit floats are the
// communicator's GPU's own.
enum { SHOAL_INT8, SHOAL_UINT8, SHOAL_INT32, SHOAL_UINT32, SHOAL_INT64, SHOAL_UINT64 };
enum { SHOAL_FLOAT16 = 6, SHOAL_FLOAT32, SHOAL_FLOAT64, SHOAL_BFLOAT16, SHOAL_FLOAT8_E4M3, SHOAL_FLOAT8_E5M2 };
// These formats are the same on every device.
enum { SHOAL_FLOAT8_E4M3_FNUZ = 12, SHOAL_FLOAT8_E5M2_FNUZ, SHOAL_FLOAT8_E4M3_OCP, SHOAL_FLOAT8_E5M2_OCP };
// 16-bit integers are for host memory. A bool is a byte of 0 or 1, whose sum is its or; bools have no average.
// A front end passes a complex number as two floats, and moves any other type as bytes.
enum { SHOAL_INT16 = 16, SHOAL_UINT16, SHOAL_BOOL };
enum { SHOAL_SUM, SHOAL_PROD, SHOAL_MAX, SHOAL_MIN, SHOAL_AVG, SHOAL_AND, SHOAL_OR, SHOAL_XOR };

// Where a call's buffers are.
enum {
  SHOAL_ON_HOST,
  SHOAL_ON_STREAM,  // on the GPU; the call is complete once it is queued on its stream
  SHOAL_ON_DEVICE,  // on the GPU; the call follows the default stream, and is waited for
  // SHOAL_ON_STREAM if the GPU can reach them or there are no elements, and otherwise SHOAL_ON_HOST
  SHOAL_ANYWHERE,
};

enum { SHOAL_NO_FACTOR, SHOAL_FACTOR_VALUE, SHOAL_FACTOR_ADDRESS };
// The first of each of these four leaves the choice to the communicator's settings.
enum {
  SHOAL_COMPRESS_DEFAULT,
  SHOAL_COMPRESS_OFF,
  SHOAL_COMPRESS_FP8,
  SHOAL_COMPRESS_INT8,
  SHOAL_COMPRESS_AUTO,
  SHOAL_COMPRESS_INT6,
  SHOAL_COMPRESS_INT4
};
enum { SHOAL_ANY_ALGORITHM, SHOAL_ONE_SHOT, SHOAL_RING, SHOAL_TREE, SHOAL_PAT };
enum { SHOAL_ANY_PROTOCOL, SHOAL_LL, SHOAL_LL128, SHOAL_SIMPLE };
enum { SHOAL_CTAS_DEFAULT, SHOAL_CTAS_USED, SHOAL_CTAS_ZERO };
enum { SHOAL_MEMORY_ORDINARY, SHOAL_MEMORY_PINNED, SHOAL_MEMORY_DEVICE };
// A private segment is one of a graph's pool or of the program's own, whether expandable or not.
enum { SHOAL_SEGMENT_ORDINARY, SHOAL_SEGMENT_EXPANDABLE, SHOAL_SEGMENT_PRIVATE };
enum { SHOAL_LOG_TRACE = -4, SHOAL_LOG_INFO = 0, SHOAL_LOG_WARN = 4 };

enum { SHOAL_NO_SCALE, SHOAL_SCALE_GIVEN, SHOAL_SCALES_WRITTEN };

// What follows an all-reduce's sums, which go to its dst. The Go package's RMSNorm has the rules.
typedef struct {
  const void *residual, *weight;
  void *out, *scales;
  uint64_t hidden, scale_count, group;
  float epsilon;
  int32_t out_type, scaling, has_residual, offset_weight;
} shoal_rms_norm;

// A buffer that a rank does not use may be null.
typedef struct {
  shoal_comm comm;
  int32_t collective, type, op;
  int32_t root;  // or the peer
  int32_t place, compression;
  void* dst;
  const void* src;
  uint64_t count;  // of elements in one rank's part, as in NCCL; the forms with per-rank counts ignore it
  void* stream;
  // One element count for each rank, in host memory. Only an all-to-all uses all four: an all-gather has
  // dst_counts, and a reduce-scatter src_counts.
  const int64_t *dst_counts, *dst_offsets, *src_counts, *src_offsets;
  // What a sum first multiplies this rank's elements by: one element's bytes, or its address.
  uint64_t factor;
  int32_t factor_kind;
  int32_t tag;
  // Unless it is null, a tagged receive stores the sender's rank here before it ends.
  int32_t* source;
  // The elements that dst has room for in a dynamic all-to-all, whose count is that of src.
  uint64_t dst_room;
  // A put goes to this many bytes from the start of the peer's part of the window.
  shoal_window window;
  uint64_t offset;
  int32_t counter;
  uint8_t algorithm, protocol, cta_policy;
  // An all-reduce may have one of these two.
  const void* bias;
  const shoal_rms_norm* norm;
} shoal_call;

typedef struct {
  shoal_id id;
  int32_t rank, size;
  int32_t device;  // an ordinal, or -1 for host memory only
  // "SHOAL_NAME=value", for settings that the environment does not give. Null, or ended by a null.
  const char* const* defaults;
  // The IDs after the first, whose processes share the work of the rendezvous.
  const shoal_id* more_ids;
  int32_t more_id_count;
  // What messages call the communicator, and each rank's number in the whole job. Either may be null.
  const char* name;
  const int32_t* job_ranks;
} shoal_membership;

typedef struct {
  uint64_t suspendable, persistent;  // the bytes that suspend frees, or has freed, and the rest
  int32_t suspended;
} shoal_gpu_memory_use;

// Dispatch and combine. The Go package's Experts documents them. Their buffers are on the communicator's GPU, if it has
// one.
typedef uint64_t shoal_experts;
enum { SHOAL_DISPATCH, SHOAL_COMBINE, SHOAL_COMBINE_GRADIENT };
enum { SHOAL_SCALED_LENGTH = 128 };

typedef struct {
  int64_t experts, top_k, hidden, max_tokens;
  int64_t max_rows, routing_length;  // open_experts sets both, and takes zero rows for the worst case
  int32_t type;
} shoal_expert_config;

typedef struct {
  void* address;
  int64_t count;
  int32_t type;
} shoal_buffer;

// A buffer that the call does not use is zero. In a gradient, tokens and rows hold gradients.
typedef struct {
  shoal_experts experts;
  int32_t kind;
  void* stream;
  shoal_buffer tokens, ids, weights, rows, scales, counts, routing, outputs, weight_gradients;
} shoal_expert_call;

// X(name, parameters, arguments) for each function. The library exports it as shoal_name.
#define SHOAL_CORE_FUNCTIONS(X)                                                                                        \
  /* Does nothing, but fails as every function does on a thread that cannot use the core. */                           \
  X(check_thread, (shoal_error * e), (e))                                                                              \
  /* Has the listener called, on any thread, with each warning about a late rank. */                                   \
  X(on_lateness, (void (*listener)(const char* text), shoal_error* e), (listener, e))                                  \
  /* Without a usable GPU the ordinal is -1, which is no failure, and the error says why. */                           \
  X(current_device, (int* ordinal, shoal_error* e), (ordinal, e))                                                      \
  X(device_count, (int* count, shoal_error* e), (count, e))                                                            \
  /* These start the GPU's driver, as the two above do. */                                                             \
  X(memory_kind, (const void* address, int* kind, shoal_error* e), (address, kind, e))                                 \
  X(memory_alloc, (int device, size_t bytes, void** address, shoal_error* e), (device, bytes, address, e))             \
  X(memory_free, (void* address, shoal_error* e), (address, e))                                                        \
  X(record_event, (int device, void* event, void* stream, shoal_error* e), (device, event, stream, e))                 \
  /* Asks without disturbing a capture. On AMD the event must be a timed one. */                                       \
  X(event_done, (int device, void* event, int* done, shoal_error* e), (device, event, done, e))                        \
  /* The subsystem is one of NCCL_DEBUG_SUBSYS's names. */                                                             \
  X(log, (int level, const char* subsystem, const char* text, shoal_error* e), (level, subsystem, text, e))            \
  /* Lists NCCL's variables that Shoal reads, in order and for good. */                                                \
  X(nccl_variables, (const char*** names, int* count, shoal_error* e), (names, count, e))                              \
  /* The caller frees the value, which is empty if the variable is not set and has no plain default. */                \
  X(nccl_variable, (const char* name, char** value, shoal_error* e), (name, value, e))                                 \
  X(scope_new, (shoal_scope * scope, shoal_error * e), (scope, e))                                                     \
  /* Cancels what waits under the scope, and frees it. */                                                              \
  X(scope_end, (shoal_scope scope, shoal_error * e), (scope, e))                                                       \
  X(new_id, (shoal_id * id, shoal_error * e), (id, e))                                                                 \
  /* A world of one ignores its id. */                                                                                 \
  X(join, (const shoal_membership* m, const shoal_wait* w, shoal_comm* comm, shoal_error* e), (m, w, comm, e))         \
  X(split, (shoal_comm comm, int color, int key, const shoal_wait* w, shoal_comm* child, shoal_error* e),              \
    (comm, color, key, w, child, e))                                                                                   \
  /* Only the ranks that stay call it. It works after a failure or an abort, and leaves the parent open. To take */    \
  /* in new ranks, abort and close the communicator and join another. */                                               \
  X(shrink, (shoal_comm comm, const int* excluded, int count, const shoal_wait* w, shoal_comm* child, shoal_error* e), \
    (comm, excluded, count, w, child, e))                                                                              \
  X(describe, (shoal_comm comm, int* rank, int* size, shoal_error* e), (comm, rank, size, e))                          \
  X(set_name, (shoal_comm comm, const char* name, shoal_error* e), (comm, name, e))                                    \
  /* Returns the failure that has stuck to the communicator. */                                                        \
  X(health, (shoal_comm comm, shoal_error * e), (comm, e))                                                             \
  /* Lists the ranks that this failure blames, in ascending order and in room for all ranks. After a timeout they */   \
  /* are those that did not come, so a barrier with a timeout and then this make a monitored barrier. */               \
  X(culprits, (shoal_comm comm, int* ranks, int* count, shoal_error* e), (comm, ranks, count, e))                      \
  /* Replaces SHOAL_TIMEOUT for this rank's calls, those under way too. Zero means none. Unlike a call's own */        \
  /* timeout it costs a call nothing, and covers queued kernels. */                                                    \
  X(set_timeout, (shoal_comm comm, int64_t timeout_ns, shoal_error* e), (comm, timeout_ns, e))                         \
  /* Whether no call is queued or under way. */                                                                        \
  X(idle, (shoal_comm comm, int* idle, shoal_error* e), (comm, idle, e))                                               \
  /* These two are collective. The first frees a GPU's queues, and calls on it are refused until the second. */        \
  X(suspend, (shoal_comm comm, const shoal_wait* w, shoal_error* e), (comm, w, e))                                     \
  X(resume, (shoal_comm comm, const shoal_wait* w, shoal_error* e), (comm, w, e))                                      \
  X(gpu_memory, (shoal_comm comm, shoal_gpu_memory_use * use, shoal_error * e), (comm, use, e))                        \
  /* What the cost model predicts for calls, which are not made. */                                                    \
  X(estimate, (const shoal_call* calls, size_t count, int64_t* ns, shoal_error* e), (calls, count, ns, e))             \
  X(abort, (shoal_comm comm, shoal_error * e), (comm, e))                                                              \
  /* Waits for queued kernels, unless the communicator has failed. Other threads' calls on it end. */                  \
  X(close, (shoal_comm comm, shoal_error * e), (comm, e))                                                              \
  /* Peers map the device memory, with no call on their part. Without r, it stays registered until close. */           \
  X(register_memory, (shoal_comm comm, void* address, size_t bytes, shoal_registration* r, shoal_error* e),            \
    (comm, address, bytes, r, e))                                                                                      \
  /* Waits, for a second at most, for the calls that use the memory and for the peers to unmap it. */                  \
  X(deregister_memory, (shoal_comm comm, shoal_registration r, shoal_error * e), (comm, r, e))                         \
  /* Whether the settings ask for a caching allocator's segments. It must come before the next two. */                 \
  X(wants_segments, (int* wanted, shoal_error* e), (wanted, e))                                                        \
  /* Every communicator may register this device memory when its calls use it, until remove_segment. */                \
  X(add_segment, (void* address, size_t bytes, int kind, shoal_error* e), (address, bytes, kind, e))                   \
  /* Waits for the calls that use the range, and then as deregister_memory. It must precede any reuse. */              \
  X(remove_segment, (void* address, size_t bytes, shoal_error* e), (address, bytes, e))                                \
  /* Collective. Peers may then put into the memory, which is on the GPU if the communicator has one, and */           \
  /* collectives reach it directly. The ranks' sizes may differ. */                                                    \
  X(open_window,                                                                                                       \
    (shoal_comm comm, void* address, size_t bytes, const shoal_wait* w, shoal_window* window, shoal_error* e),         \
    (comm, address, bytes, w, window, e))                                                                              \
  /* Collective, and returns when all ranks' puts have landed. Whatever the outcome, release_window must follow. */    \
  X(close_window, (shoal_window window, const shoal_wait* w, shoal_error* e), (window, w, e))                          \
  /* Frees the handle, and closes the window on this rank alone, as deregister_memory would. */                        \
  X(release_window, (shoal_window window, shoal_error * e), (window, e))                                               \
  /* The address of a rank's part is null unless that is mapped here. */                                               \
  X(window_part, (shoal_window window, int rank, void** address, size_t* bytes, shoal_error* e),                       \
    (window, rank, address, bytes, e))                                                                                 \
  /* Collective. It lets ranks signal each other before their first window. */                                         \
  X(enable_signals, (shoal_comm comm, const shoal_wait* w, shoal_error* e), (comm, w, e))                              \
  /* Makes calls that progress together. If one has a bad argument, none is made. */                                   \
  X(run, (const shoal_call* calls, size_t count, const shoal_wait* w, shoal_error* e), (calls, count, w, e))           \
  /* As run, but returns once they have started. The timeout runs from now. The work must be finished, once, */        \
  /* unless it is 0, which says that the calls have succeeded already. */                                              \
  X(start, (const shoal_call* calls, size_t count, int64_t timeout_ns, shoal_work* work, shoal_error* e),              \
    (calls, count, timeout_ns, work, e))                                                                               \
  /* Makes work that ends when all that is now on the stream has. One under capture is SHOAL_INVALID. */               \
  X(mark_stream, (shoal_comm comm, void* stream, shoal_work* work, shoal_error* e), (comm, stream, work, e))           \
  /* Whether the work has ended, well or not. It never waits. */                                                       \
  X(test, (shoal_work work, int* done, shoal_error* e), (work, done, e))                                               \
  /* Waits for the work and returns its outcome, but keeps it: any threads may call this, at once and again. */        \
  /* A limit above zero ends the wait with done at zero and no harm, where w's timeout fails the communicator. */      \
  X(wait_for, (shoal_work work, const shoal_wait* w, int64_t limit_ns, int* done, shoal_error* e),                     \
    (work, w, limit_ns, done, e))                                                                                      \
  /* As wait_for without a limit, and frees the work. */                                                               \
  X(finish, (shoal_work work, const shoal_wait* w, shoal_error* e), (work, w, e))                                      \
  X(queue_new, (shoal_queue * queue, shoal_error * e), (queue, e))                                                     \
  /* Puts the token on the queue once the work has ended, well or not, even if nobody waits for it or it is */         \
  /* finished first. Closing its communicator ends it. Work is watched at most once. */                                \
  X(watch, (shoal_work work, shoal_queue queue, uint64_t token, shoal_error* e), (work, queue, token, e))              \
  /* Sleeps until there is a token, and takes the oldest. Any number of threads may. */                                \
  X(queue_next, (shoal_queue queue, uint64_t* token, shoal_error* e), (queue, token, e))                               \
  /* From now on queue_next does not sleep: it gives the tokens of work that has ended, and then SHOAL_CLOSED, */      \
  /* which frees the queue. */                                                                                         \
  X(queue_end, (shoal_queue queue, shoal_error * e), (queue, e))                                                       \
  /* The first two are collective. The third drops the handle, and leaves the memory to the communicator. */           \
  X(open_experts, (shoal_comm comm, shoal_expert_config * c, const shoal_wait* w, shoal_experts* x, shoal_error* e),   \
    (comm, c, w, x, e))                                                                                                \
  X(close_experts, (shoal_experts x, const shoal_wait* w, shoal_error* e), (x, w, e))                                  \
  X(forget_experts, (shoal_experts x, shoal_error * e), (x, e))                                                        \
  X(run_experts, (const shoal_expert_call* call, const shoal_wait* w, shoal_error* e), (call, w, e))                   \
  X(wait_for_stream, (shoal_comm comm, void* stream, const shoal_wait* w, shoal_error* e), (comm, stream, w, e))

#define SHOAL_CORE_MEMBER(name, parameters, arguments) int(*name) parameters;

typedef struct {
  SHOAL_CORE_FUNCTIONS(SHOAL_CORE_MEMBER)
} shoal_core;

#endif
