#define _GNU_SOURCE
#include "harness.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static struct {
  const char* name;
  void (*run)(void);
} cases[128];
static int case_count;

void enrol(const char* name, void (*run)(void)) {
  cases[case_count].name = name;
  cases[case_count++].run = run;
}

int main(int argc, char** argv) {
  for (int i = 0; i < case_count; i++) {
    if (argc == 1) {
      puts(cases[i].name);
    } else if (strcmp(argv[1], cases[i].name) == 0) {
      cases[i].run();
      return 0;
    }
  }
  return argc == 1 ? 0 : 2;
}

void give_up(const char* file, int line, const char* what, const char* detail) {
  fprintf(stderr, "%s:%d: %s %s\nlast error: %s\n", file, line, what, detail, ncclGetLastError(NULL));
  _exit(1);
}

void expect(const char* file, int line, const char* call, ncclResult_t got, ncclResult_t wanted, const char* text) {
  if (got == wanted && strstr(ncclGetLastError(NULL), text)) return;
  char detail[256];
  snprintf(detail, sizeof detail, "gave %d, want %d with \"%s\"", got, wanted, text);
  give_up(file, line, call, detail);
}

static void* emulator_function(const char* name) {
  void* core = dlopen("libshoal-core.so", RTLD_NOW | RTLD_NOLOAD);
  return core && !getenv("WITHOUT_EMULATOR") ? dlsym(core, name) : NULL;
}

bool emulated(void) { return emulator_function("emulator_new_stream"); }

cudaStream_t new_stream(ncclComm_t comm) {
  int device;
  OK(ncclCommCuDevice(comm, &device));
  cudaStream_t (*create)(int) = emulator_function("emulator_new_stream");
  return create ? create(device) : NULL;
}

void synchronize(cudaStream_t stream) {
  void (*wait)(cudaStream_t) = emulator_function("emulator_synchronize");
  if (!wait) return;
  // The emulator is Go that this calls without going through the core's entry.
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &previous);
  wait(stream);
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

int* new_ints(size_t count, int start) {
  int* values = NULL;
  if (emulated()) {
    OK(ncclMemAlloc((void**)&values, count * sizeof *values));
  } else {
    CHECK(values = malloc(count * sizeof *values));
  }
  for (size_t i = 0; i < count; i++) values[i] = start + i;
  return values;
}

void pause_briefly(void) { usleep(2000); }

ncclResult_t settle(ncclComm_t comm) {
  for (ncclResult_t state;; pause_briefly()) {
    OK(ncclCommGetAsyncError(comm, &state));
    if (state != ncclInProgress) return state;
  }
}

ncclResult_t await_failure(ncclComm_t comm) {
  while (settle(comm) == ncclSuccess) pause_briefly();
  return settle(comm);
}

void check_sum(ncclComm_t comm, cudaStream_t stream) {
  int own, size;
  OK(ncclCommUserRank(comm, &own));
  OK(ncclCommCount(comm, &size));
  int* values = new_ints(100, own);
  OK(ncclAllReduce(values, values, 100, ncclInt, ncclSum, comm, stream));
  synchronize(stream);
  for (int i = 0; i < 100; i++) CHECK(values[i] == size * i + size * (size - 1) / 2);
}

static world* new_world(int size) {
  world* w = mmap(NULL, sizeof *w, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  CHECK(w != MAP_FAILED);
  pthread_barrierattr_t shared;
  pthread_barrierattr_init(&shared);
  pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&w->barrier, &shared, size);
  return w;
}

void barrier(rank* r) { pthread_barrier_wait(&r->world->barrier); }

typedef struct {
  rank rank;
  void (*body)(rank*);
} role;

static void* play(void* argument) {
  role* own = argument;
  rank* r = &own->rank;
  if (r->rank == 0) OK(ncclGetUniqueId(&r->world->id));
  barrier(r);
  OK(ncclCommInitRank(&r->comm, r->size, r->world->id, r->rank));
  r->world->comms[r->rank] = r->comm;
  r->stream = new_stream(r->comm);
  barrier(r);
  own->body(r);
  OK(ncclCommDestroy(r->comm));
  return NULL;
}

void in_threads(int size, void (*body)(rank*)) {
  world* w = new_world(size);
  role roles[MAX_RANKS];
  pthread_t threads[MAX_RANKS];
  for (int i = 0; i < size; i++) {
    roles[i] = (role){{.rank = i, .size = size, .world = w}, body};
    CHECK(pthread_create(&threads[i], NULL, play, &roles[i]) == 0);
  }
  for (int i = 0; i < size; i++) pthread_join(threads[i], NULL);
}

// A child does not outlive a case that has failed.
static pid_t fork_child(void) {
  pid_t pid = fork();
  CHECK(pid >= 0);
  if (pid == 0) prctl(PR_SET_PDEATHSIG, SIGKILL);
  return pid;
}

void in_child(void (*body)(void)) {
  pid_t pid = fork_child();
  if (pid == 0) {
    body();
    exit(0);
  }
  int status;
  CHECK(waitpid(pid, &status, 0) == pid && status == 0);
}

void in_processes(int size, void (*body)(rank*), int victim) {
  world* w = new_world(size);
  pid_t doomed = 0;
  for (int i = 0; i < size; i++) {
    pid_t pid = fork_child();
    if (pid == 0) {
      play(&(role){{.rank = i, .size = size, .world = w}, body});
      exit(0);
    }
    if (i == victim) doomed = pid;
  }
  for (int i = 0, status; i < size; i++) {
    pid_t pid = wait(&status);
    CHECK(pid == doomed ? WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL : status == 0);
  }
}
