// What an ncclComm_t points to.
#ifndef SHOAL_NCCL_COMM_H
#define SHOAL_NCCL_COMM_H

#include "config.h"

// Each is a bit, so that a function can name the states that it accepts.
typedef enum {
  STARTING = 1 << 0,
  WORKING = 1 << 1,
  SUSPENDED = 1 << 2,
  REVOKED = 1 << 3,
  FINALIZED = 1 << 4,
  FAILED = 1 << 5,  // its start, or a job that no caller waited for
  ENDING = 1 << 6,  // destroyed or aborted, and about to be freed
  FREED = 1 << 7,
  STARTED = WORKING | SUSPENDED | REVOKED | FINALIZED,
  ALIVE = STARTING | STARTED | FAILED,
} comm_state;

// A registered buffer or window.
typedef struct registration {
  struct registration* next;
  void* address;
  bool is_window;
  uint64_t in_core;  // the core's registration or window; zero if it did not take the memory
} registration;

// A pre-multiplied sum.
typedef struct scaled_sum {
  struct scaled_sum* next;
  ncclRedOp_t op;
  ncclDataType_t type;
  int factor_kind;
  uint64_t factor;
} scaled_sum;

struct ncclComm {
  uint64_t magic;
  _Atomic comm_state state;
  atomic_int jobs;            // that have been launched and not ended
  _Atomic shoal_comm handle;  // zero until it has started, and once it is closed
  _Atomic shoal_scope scope;  // of its latest job
  atomic_bool failure_logged;
  atomic_bool aborted;
  atomic_bool interrupted;  // revoked or aborted
  atomic_bool peers_told;   // of that, if they need to be
  atomic_int callers;       // that are handing calls to the core
  int rank, size;
  int device;  // as reported, also where there is no GPU
  bool has_gpu;
  options options;
  bool has_growth_id;
  ncclUniqueId growth_id;  // from ncclCommGetUniqueId, for the next ncclCommGrow

  pthread_mutex_t lock;  // guards changes of the state and the jobs, and what follows
  pthread_cond_t changed;
  bool being_derived;  // a job of its parent is making it
  ncclResult_t failure;
  char* diagnosis;
  registration* registrations;
  scaled_sum* sums;

  // What a signal handler has asked for, until a thread takes it up.
  ncclResult_t (*_Atomic requested_end)(struct ncclComm*);
  atomic_int requests_done;
  struct ncclComm* next_requested;

  struct ncclComm* next_freed;
};

#define COMM_MAGIC UINT64_C(0x6d6f436c616f6853)

// Makes one in the state STARTING.
ncclResult_t new_comm(const options* chosen, int device, bool has_gpu, ncclComm_t* made);
// Closes it in the core once its jobs have ended. It must be ENDING.
ncclResult_t free_comm(ncclComm_t comm);
// Ends its calls, and lets it take no more.
void revoke_comm(ncclComm_t comm);

// Moves to a state, if it is in one of the given ones.
bool change_state(ncclComm_t comm, comm_state from, comm_state to);
// Makes a failure stick, so that ncclCommGetAsyncError reports it.
void stick(ncclComm_t comm, ncclResult_t result, const char* diagnosis);

ncclResult_t check_comm_slowly(ncclComm_t comm, comm_state accepted);

// Unless STARTING is accepted, it also refuses a non-blocking communicator that is still at work.
static inline ncclResult_t check_comm(ncclComm_t comm, comm_state accepted) {
  if (!forked && comm && comm->magic == COMM_MAGIC && (comm->state & accepted) && comm->jobs == 0) return ncclSuccess;
  return check_comm_slowly(comm, accepted);
}

// A call goes to the core between these two. An interruption then either refuses it, or sees that it is under way.
static inline ncclResult_t enter_comm(ncclComm_t comm) {
  comm->callers++;
  if (!comm->interrupted) return ncclSuccess;
  return fail(ncclInvalidUsage, "the communicator was revoked or aborted before the call was made");
}

// It follows enter_comm even if that failed.
static inline void leave_comm(ncclComm_t comm) { comm->callers--; }

// Returns the failure that has stuck to it in the core, and logs it the first time.
ncclResult_t check_health(ncclComm_t comm);

// Stores the core's handle for a window.
ncclResult_t find_window(ncclComm_t comm, ncclWindow_t window, shoal_window* found);

// Gives a call the factor of an operation that the program created.
ncclResult_t find_scaled_sum(ncclComm_t comm, shoal_call* call);

#endif
