// Making communicators: from an ID, and from another communicator.
#include <stdlib.h>
#include <string.h>

#include "group.h"
#include "handler.h"

// The states of a communicator that can have children.
#define PARENTAL (WORKING | SUSPENDED | REVOKED)

typedef struct {
  job job;
  shoal_id id;
  int rank, size;
  int color, key;
  enum { NO_ID, MADE_ID, PASSED_ID } claim;  // of a member that grows
  int more_id_count;
  int excluded_count, excluded[];  // a join keeps its further IDs here instead
} creation;

static creation* new_creation(ncclResult_t (*run)(job*), size_t list_bytes) {
  creation* c = calloc(1, sizeof *c + list_bytes);
  if (c) c->job.run = run;
  return c;
}

// The arguments have been checked, so what the core finds invalid is a setting, or a difference between ranks.
static ncclResult_t as_usage(ncclResult_t result) { return result == ncclInvalidArgument ? ncclInvalidUsage : result; }

static ncclResult_t adopt(job* j, shoal_comm handle) {
  ncclComm_t comm = j->child;
  comm->handle = handle;
  if (comm->options.eager_signals) TRY(CORE(enable_signals, handle, &j->wait));
  TRY(CORE(describe, handle, &comm->rank, &comm->size));
  if (*comm->options.name) TRY(CORE(set_name, handle, comm->options.name));
  if (change_state(comm, STARTING, WORKING)) return ncclSuccess;
  return fail(ncclRemoteError, "the communicator was aborted while it started");
}

static ncclResult_t run_join(job* j) {
  const creation* c = (creation*)j;
  const options* chosen = &j->child->options;
  const char* defaults[] = {chosen->max_blocks,    chosen->net,        chosen->traffic_class,
                            chosen->service_level, chosen->cta_policy, NULL};
  shoal_membership membership = {
      .id = c->id,
      .rank = c->rank,
      .size = c->size,
      .device = j->child->has_gpu ? j->child->device : -1,
      .defaults = defaults,
      .more_ids = (const shoal_id*)c->excluded,
      .more_id_count = c->more_id_count,
      .name = chosen->name,
  };
  shoal_comm handle;
  TRY(as_usage(CORE(join, &membership, &j->wait, &handle)));
  return adopt(j, handle);
}

// A revoked communicator may have failed in the core, where only shrinking still works.
static ncclResult_t run_split(job* j) {
  const creation* c = (creation*)j;
  shoal_comm copy = 0, handle;
  if (j->comm->state == REVOKED) TRY(CORE(shrink, j->comm->handle, NULL, 0, &j->wait, &copy));
  ncclResult_t result = CORE(split, copy ? copy : j->comm->handle, c->color, c->key, &j->wait, &handle);
  if (copy) CORE(close, copy);
  return result == ncclSuccess && j->child ? adopt(j, handle) : result;
}

static ncclResult_t run_shrink(job* j) {
  const creation* c = (creation*)j;
  shoal_comm handle;
  TRY(CORE(shrink, j->comm->handle, c->excluded, c->excluded_count, &j->wait, &handle));
  return adopt(j, handle);
}

// Members do not know which of them has the ID, so they first find the one with the best claim.
static ncclResult_t spread_id(creation* c, shoal_comm members) {
  int32_t best = c->claim * c->size + c->rank;
  shoal_call call = {
      .comm = members,
      .collective = SHOAL_ALL_REDUCE,
      .type = SHOAL_INT32,
      .op = SHOAL_MAX,
      .place = SHOAL_ON_HOST,
      .dst = &best,
      .src = &best,
      .count = 1,
  };
  TRY(CORE(run, &call, 1, &c->job.wait));
  if (best / c->size == NO_ID) {
    return fail(ncclInvalidUsage, "no member has an ID to grow with; call ncclCommGetUniqueId on one of them first");
  }
  call.collective = SHOAL_BROADCAST;
  call.type = SHOAL_UINT8;
  call.root = best % c->size;
  call.src = call.dst = &c->id;
  call.count = sizeof c->id;
  return CORE(run, &call, 1, &c->job.wait);
}

// Some members may have revoked the parent, which fails it in the core for all. So they meet in a copy.
static ncclResult_t run_grow(job* j) {
  shoal_comm copy;
  shoal_error ignored;
  TRY(CORE(shrink, j->comm->handle, NULL, 0, &j->wait, &copy));
  ncclResult_t result = spread_id((creation*)j, copy);
  if (result == ncclSuccess) result = run_join(j);
  core->close(copy, &ignored);
  // Programs poll the parent to learn how this went, and must not get the failure that they are recovering from.
  if (result == ncclSuccess && core->health(j->comm->handle, &ignored) != SHOAL_OK) {
    change_state(j->comm, WORKING, REVOKED);
  }
  return result;
}

