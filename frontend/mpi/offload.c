#include "offload.h"

#include <string.h>

#include "progress.h"
#include "reduction.h"
#include "rendezvous.h"
#include "staging.h"

// The least bytes at which Shoal wins, after the cost of calling into Go. MPICH is the quicker at small calls.
#ifdef OPEN_MPI
enum { LEAST_BYTES = 4 << 10 };
#else
enum { LEAST_BYTES = 16 << 10 };
#endif
// This allows for a network, or for the ranks' vote on their memory.
enum { LEAST_BYTES_WITH_OVERHEAD = 16 << 10 };
// Joining takes about as long as Shoal saves on so many bytes, if a call counts as the second number more.
enum { BYTES_TO_REPAY_JOINING = 64 << 20, BYTES_PER_CALL = 16 << 10 };

static int leave(outcome reason) {
  report_count(reason);
  return LEFT_TO_MPI;
}

static outcome where_it_wins(communicator* c, MPI_Datatype type, const reduction* r, int64_t bytes) {
  if (c->size == 1) return ONE_RANK;
  int least = c->several_hosts || c->any_gpu ? LEAST_BYTES_WITH_OVERHEAD : LEAST_BYTES;
  if (c->type != type && !c->stage_for_mpi && !report_is_counting()) {
    c->type = type, c->small_count_of_type = least / r->bytes, c->small_count = least / REDUCTION_MOST_BYTES;
  }
  if (bytes < least) return TOO_SMALL;
  if (c->several_hosts && c->any_rdma) return FAST_NETWORK;
  if (c->one_of_many && c->forgone < BYTES_TO_REPAY_JOINING) {
    c->forgone += bytes + BYTES_PER_CALL;
    if (c->forgone < BYTES_TO_REPAY_JOINING) return LITTLE_USED;
  }
  return OFFLOADED;
}

static outcome by_file(communicator* c, const settings* s, int64_t count, int64_t bytes, bool in_place) {
  shoal_mpi_call* last = &c->last_call;
  if (last->count != count || last->bytes != bytes || last->in_place != in_place) {
    last->count = count, last->bytes = bytes, last->in_place = in_place;
    shoal_error ignored;
    s->extras->selects(last, &c->last_selected, &ignored);
  }
  return c->last_selected ? OFFLOADED : NOT_SELECTED;
}

// Ends the shadow on all ranks, so that none waits for a call that this one could not make.
static int abandon(communicator* c, shoal_comm handle, const shoal_error* cause) {
  shoal_error ignored;
  c->core->abort(handle, &ignored);
  return report_failure(c->mpi, cause);
}

static int run(communicator* c, const shoal_call* call) {
  shoal_error error;
  progress p;
  progress_begin(&p);
  int status = c->core->run(call, 1, &p.wait, &error);
  progress_end(&p);
  if (status == SHOAL_OK) return MPI_SUCCESS;
  return status == SHOAL_INVALID ? abandon(c, call->comm, &error) : report_failure(c->mpi, &error);
}

static int run_staged(communicator* c, shoal_call* call, const buffers* b) {
  shoal_error error;
  char* staged = staging_begin(b, &error);
  if (!staged) return abandon(c, call->comm, &error);
  call->dst = staged, call->src = staged + b->bytes;
  int status = run(c, call);
  return staging_end(b, staged, status == MPI_SUCCESS, &error) ? status : abandon(c, call->comm, &error);
}

// A program that has not asked for the offload goes on without it.
static int join(communicator* c, shadow* sh, int device) {
  if (sh->handle) return MPI_SUCCESS;
  bool asked = settings_get()->policy != WHERE_IT_WINS;
  if (!sh->failure) {
    rendezvous_join(c, sh, device);
    if (sh->handle) return MPI_SUCCESS;
    if (!asked && c->rank == 0) report_warning("MPI_Allreduce is left to MPI on this communicator", sh->failure);
  }
  return asked ? report_failure(c->mpi, sh->failure) : leave(NOT_JOINED);
}

// Ranks may pass different kinds of memory, so they vote. The call goes to the GPUs if all can use theirs.
static int place(communicator* c, const buffers* b, shoal_call* call) {
  int device = b->receive_device;
  uint8_t all_on_gpu = device != HOST_MEMORY && b->send_device == device && (!c->gpu.handle || device == c->gpu.device);
  shoal_call vote = *call;
  vote.type = SHOAL_UINT8, vote.op = SHOAL_MIN, vote.src = vote.dst = &all_on_gpu, vote.count = 1;
  int status = run(c, &vote);
  if (status != MPI_SUCCESS || !all_on_gpu) return status;
  status = join(c, &c->gpu, device);
  call->comm = c->gpu.handle;
  call->place = SHOAL_ON_DEVICE;
  return status;
}

