// Reads the structs that grow from one version of NCCL to the next.
#ifndef SHOAL_NCCL_CONFIG_H
#define SHOAL_NCCL_CONFIG_H

#include "library.h"

// What Shoal takes from an ncclConfig_t.
typedef struct {
  bool blocking;
  // "NCCL_NAME=value", or empty where the config gives none. The aliases make the core read these as NCCL would.
  char max_blocks[32], net[96], traffic_class[32], service_level[32];
} options;

// A null config leaves the options as they are, but for NCCL_COMM_BLOCKING.
ncclResult_t read_config(const ncclConfig_t* config, options* chosen);

// Stores the event to record, or null.
ncclResult_t read_call_config(const ncclCollConfig_t* config, void** event);

// Copies as much of the caller's struct as both sides know over ours, which holds defaults.
ncclResult_t read_versioned(void* ours, size_t size, const void* theirs, unsigned magic, const char* initializer);

#endif
