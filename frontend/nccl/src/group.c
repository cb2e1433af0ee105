#include "group.h"

#include <stdlib.h>
#include <string.h>

// What the group must know of a call, beside what the core gets.
typedef struct {
  ncclComm_t comm;
  bool to_self;  // a transfer between a rank and itself, which has not found its partner yet
  int64_t* counts;
} call_info;

typedef struct {
  shoal_call* calls;
  call_info* infos;
  size_t count, room;
  job* jobs;
  bool has_blocking, has_nonblocking;
  ncclResult_t error;
  char* diagnosis;
} group;

_Thread_local int group_depth;
static _Thread_local group current;

// A thread keeps its arrays from one group to the next, and this key frees them when it exits.
static pthread_key_t cleanup;

static void free_arrays(void* argument) {
  group* g = argument;
  free(g->calls);
  free(g->infos);
  *g = (group){0};
}

__attribute__((constructor)) static void create_cleanup(void) { pthread_key_create(&cleanup, free_arrays); }

ncclResult_t note_in_group(ncclResult_t result) {
  if (result != ncclSuccess && result != ncclInProgress && group_depth > 0 && current.error == ncclSuccess) {
    current.error = result;
    current.diagnosis = strdup(thread_error());
  }
  return result;
}

static ncclResult_t make_room(group* g) {
  size_t room = g->room ? 2 * g->room : 16;
  pthread_setspecific(cleanup, g);
  shoal_call* calls = realloc(g->calls, room * sizeof *calls);
  if (calls) g->calls = calls;
  call_info* infos = realloc(g->infos, room * sizeof *infos);
  if (infos) g->infos = infos;
  if (!calls || !infos) return out_of_memory();
  g->room = room;
  return ncclSuccess;
}

static ncclResult_t admit(group* g, ncclComm_t comm) {
  *(comm->options.blocking ? &g->has_blocking : &g->has_nonblocking) = true;
  if (!g->has_blocking || !g->has_nonblocking) return ncclSuccess;
  return fail(ncclInvalidArgument, "a group has both blocking and non-blocking communicators; give each kind its own");
}

static ncclResult_t copy_counts(shoal_call* call, size_t size, int64_t** copy) {
  const int64_t** arrays[] = {&call->dst_counts, &call->dst_offsets, &call->src_counts, &call->src_offsets};
  if (!(*copy = malloc(4 * size * sizeof **copy))) return out_of_memory();
  for (size_t i = 0; i < 4; i++) *arrays[i] = memcpy(*copy + i * size, *arrays[i], size * sizeof **copy);
  return ncclSuccess;
}

ncclResult_t add_call(ncclComm_t comm, const shoal_call* call) {
  group* g = &current;
  TRY(admit(g, comm));
  if (g->count == g->room) TRY(make_room(g));
  bool transfer = call->collective == SHOAL_SEND || call->collective == SHOAL_RECV;
  g->calls[g->count] = *call;
  g->infos[g->count] = (call_info){.comm = comm, .to_self = transfer && call->root == comm->rank};
  if (call->dst_counts) TRY(copy_counts(&g->calls[g->count], comm->size, &g->infos[g->count].counts));
  g->count++;
  return ncclSuccess;
}

ncclResult_t submit_job(job* j) {
  if (group_depth == 0) return launch_jobs(j);
  job** last = &current.jobs;
  while (*last) last = &(*last)->next;
  *last = j;
  return j->kind == FREEING ? ncclSuccess : admit(&current, j->comm);
}

ncclResult_t submit_plain_job(ncclComm_t comm, ncclResult_t (*run)(job*), int kind) {
  job* j = malloc(sizeof *j);
  if (!j) return out_of_memory();
  *j = (job){.run = run, .comm = comm, .kind = kind};
  return submit_job(j);
}