static int carry(communicator* c, buffers* b, MPI_Count count, const reduction* r) {
  int status = join(c, &c->host, HOST_MEMORY);
  if (status != MPI_SUCCESS) return status;
  shoal_call call = {.comm = c->host.handle,
                     .collective = SHOAL_ALL_REDUCE,
                     .type = r->type,
                     .op = r->op,
                     .place = SHOAL_ON_HOST,
                     // Complex numbers travel as floats, but are not among the types that may be compressed.
                     .compression = r->parts > 1 ? SHOAL_COMPRESS_OFF : SHOAL_COMPRESS_DEFAULT,
                     .dst = b->receive,
                     .src = b->send,
                     .count = count * r->parts};
  bool on_gpu = c->any_gpu && staging_locate(b);
  if (c->any_gpu && (status = place(c, b, &call)) != MPI_SUCCESS) return status;
  report_count(call.place == SHOAL_ON_HOST ? OFFLOADED : OFFLOADED_ON_GPU);
  return on_gpu && call.place == SHOAL_ON_HOST ? run_staged(c, &call, b) : run(c, &call);
}

// Without this, an MPI that knows no GPUs would crash on the small calls of a program whose large ones work.
static int stage_for_mpi(communicator* c, const buffers* b, MPI_Count count, MPI_Datatype type, MPI_Op op) {
  shoal_error error;
  char* staged = staging_begin(b, &error);
  if (!staged) return report_failure(c->mpi, &error);
  // Ranks that do not stage must find this one in place only if they are.
  bool in_place = b->send == b->receive;
  if (in_place) memcpy(staged, staged + b->bytes, b->bytes);
  const void* send = in_place ? MPI_IN_PLACE : staged + b->bytes;
#if MPI_VERSION >= 4
  int status = PMPI_Allreduce_c(send, staged, count, type, op, c->mpi);
#else
  int status = PMPI_Allreduce(send, staged, count, type, op, c->mpi);
#endif
  return staging_end(b, staged, status == MPI_SUCCESS, &error) ? status : report_failure(c->mpi, &error);
}

// Not inlined, so that small calls set up no frame for it.
__attribute__((noinline)) static int decide(const void* send, void* receive, MPI_Count count, MPI_Datatype type,
                                            MPI_Op op, MPI_Comm comm) {
  const settings* s = settings_get();
  if (comm == MPI_COMM_NULL) return leave(EMPTY_OR_INVALID);
  reduction r;
  outcome verdict = reduction_translate(type, op, &r);
  if (verdict != OFFLOADED) return leave(verdict);
  int64_t bytes;
  if (count <= 0 || __builtin_mul_overflow(count, r.bytes, &bytes) || !send || !receive || receive == MPI_IN_PLACE) {
    return leave(EMPTY_OR_INVALID);
  }

  communicator* c;
  int status = communicator_find(comm, &c);
  if (status != MPI_SUCCESS) return status;
  if (c->inter) return leave(INTERCOMMUNICATOR);
  if (!c->introduced) rendezvous_introduce(c);
  if (c->bad_settings) return report_failure(comm, c->bad_settings);

  if (s->policy == NEVER) return leave(TURNED_OFF);
  if (s->policy == WHERE_IT_WINS) verdict = where_it_wins(c, type, &r, bytes);
  if (s->policy == BY_FILE) verdict = by_file(c, s, count, bytes, send == MPI_IN_PLACE);
  buffers b = {send == MPI_IN_PLACE ? receive : send, receive, bytes, HOST_MEMORY, HOST_MEMORY};
  status = verdict == OFFLOADED ? carry(c, &b, count, &r) : leave(verdict);
  if (status == LEFT_TO_MPI && c->stage_for_mpi && staging_locate(&b)) return stage_for_mpi(c, &b, count, type, op);
  return status;
}

int offload_allreduce(const void* send, void* receive, MPI_Count count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
  const communicator* c = communicator_recent(comm);
  if (c && count < (type == c->type ? c->small_count_of_type : c->small_count)) return LEFT_TO_MPI;
  return decide(send, receive, count, type, op, comm);
}