// Takes over the creation. The handle is stored at once, so that another thread can abort the start.
static ncclResult_t create(creation* c, ncclComm_t parent, const options* chosen, int device, bool has_gpu,
                           ncclComm_t* made) {
  ncclComm_t comm;
  start_standby();
  ncclResult_t result = new_comm(chosen, device, has_gpu, &comm);
  if (result != ncclSuccess) {
    free(c);
    return result;
  }
  c->job.comm = parent ? parent : comm;
  c->job.child = *made = comm;
  result = submit_job(&c->job);
  if (result != ncclSuccess && result != ncclInProgress && group_depth == 0) {
    *made = NULL;
    if (change_state(comm, FAILED, ENDING)) free_comm(comm);
  }
  return result;
}

static ncclResult_t begin(ncclComm_t* made) {
  TRY(check_pointer(made, "the new communicator"));
  *made = NULL;
  return load_core();
}

// The device is -1 for the calling thread's.
static ncclResult_t join(ncclComm_t* made, int size, const ncclUniqueId* ids, int id_count, int rank,
                         const ncclConfig_t* config, int device) {
  TRY(begin(made));
  TRY(check_pointer(ids, "the ID"));
  if (size < 1 || rank < 0 || rank >= size) {
    return fail(ncclInvalidArgument, "there is no rank %d among %d; number at least one rank from 0", rank, size);
  }
  int current;
  shoal_error why;
  TRY(from_core(core->current_device(&current, &why), &why));
  if (current < 0) inform("INIT", "No GPU, so the communicator takes only host memory: %s", why.message);
  if (device < 0) device = current < 0 ? 0 : current;
  options chosen = DEFAULT_OPTIONS;
  TRY(read_config(config, &chosen));

  size_t more_bytes = (id_count - 1) * sizeof *ids;
  creation* c = new_creation(run_join, more_bytes);
  if (!c) return out_of_memory();
  memcpy(&c->id, ids, sizeof c->id);
  memcpy(c->excluded, ids + 1, more_bytes);
  c->more_id_count = id_count - 1;
  c->rank = rank;
  c->size = size;
  return create(c, NULL, &chosen, device, current >= 0, made);
}

static ncclResult_t make_id(ncclUniqueId* id) {
  TRY(check_pointer(id, "the ID"));
  TRY(load_core());
  return as_usage(CORE(new_id, (shoal_id*)id));
}

EXPORT(ncclResult_t, ncclGetUniqueId, ncclUniqueId* id) { return make_id(id); }

EXPORT(ncclResult_t, ncclCommInitRank, ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return note_in_group(join(comm, size, &id, 1, rank, NULL, -1));
}

EXPORT(ncclResult_t, ncclCommInitRankConfig, ncclComm_t* comm, int size, ncclUniqueId id, int rank,
       ncclConfig_t* config) {
  return note_in_group(join(comm, size, &id, 1, rank, config, -1));
}

EXPORT(ncclResult_t, ncclCommInitRankScalable, ncclComm_t* comm, int size, int rank, int id_count, ncclUniqueId* ids,
       ncclConfig_t* config) {
  if (id_count < 1 || id_count > size) {
    return note_in_group(fail(ncclInvalidArgument, "%d IDs for %d ranks; pass from one to one each", id_count, size));
  }
  return note_in_group(join(comm, size, ids, id_count, rank, config, -1));
}

static ncclResult_t check_devices(int size, const int* devices) {
  int present;
  TRY(CORE(device_count, &present));
  for (int rank = 0; rank < size; rank++) {
    int device = devices ? devices[rank] : rank;
    if (device < 0 || (present > 0 && device >= present)) {
      return fail(ncclInvalidArgument, "there is no GPU %d among %d; list GPUs from 0, which ranks may share", device,
                  present);
    }
  }
  return ncclSuccess;
}

static ncclResult_t join_all(ncclComm_t* comms, int size, const int* devices) {
  if (size < 1) return fail(ncclInvalidArgument, "cannot make %d ranks; ask for at least one", size);
  TRY(check_pointer(comms, "the new communicators"));
  memset(comms, 0, size * sizeof *comms);
  TRY(load_core());
  TRY(check_devices(size, devices));
  ncclUniqueId id;
  TRY(make_id(&id));
  start_group();
  for (int rank = 0; rank < size; rank++) {
    note_in_group(join(&comms[rank], size, &id, 1, rank, NULL, devices ? devices[rank] : rank));
  }
  ncclResult_t result = end_group();
  for (int rank = 0; rank < size && result != ncclSuccess && result != ncclInProgress; rank++) {
    if (comms[rank] && change_state(comms[rank], ALIVE, ENDING)) free_comm(comms[rank]);
    comms[rank] = NULL;
  }
  return result;
}

EXPORT(ncclResult_t, ncclCommInitAll, ncclComm_t* comms, int size, const int* devices) {
  return note_in_group(join_all(comms, size, devices));
}

