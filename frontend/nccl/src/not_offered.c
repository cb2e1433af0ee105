// The functions of nccl.h and rccl.h that Shoal does not offer. Each says so, and what to use instead.
#include "group.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

static ncclResult_t refuse(const char* function, const char* advice) {
  return fail(ncclInvalidUsage, "Shoal does not offer %s; %s", function, advice);
}

// One that could have been part of a group fails the group.
#define CALL_NOT_OFFERED(name, advice, ...) \
  EXPORT(ncclResult_t, name, __VA_ARGS__) { return note_in_group(refuse(#name, advice)); }
#define NOT_OFFERED(name, advice, ...) \
  EXPORT(ncclResult_t, name, __VA_ARGS__) { return refuse(#name, advice); }

#define MSCCL "name the file in MSCCL_XML_FILES, and ordinary calls will use it"
NOT_OFFERED(mscclLoadAlgo, MSCCL, const char* path, mscclAlgoHandle_t* algorithm, int rank)
NOT_OFFERED(mscclUnloadAlgo, MSCCL, mscclAlgoHandle_t algorithm)
CALL_NOT_OFFERED(mscclRunAlgo, MSCCL, const void* src, const size_t src_counts[], const size_t src_offsets[], void* dst,
                 const size_t dst_counts[], const size_t dst_offsets[], size_t count, ncclDataType_t type, int root,
                 int peer, ncclRedOp_t op, mscclAlgoHandle_t algorithm, ncclComm_t comm, shoalStream_t stream)

EXPORT(ncclResult_t, ncclSetEncryption, const ncclEncryptionConfig_t* given) {
  ncclEncryptionConfig_t config = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
  TRY(check_pointer(given, "the config"));
  TRY(read_versioned(&config, sizeof config, given, NCCL_API_MAGIC, "NCCL_ENCRYPTION_CONFIG_INITIALIZER"));
  if (config.mode == NCCL_ENCRYPTION_MODE_NONE) return ncclSuccess;
  return refuse("ncclSetEncryption", "ranks prove who they are, but only the network can encrypt their traffic");
}
