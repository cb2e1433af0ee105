// Reads the structs that grow from one version of NCCL to the next.
#ifndef SHOAL_NCCL_CONFIG_H
#define SHOAL_NCCL_CONFIG_H

#include "library.h"

// What Shoal takes from an ncclConfig_t.
typedef struct {
  bool blocking;
  bool eager_signals;
  int contexts, signals;  // that one-sided calls may name
  // "NCCL_NAME=value", or empty where the config gives none. The aliases make the core read these as NCCL would.
  char max_blocks[32], net[96], traffic_class[32], service_level[32], cta_policy[32];
  char name[128];
} options;

// A program that asks for no number of contexts or of signals gets these, where NCCL gives one of each.
enum { USUAL_CONTEXTS = 8, USUAL_SIGNALS = SHOAL_COUNTERS / USUAL_CONTEXTS };
#define DEFAULT_OPTIONS ((options){.blocking = true, .contexts = USUAL_CONTEXTS, .signals = USUAL_SIGNALS})

// A null config leaves the options as they are, but for NCCL_COMM_BLOCKING.
ncclResult_t read_config(const ncclConfig_t* config, options* chosen);

// Adjusts the call, and stores the event to record, or null.
ncclResult_t read_call_config(const ncclCollConfig_t* config, shoal_call* call, void** event);

// Gives the call an algorithm that an algSelection admits, and returns whether there is one.
bool select_algorithm(const char* selection, shoal_call* call);

// Copies as much of the caller's struct as both sides know over ours, which holds defaults.
ncclResult_t read_versioned(void* ours, size_t size, const void* theirs, unsigned magic, const char* initializer);

#endif
