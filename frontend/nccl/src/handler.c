// A handler cannot even start a thread, which allocates. So one stands by, and starts them for it.
#include "handler.h"

#include <semaphore.h>
#include <time.h>
#include <unwind.h>

// How long a handler waits for the peers to be told, and again for the rest. They would also hear of the process's
// exit.
enum { HANDLER_MILLISECONDS = 500 };

// The communicators that handlers want ended, as a stack, and how many requests there are.
static _Atomic ncclComm_t requested;
static sem_t requests;

static _Unwind_Reason_Code note_signal_frame(struct _Unwind_Context* frame, void* found) {
  _Unwind_GetIPInfo(frame, found);
  return *(int*)found ? _URC_END_OF_STACK : _URC_NO_REASON;
}

bool in_handler(void) {
  int found = 0;
  _Unwind_Backtrace(note_signal_frame, &found);
  return found;
}

static void* run_request(void* argument) {
  ncclComm_t comm = argument;
  atomic_exchange(&comm->requested_end, NULL)(comm);
  comm->requests_done++;
  return NULL;
}

// Each request gets its own thread, since freeing waits for an interrupted call, which ends only after the handler.
static void* stand_by(void* unused) {
  for (;;) {
    sem_wait(&requests);
    for (ncclComm_t comm = atomic_exchange(&requested, NULL), next; comm; comm = next) {
      next = comm->next_requested;
      pthread_t thread;
      if (start_thread(&thread, run_request, comm) == 0) {
        pthread_detach(thread);
      } else {
        run_request(comm);
      }
    }
  }
  return unused;
}

static void start_once(void) {
  pthread_t thread;
  sem_init(&requests, 0, 0);
  in_handler();  // the unwinder prepares itself at first use
  if (start_thread(&thread, stand_by, NULL) == 0) pthread_detach(thread);
}

void start_standby(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start_once);
}

static void nap(void) { nanosleep(&(struct timespec){0, 1000000}, NULL); }

ncclResult_t end_from_handler(ncclComm_t comm, ncclResult_t (*end)(ncclComm_t)) {
  if (comm->magic != COMM_MAGIC) return ncclInvalidArgument;
  if (forked) return ncclInvalidUsage;
  int done = comm->requests_done;
  if (!atomic_exchange(&comm->requested_end, end)) {  // or else it replaces a request that is still on the stack
    comm->next_requested = requested;
    while (!atomic_compare_exchange_weak(&requested, &comm->next_requested, comm)) {
    }
    sem_post(&requests);
  }
  for (int i = 0; i < HANDLER_MILLISECONDS && !comm->peers_told; i++) nap();
  for (int i = 0; i < HANDLER_MILLISECONDS && !comm->callers && comm->requests_done == done; i++) nap();
  return ncclSuccess;
}
