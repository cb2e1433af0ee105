// Collectives, sends, receives and one-sided calls. Outside a group, a call allocates nothing on its way to the core,
// and only a put takes a lock.
#include "group.h"

static inline ncclResult_t check_call(ncclComm_t comm, shoal_call* call) {
  TRY(check_comm(comm, WORKING));
  TRY(check_type(call->type));
  if ((unsigned)call->root >= (unsigned)comm->size) {
    return fail(ncclInvalidArgument, "there is no rank %d; pass a root or peer from 0 to %d", call->root,
                comm->size - 1);
  }
  if ((unsigned)call->op >= ncclNumOps) TRY(find_scaled_sum(comm, call));
  call->comm = comm->handle;
  call->place = SHOAL_ANYWHERE;
  return ncclSuccess;
}

static inline ncclResult_t issue(ncclComm_t comm, const shoal_call* call) {
  if (group_depth > 0) return add_call(comm, call);
  ncclResult_t result = enter_comm(comm);
  if (result == ncclSuccess) result = CORE(run, call, 1, NULL);
  leave_comm(comm);
  return result;
}

// The event is recorded before the launch, as NCCL does where CUDA cannot signal a launch's completion.
static ncclResult_t apply_config(ncclComm_t comm, const ncclCollConfig_t* config, shoal_call* call) {
  void* event;
  TRY(read_call_config(config, call, &event));
  return event && comm->has_gpu ? CORE(record_event, comm->device, event, call->stream) : ncclSuccess;
}

static inline ncclResult_t try_collective(ncclComm_t comm, shoal_call* call, const ncclCollConfig_t* config) {
  TRY(check_call(comm, call));
  if (config) TRY(apply_config(comm, config, call));
  return call->count == 0 ? check_health(comm) : issue(comm, call);
}

static ncclResult_t collective(ncclComm_t comm, shoal_call* call, const ncclCollConfig_t* config) {
  ncclResult_t result = try_collective(comm, call, config);
  return result == ncclSuccess ? result : note_in_group(result);
}

// The arguments that all collectives have, under the names that they have everywhere.
#define CALL(kind, ...) \
  &(shoal_call){.collective = kind, .src = src, .dst = dst, .count = count, .type = type, .stream = stream, __VA_ARGS__}
#define UNPACK(...) __VA_ARGS__

// Defines a collective and its form with a config.
#define COLLECTIVE(name, kind, parameters, ...)                                                                    \
  EXPORT(ncclResult_t, name, const void* src, void* dst, size_t count, UNPACK parameters, ncclComm_t comm,         \
         shoalStream_t stream) {                                                                                   \
    return collective(comm, CALL(kind, __VA_ARGS__), NULL);                                                        \
  }                                                                                                                \
  EXPORT(ncclResult_t, name##Config, const void* src, void* dst, size_t count, UNPACK parameters, ncclComm_t comm, \
         shoalStream_t stream, const ncclCollConfig_t* config) {                                                   \
    return collective(comm, CALL(kind, __VA_ARGS__), config);                                                      \
  }

COLLECTIVE(ncclAllReduce, SHOAL_ALL_REDUCE, (ncclDataType_t type, ncclRedOp_t op), .op = op)
COLLECTIVE(ncclReduce, SHOAL_REDUCE, (ncclDataType_t type, ncclRedOp_t op, int root), .op = op, .root = root)
COLLECTIVE(ncclReduceScatter, SHOAL_REDUCE_SCATTER, (ncclDataType_t type, ncclRedOp_t op), .op = op)
COLLECTIVE(ncclBroadcast, SHOAL_BROADCAST, (ncclDataType_t type, int root), .root = root)
COLLECTIVE(ncclAllGather, SHOAL_ALL_GATHER, (ncclDataType_t type))
COLLECTIVE(ncclAlltoAll, SHOAL_ALL_TO_ALL, (ncclDataType_t type))
COLLECTIVE(ncclGather, SHOAL_GATHER, (ncclDataType_t type, int root), .root = root)
COLLECTIVE(ncclScatter, SHOAL_SCATTER, (ncclDataType_t type, int root), .root = root)

EXPORT(ncclResult_t, ncclAllReduceWithBias, const void* src, void* dst, size_t count, ncclDataType_t type,
       ncclRedOp_t op, ncclComm_t comm, shoalStream_t stream, const void* bias) {
  return collective(comm, CALL(SHOAL_ALL_REDUCE, .op = op, .bias = bias), NULL);
}

