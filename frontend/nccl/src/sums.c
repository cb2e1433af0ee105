// Pre-multiplied sums.
#include <stdlib.h>
#include <string.h>

#include "comm.h"

// Numbers run through the process, so that one communicator's operation means nothing to another.
static ncclRedOp_t next_op(void) {
  static atomic_uint made;
  return ncclNumOps + made++ % (ncclMaxRedOp - ncclNumOps);
}

static scaled_sum** find(ncclComm_t comm, int op) {
  scaled_sum** link = &comm->sums;
  while (*link && (int)(*link)->op != op) link = &(*link)->next;
  return link;
}

static ncclResult_t refuse_unknown(int op) {
  return fail(ncclInvalidArgument,
              "the communicator has no operation %d; pass one of ncclRedOp_t, or one created for this communicator",
              op);
}

ncclResult_t find_scaled_sum(ncclComm_t comm, shoal_call* call) {
  lock(&comm->lock);
  const scaled_sum* found = *find(comm, call->op);
  scaled_sum sum = found ? *found : (scaled_sum){0};
  unlock(&comm->lock);
  if (!found) return refuse_unknown(call->op);
  if ((int)sum.type != call->type) {
    return fail(ncclInvalidArgument, "the operation was created for data type %d, but the call has %d; create another",
                sum.type, call->type);
  }
  call->op = SHOAL_SUM;
  call->factor_kind = sum.factor_kind;
  call->factor = sum.factor;
  return ncclSuccess;
}

EXPORT(ncclResult_t, ncclRedOpCreatePreMulSum, ncclRedOp_t* op, void* scalar, ncclDataType_t type,
       ncclScalarResidence_t residence, ncclComm_t comm) {
  TRY(check_comm(comm, STARTED));
  TRY(check_pointer(op, "the operation"));
  TRY(check_pointer(scalar, "the scalar"));
  TRY(check_type(type));
  if (residence != ncclScalarDevice && residence != ncclScalarHostImmediate) {
    return fail(ncclInvalidArgument, "there is no residence %d; pass one of ncclScalarResidence_t", (int)residence);
  }
  scaled_sum* sum = malloc(sizeof *sum);
  if (!sum) return out_of_memory();
  *sum = (scaled_sum){.op = next_op(), .type = type};
  if (residence == ncclScalarDevice) {
    sum->factor_kind = SHOAL_FACTOR_ADDRESS;
    sum->factor = (uintptr_t)scalar;
  } else {
    sum->factor_kind = SHOAL_FACTOR_VALUE;
    memcpy(&sum->factor, scalar, type_bytes(type));
  }
  *op = sum->op;
  lock(&comm->lock);
  sum->next = comm->sums;
  comm->sums = sum;
  unlock(&comm->lock);
  return ncclSuccess;
}

EXPORT(ncclResult_t, ncclRedOpDestroy, ncclRedOp_t op, ncclComm_t comm) {
  TRY(check_comm(comm, ALIVE));
  if ((unsigned)op < ncclNumOps) {
    return fail(ncclInvalidArgument, "operation %d is built in; destroy only those that were created", (int)op);
  }
  lock(&comm->lock);
  scaled_sum **link = find(comm, op), *sum = *link;
  if (sum) *link = sum->next;
  unlock(&comm->lock);
  if (!sum) return refuse_unknown(op);
  free(sum);
  return ncclSuccess;
}
