// Bad arguments, and what is not offered.
#include <string.h>

#include "harness.h"

#define INVALID(call, text) GIVES(call, ncclInvalidArgument, text)
#define NOT_OFFERED(call) GIVES(call, ncclInvalidUsage, "does not offer")

CASE(version_and_strings) {
  int version;
  OK(ncclGetVersion(&version));
  CHECK(version == 23102 && version == NCCL_VERSION(NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH));
  CHECK(strcmp(ncclGetLastError(NULL), "") == 0);
  for (int result = 0; result < ncclNumResults; result++) CHECK(!strstr(ncclGetErrorString(result), "unknown"));
  CHECK(strstr(ncclGetErrorString(-1), "unknown"));
}

// Only rank 0 errs, and the communicator is none the worse.
static void bad_calls(rank* r) {
  ncclComm_t comm = r->comm, child;
  cudaStream_t stream = r->stream;
  int* data = new_ints(8, 0);
  if (r->rank == 0) {
    INVALID(ncclAllReduce(data, data, 1, ncclInt, ncclSum, NULL, stream), "not a communicator");
    INVALID(ncclAllReduce(data, data, 1, ncclInt, ncclSum, (ncclComm_t)data, stream), "not a communicator");
    INVALID(ncclAllReduce(data, data, 0, ncclNumTypes, ncclSum, comm, stream), "data type 12");
    INVALID(ncclAllReduce(data, data, 1, ncclInt, ncclNumOps, comm, stream), "operation 5");
    INVALID(ncclAllReduce(data, data, 1, ncclInt, -1, comm, stream), "operation -1");
    INVALID(ncclAllReduce(data, NULL, 1, ncclInt, ncclSum, comm, stream), "null");
    INVALID(ncclAllReduce(data, data + 1, 4, ncclInt, ncclSum, comm, stream), "overlap");
    INVALID(ncclAllGather(data, data, SIZE_MAX, ncclInt, comm, stream), "count");
    INVALID(ncclBcast(data, 1, ncclInt, 2, comm, stream), "no rank 2");
    INVALID(ncclRecv(data, 1, ncclInt, -1, comm, stream), "no rank -1");
    INVALID(ncclAlltoAllv(data, NULL, NULL, data, NULL, NULL, ncclInt, comm, stream), "null");
    INVALID(ncclAllGatherConfig(data, data, 1, ncclInt, comm, stream, &(ncclCollConfig_t){0}), "INITIALIZER");
    INVALID(ncclCommSplit(comm, -2, 0, &child, NULL), "color");
    INVALID(ncclCommSplit(comm, 0, 0, NULL, NULL), "null");
    INVALID(ncclCommShrink(comm, (int[]){0}, 1, &child, NULL, NCCL_SHRINK_ABORT), "exclude rank 0");
    INVALID(ncclCommShrink(comm, (int[]){1}, 1, &child, NULL, 6), "flags");
    INVALID(ncclCommGrow(comm, 2, NULL, -1, &child, NULL), "grow");
    INVALID(ncclCommRevoke(comm, 1), "flags");
    INVALID(ncclCommMemStats(comm, 9, &(uint64_t){0}), "statistic");
    INVALID(ncclCommRegister(comm, NULL, 8, &(void*){0}), "register");
    INVALID(ncclCommInitAll(&child, 0, NULL), "at least one");
    INVALID(ncclCommInitAll(&child, 1, (int[]){-1}), "no GPU -1");
    INVALID(ncclMemFree(data + 1), "did not allocate");
    GIVES(ncclCommDeregister(comm, data), ncclInvalidUsage, "not registered");
    GIVES(ncclCommResume(comm), ncclInvalidUsage, "not suspended");
    OK(ncclCommDeregister(comm, NULL));
    OK(ncclCommWindowDeregister(comm, NULL));
    OK(ncclMemFree(NULL));
    OK(ncclCommFinalize(NULL));
  }
  check_sum(comm, stream);
}

CASE(bad_arguments) { in_threads(2, bad_calls); }

CASE(misused_operations) {
  ncclComm_t comms[2];
  ncclRedOp_t ops[2];
  int value = 3;
  for (int i = 0; i < 2; i++) {
    OK(ncclCommInitAll(&comms[i], 1, NULL));
    OK(ncclRedOpCreatePreMulSum(&ops[i], &value, ncclInt, ncclScalarHostImmediate, comms[i]));
  }
  OK(ncclAllReduce(&value, &value, 1, ncclInt, ops[0], comms[0], NULL));
  CHECK(value == 9);
  INVALID(ncclAllReduce(&value, &value, 1, ncclInt, ops[0], comms[1], NULL), "this communicator");
  INVALID(ncclAllReduce(&value, &value, 1, ncclFloat, ops[0], comms[0], NULL), "data type");
  INVALID(ncclRedOpDestroy(ncclSum, comms[0]), "built in");
  OK(ncclRedOpDestroy(ops[0], comms[0]));
  INVALID(ncclRedOpDestroy(ops[0], comms[0]), "no operation");
  OK(ncclCommDestroy(comms[0]));
  INVALID(ncclCommDestroy(comms[0]), "destroyed");
}

// From NCCL's device headers.
ncclResult_t ncclDevCommCreate(ncclComm_t comm, const void* requirements, void* made);

static void asking_too_much(rank* r) {
  int value = 0;
  ncclEncryptionConfig_t encryption = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
  OK(ncclSetEncryption(&encryption));
  encryption.mode = NCCL_ENCRYPTION_MODE_PSK;
  NOT_OFFERED(ncclSetEncryption(&encryption));

  NOT_OFFERED(ncclDevCommCreate(r->comm, &value, &value));
  NOT_OFFERED(mscclLoadAlgo("ring.xml", &value, 0));
}

CASE(not_offered) { in_threads(1, asking_too_much); }