// Pairs the call at the index with the next of the opposite direction. A pair that moves nothing loses its handles.
static ncclResult_t pair_with_self(group* g, size_t index) {
  shoal_call* first = &g->calls[index];
  for (size_t i = index + 1; i < g->count; i++) {
    shoal_call* second = &g->calls[i];
    if (!g->infos[i].to_self || second->comm != first->comm || second->collective == first->collective) continue;
    g->infos[i].to_self = false;
    shoal_call *send = first->collective == SHOAL_SEND ? first : second, *receive = send == first ? second : first;
    size_t sent = send->count * type_bytes(send->type), received = receive->count * type_bytes(receive->type);
    if (sent != received) {
      return fail(ncclInvalidUsage, "rank %d sends %zu bytes to itself, but receives %zu; make them equal", send->root,
                  sent, received);
    }
    if (sent == 0 || send->src == receive->dst) send->comm = receive->comm = 0;
    return ncclSuccess;
  }
  return fail(ncclInvalidUsage, "rank %d has a transfer with itself that lacks its other half; put both in one group",
              first->root);
}

// Stores how many calls remain for the core, at the front.
static ncclResult_t settle_calls(group* g, size_t* kept) {
  *kept = 0;
  for (size_t i = 0; i < g->count; i++) {
    if (g->infos[i].to_self) TRY(pair_with_self(g, i));
    if (!g->calls[i].comm) continue;
    if (*kept != i) g->calls[*kept] = g->calls[i];
    ++*kept;
  }
  return ncclSuccess;
}

static ncclResult_t run_calls(group* g, size_t count) {
  ncclResult_t result = ncclSuccess;
  size_t entered = 0;
  while (entered < g->count && result == ncclSuccess) result = enter_comm(g->infos[entered++].comm);
  if (result == ncclSuccess) result = CORE(run, g->calls, count, NULL);
  while (entered > 0) leave_comm(g->infos[--entered].comm);
  return result;
}

// With an estimate to fill in, makes no call.
static ncclResult_t finish_calls(group* g, int64_t* estimate_ns) {
  if (g->error != ncclSuccess) return recall(g->error, g->diagnosis ? g->diagnosis : "a call in the group failed");
  if (forked && (g->count > 0 || g->jobs)) return refuse_forked();
  size_t count;
  TRY(settle_calls(g, &count));
  if (count == 0) return ncclSuccess;
  return estimate_ns ? CORE(estimate, g->calls, count, estimate_ns) : run_calls(g, count);
}

static ncclResult_t leave(int64_t* estimate_ns) {
  if (group_depth == 0) return fail(ncclInvalidUsage, "this thread has no group to end; call ncclGroupStart first");
  if (--group_depth > 0) return ncclSuccess;
  group* g = &current;
  ncclResult_t result = finish_calls(g, estimate_ns);
  job* jobs = g->jobs;
  for (size_t i = 0; i < g->count; i++) free(g->infos[i].counts);
  free(g->diagnosis);
  *g = (group){.calls = g->calls, .infos = g->infos, .room = g->room};

  // Jobs follow the calls, which a communicator's end must not overtake.
  if (!jobs || forked) return result;
  if (result == ncclSuccess) return launch_jobs(jobs);
  drop_jobs(jobs, result);
  return result;
}

void start_group(void) { group_depth++; }

ncclResult_t end_group(void) { return leave(NULL); }

EXPORT(ncclResult_t, ncclGroupStart, void) {
  start_group();
  return ncclSuccess;
}

EXPORT(ncclResult_t, ncclGroupEnd, void) { return end_group(); }

static ncclResult_t check_simulation(const ncclSimInfo_t* info) {
  ncclSimInfo_t copy;
  TRY(check_pointer(info, "the ncclSimInfo_t"));
  return read_versioned(&copy, sizeof copy, info, SHOAL_NCCL_SIM_MAGIC, "NCCL_SIM_INFO_INITIALIZER");
}

EXPORT(ncclResult_t, ncclGroupSimulateEnd, ncclSimInfo_t* info) {
  ncclResult_t checked = note_in_group(check_simulation(info));
  bool outermost = group_depth == 1;
  int64_t estimate_ns = 0;
  ncclResult_t result = leave(&estimate_ns);
  if (result == ncclSuccess && outermost && info->size >= sizeof *info) info->estimatedTime = estimate_ns / 1e3f;
  return checked != ncclSuccess ? checked : result;
}