EXPORT(ncclResult_t, ncclBcast, void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
       shoalStream_t stream) {
  return pncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

// One without elements is still made, because its peer makes the other half.
static ncclResult_t transfer(ncclComm_t comm, shoal_call* call) {
  TRY(check_call(comm, call));
  if (call->root != comm->rank) return issue(comm, call);
  start_group();  // where it must find its other half
  ncclResult_t result = note_in_group(add_call(comm, call)), ended = end_group();
  return result != ncclSuccess ? result : ended;
}

EXPORT(ncclResult_t, ncclSend, const void* src, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
       shoalStream_t stream) {
  void* dst = NULL;
  return note_in_group(transfer(comm, CALL(SHOAL_SEND, .root = peer)));
}

EXPORT(ncclResult_t, ncclRecv, void* dst, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
       shoalStream_t stream) {
  const void* src = NULL;
  return note_in_group(transfer(comm, CALL(SHOAL_RECV, .root = peer)));
}

static ncclResult_t one_sided(ncclComm_t comm, shoal_call* call, ncclWindow_t window, int signal, int context,
                              unsigned flags) {
  TRY(check_call(comm, call));
  if (flags) return fail(ncclInvalidArgument, "the flags are %u, and none is defined; pass 0", flags);
  const options* chosen = &comm->options;
  if ((unsigned)signal >= (unsigned)chosen->signals || (unsigned)context >= (unsigned)chosen->contexts) {
    return fail(ncclInvalidArgument,
                "there is no signal %d of context %d, as the communicator has %d contexts of %d signals; count both "
                "from 0, or raise numRmaSig or numRmaCtx",
                signal, context, chosen->contexts, chosen->signals);
  }
  call->counter = context * chosen->signals + signal;
  if (call->collective == SHOAL_PUT_SIGNAL) TRY(find_window(comm, window, &call->window));
  return issue(comm, call);
}

EXPORT(ncclResult_t, ncclPutSignal, const void* src, size_t count, ncclDataType_t type, int peer, ncclWindow_t window,
       size_t offset, int signal, int context, unsigned flags, ncclComm_t comm, shoalStream_t stream) {
  void* dst = NULL;
  return note_in_group(
      one_sided(comm, CALL(SHOAL_PUT_SIGNAL, .root = peer, .offset = offset), window, signal, context, flags));
}

EXPORT(ncclResult_t, ncclSignal, int peer, int signal, int context, unsigned flags, ncclComm_t comm,
       shoalStream_t stream) {
  shoal_call call = {.collective = SHOAL_SIGNAL, .root = peer, .stream = stream};
  return note_in_group(one_sided(comm, &call, NULL, signal, context, flags));
}

static ncclResult_t wait_for_signals(int count, const ncclWaitSignalDesc_t* wanted, ncclComm_t comm, void* stream) {
  if (count < 1 || !wanted) {
    return fail(ncclInvalidArgument, "cannot wait on %d descriptors at %p; pass at least one", count, (void*)wanted);
  }
  for (const ncclWaitSignalDesc_t* d = wanted; d < wanted + count; d++) {
    if (d->opCnt < 1) {
      return fail(ncclInvalidArgument, "cannot wait for %d signals from rank %d; set opCnt to at least 1", d->opCnt,
                  d->peer);
    }
    shoal_call call = {.collective = SHOAL_WAIT_SIGNAL, .count = d->opCnt, .root = d->peer, .stream = stream};
    TRY(one_sided(comm, &call, NULL, d->sigIdx, d->ctx, 0));
  }
  return ncclSuccess;
}

// Several descriptors make a group, so that a bad one takes no signal.
EXPORT(ncclResult_t, ncclWaitSignal, int count, ncclWaitSignalDesc_t* wanted, ncclComm_t comm, shoalStream_t stream) {
  if (count == 1) return note_in_group(wait_for_signals(count, wanted, comm, stream));
  start_group();
  ncclResult_t result = note_in_group(wait_for_signals(count, wanted, comm, stream)), ended = end_group();
  return result != ncclSuccess ? result : ended;
}

static ncclResult_t exchange_unevenly(ncclComm_t comm, shoal_call* call) {
  TRY(check_call(comm, call));
  if (!call->src_counts || !call->src_offsets || !call->dst_counts || !call->dst_offsets) {
    return fail(ncclInvalidArgument, "an array of counts or offsets is null; pass one with an entry for each rank");
  }
  return issue(comm, call);
}

EXPORT(ncclResult_t, ncclAlltoAllv, const void* src, const size_t src_counts[], const size_t src_offsets[], void* dst,
       const size_t dst_counts[], const size_t dst_offsets[], ncclDataType_t type, ncclComm_t comm,
       shoalStream_t stream) {
  const size_t count = 0;
  shoal_call* call = CALL(SHOAL_ALL_TO_ALL_V);
  call->src_counts = (const int64_t*)src_counts;
  call->src_offsets = (const int64_t*)src_offsets;
  call->dst_counts = (const int64_t*)dst_counts;
  call->dst_offsets = (const int64_t*)dst_offsets;
  return note_in_group(exchange_unevenly(comm, call));
}

EXPORT(ncclResult_t, ncclAllToAllv, const void* src, const size_t src_counts[], const size_t src_offsets[], void* dst,
       const size_t dst_counts[], const size_t dst_offsets[], ncclDataType_t type, ncclComm_t comm,
       shoalStream_t stream) {
  return pncclAlltoAllv(src, src_counts, src_offsets, dst, dst_counts, dst_offsets, type, comm, stream);
}

EXPORT(ncclResult_t, ncclAllToAll, const void* src, void* dst, size_t count, ncclDataType_t type, ncclComm_t comm,
       shoalStream_t stream) {
  return pncclAlltoAll(src, dst, count, type, comm, stream);
}
