// Allocation, registration and windows.
#include <stdlib.h>

#include "group.h"

EXPORT(ncclResult_t, ncclMemAlloc, void** address, size_t bytes) {
  TRY(check_pointer(address, "the address"));
  *address = NULL;
  TRY(load_core());
  if (bytes == 0) return ncclSuccess;
  int device;
  TRY(CORE(current_device, &device));
  return CORE(memory_alloc, device, bytes, address);
}

EXPORT(ncclResult_t, ncclMemFree, void* address) {
  if (!address) return ncclSuccess;
  TRY(load_core());
  return CORE(memory_free, address);
}

static ncclResult_t add(ncclComm_t comm, void* address, size_t bytes, bool is_window, registration** added) {
  // PyTorch's allocator registers its segments with a revoked communicator too.
  TRY(check_comm(comm, WORKING | SUSPENDED | (is_window ? 0 : REVOKED)));
  if (!address || bytes == 0) {
    return fail(ncclInvalidArgument, "cannot register %zu bytes at %p; pass a buffer and its size", bytes, address);
  }
  registration* r = malloc(sizeof *r);
  if (!r) return out_of_memory();
  lock(&comm->lock);
  *r = (registration){.next = comm->registrations, .address = address, .is_window = is_window};
  *added = comm->registrations = r;
  unlock(&comm->lock);
  return ncclSuccess;
}

// The caller holds the lock. Handles are only compared, so a stale one does no harm.
static registration** find(ncclComm_t comm, const void* handle, bool is_window) {
  registration** link = &comm->registrations;
  while (*link && (*link != handle || (*link)->is_window != is_window)) link = &(*link)->next;
  return link;
}

static ncclResult_t refuse_unknown(const void* handle) {
  return fail(ncclInvalidUsage, "%p is not registered with the communicator; pass what registering gave", handle);
}

static ncclResult_t deregister(ncclComm_t comm, void* handle, bool is_window) {
  TRY(check_comm(comm, ALIVE));
  if (!handle) return ncclSuccess;
  lock(&comm->lock);
  registration **link = find(comm, handle, is_window), *r = *link;
  if (r) *link = r->next;
  unlock(&comm->lock);
  if (!r) return refuse_unknown(handle);
  shoal_error ignored;  // a communicator that has failed or is finalized takes its windows with it
  if (r->in_core && is_window) core->release_window(r->in_core, &ignored);
  if (r->in_core && !is_window) core->deregister_memory(comm->handle, r->in_core, &ignored);
  free(r);
  return ncclSuccess;
}

// Calls work on any memory, so a buffer that peers cannot map is no error.
EXPORT(ncclResult_t, ncclCommRegister, const ncclComm_t comm, void* address, size_t bytes, void** handle) {
  TRY(check_pointer(handle, "the handle"));
  *handle = NULL;
  if (bytes == 0) return check_comm(comm, WORKING | SUSPENDED | REVOKED);
  registration* r;
  TRY(add(comm, address, bytes, false, &r));
  shoal_error why;
  if (comm->has_gpu && core->register_memory(comm->handle, address, bytes, &r->in_core, &why) != SHOAL_OK) {
    inform("REG", "The buffer at %p gives no direct access, so calls on it are staged: %s", address, why.message);
  }
  *handle = r;
  return ncclSuccess;
}

EXPORT(ncclResult_t, ncclCommDeregister, const ncclComm_t comm, void* handle) {
  return deregister(comm, handle, false);
}

typedef struct {
  job job;
  const registration* window;
  void* address;
  size_t bytes;
} opening;

// Collectives work on any memory, so a window that the ranks cannot open is no error while the communicator is sound.
static ncclResult_t run_open(job* j) {
  const opening* o = (opening*)j;
  shoal_error why;
  shoal_window opened;
  int status = core->open_window(j->comm->handle, o->address, o->bytes, &j->wait, &opened, &why);
  if (status != SHOAL_OK && status != SHOAL_INVALID && status != SHOAL_DEVICE) return fail_with(status, &why);
  if (status != SHOAL_OK) {
    TRY(check_health(j->comm));
    inform("REG", "The window at %p takes no puts, and calls on it are staged: %s", o->address, why.message);
    return ncclSuccess;
  }
  lock(&j->comm->lock);
  registration* window = *find(j->comm, o->window, true);
  if (window) window->in_core = opened;
  unlock(&j->comm->lock);
  return window ? ncclSuccess : CORE(release_window, opened);
}

static ncclResult_t open_window(ncclComm_t comm, void* address, size_t bytes, ncclWindow_t* handle) {
  TRY(check_pointer(handle, "the window"));
  *handle = NULL;
  registration* window;
  TRY(add(comm, address, bytes, true, &window));
  opening* o = malloc(sizeof *o);
  if (!o) return out_of_memory();
  *o = (opening){{.run = run_open, .comm = comm}, window, address, bytes};
  *handle = (ncclWindow_t)window;
  return submit_job(&o->job);
}

// Every window is ordered strictly, and none need be symmetric, so the flags change nothing.
EXPORT(ncclResult_t, ncclCommWindowRegister, ncclComm_t comm, void* address, size_t bytes, ncclWindow_t* window,
       int flags) {
  (void)flags;
  return note_in_group(open_window(comm, address, bytes, window));
}

EXPORT(ncclResult_t, ncclCommWindowDeregister, ncclComm_t comm, ncclWindow_t window) {
  return deregister(comm, window, true);
}

ncclResult_t find_window(ncclComm_t comm, ncclWindow_t window, shoal_window* found) {
  lock(&comm->lock);
  const registration* r = *find(comm, window, true);
  *found = r ? r->in_core : 0;
  unlock(&comm->lock);
  if (*found) return ncclSuccess;
  if (!r) return fail(ncclInvalidArgument, "%p is no window of the communicator; pass what registering gave", window);
  return fail(ncclInvalidUsage,
              "the window is not open to puts; end the group that registers it, and on a GPU give every rank's part "
              "memory from ncclMemAlloc or cudaMalloc (NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=REG gives the cause)");
}

EXPORT(ncclResult_t, ncclWinGetUserPtr, ncclComm_t comm, ncclWindow_t window, void** address) {
  TRY(check_comm(comm, STARTED));
  TRY(check_pointer(address, "the address"));
  lock(&comm->lock);
  const registration* r = *find(comm, window, true);
  *address = r ? r->address : NULL;
  unlock(&comm->lock);
  return r ? ncclSuccess : refuse_unknown(window);
}