static ncclResult_t begin_child(ncclComm_t parent, comm_state accepted, const ncclConfig_t* config, options* chosen,
                                ncclComm_t* child) {
  ncclResult_t result = check_comm(parent, accepted);  // first, because the child may replace the parent's variable
  TRY(begin(child));
  TRY(result);
  *chosen = parent->options;
  *chosen->name = 0;
  return read_config(config, chosen);
}

static ncclResult_t split(ncclComm_t comm, int color, int key, ncclComm_t* child, const ncclConfig_t* config) {
  options chosen;
  TRY(begin_child(comm, PARENTAL, config, &chosen, child));
  if (color < NCCL_SPLIT_NOCOLOR) {
    return fail(ncclInvalidArgument, "the color is %d; pass one from 0, or NCCL_SPLIT_NOCOLOR", color);
  }
  creation* c = new_creation(run_split, 0);
  if (!c) return out_of_memory();
  c->color = color;
  c->key = key;
  if (color != NCCL_SPLIT_NOCOLOR) return create(c, comm, &chosen, comm->device, comm->has_gpu, child);
  c->job.comm = comm;
  return submit_job(&c->job);
}

EXPORT(ncclResult_t, ncclCommSplit, ncclComm_t comm, int color, int key, ncclComm_t* child, ncclConfig_t* config) {
  return note_in_group(split(comm, color, key, child, config));
}

static ncclResult_t check_excluded(ncclComm_t comm, const int* excluded, int count) {
  if (count < 0 || (count > 0 && !excluded)) {
    return fail(ncclInvalidArgument, "cannot exclude %d ranks at %p; pass a list and its length", count, excluded);
  }
  for (int i = 0; i < count; i++) {
    if (excluded[i] < 0 || excluded[i] >= comm->size || excluded[i] == comm->rank) {
      return fail(ncclInvalidArgument, "rank %d of %d cannot exclude rank %d; list other ranks, which do not call",
                  comm->rank, comm->size, excluded[i]);
    }
  }
  return ncclSuccess;
}

static ncclResult_t shrink(ncclComm_t comm, const int* excluded, int count, ncclComm_t* child,
                           const ncclConfig_t* config, int flags) {
  options chosen;
  // It is how a program recovers, so a parent may have failed, if only after its start.
  TRY(begin_child(comm, PARENTAL | FAILED, config, &chosen, child));
  if (!comm->handle) return check_comm(comm, PARENTAL);
  TRY(check_excluded(comm, excluded, count));
  if (flags != NCCL_SHRINK_DEFAULT && flags != NCCL_SHRINK_ABORT) {
    return fail(ncclInvalidArgument, "the flags are %d; pass NCCL_SHRINK_DEFAULT or NCCL_SHRINK_ABORT", flags);
  }
  if (flags == NCCL_SHRINK_ABORT) revoke_comm(comm);
  creation* c = new_creation(run_shrink, count * sizeof *excluded);
  if (!c) return out_of_memory();
  c->excluded_count = count;
  for (int i = 0; i < count; i++) c->excluded[i] = excluded[i];
  return create(c, comm, &chosen, comm->device, comm->has_gpu, child);
}

EXPORT(ncclResult_t, ncclCommShrink, ncclComm_t comm, int* excluded, int count, ncclComm_t* child, ncclConfig_t* config,
       int flags) {
  return note_in_group(shrink(comm, excluded, count, child, config, flags));
}

EXPORT(ncclResult_t, ncclCommGetUniqueId, ncclComm_t comm, ncclUniqueId* id) {
  TRY(check_comm(comm, PARENTAL));
  TRY(make_id(id));
  comm->growth_id = *id;
  comm->has_growth_id = true;
  return ncclSuccess;
}

static ncclResult_t grow(ncclComm_t comm, int size, const ncclUniqueId* id, int rank, ncclComm_t* child,
                         const ncclConfig_t* config) {
  if (!comm) return join(child, size, id, 1, rank, config, -1);
  options chosen;
  TRY(begin_child(comm, WORKING | REVOKED, config, &chosen, child));
  if (size <= comm->size || rank != -1) {
    return fail(ncclInvalidArgument, "cannot grow from %d ranks to %d as rank %d; members pass more ranks, and rank -1",
                comm->size, size, rank);
  }
  creation* c = new_creation(run_grow, 0);
  if (!c) return out_of_memory();
  c->claim = id ? PASSED_ID : comm->has_growth_id ? MADE_ID : NO_ID;
  memcpy(&c->id, id ? id : &comm->growth_id, sizeof c->id);
  comm->has_growth_id = false;
  c->rank = comm->rank;
  c->size = size;
  return create(c, comm, &chosen, comm->device, comm->has_gpu, child);
}

EXPORT(ncclResult_t, ncclCommGrow, ncclComm_t comm, int size, const ncclUniqueId* id, int rank, ncclComm_t* child,
       ncclConfig_t* config) {
  return note_in_group(grow(comm, size, id, rank, child, config));
}
