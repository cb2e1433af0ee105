#define _GNU_SOURCE
#include "config.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define UNSET NCCL_CONFIG_UNDEF_INT

typedef struct {
  size_t size;
  unsigned magic, version;
} head;

ncclResult_t read_versioned(void* ours, size_t size, const void* theirs, unsigned magic, const char* initializer) {
  head given;
  memcpy(&given, theirs, sizeof given);
  if (given.magic != magic || given.size < sizeof given) {
    return fail(ncclInvalidArgument, "a struct was not initialised; start it from %s", initializer);
  }
  memcpy(ours, theirs, given.size < size ? given.size : size);
  return ncclSuccess;
}

static ncclResult_t check_range(const char* field, int value, int least, int most) {
  if (value == UNSET || (value >= least && value <= most)) return ncclSuccess;
  if (most == INT_MAX) return fail(ncclInvalidArgument, "the config's %s is %d; set at least %d", field, value, least);
  return fail(ncclInvalidArgument, "the config's %s is %d; set %d to %d", field, value, least, most);
}

static ncclResult_t check_blocks(int least, int most) {
  TRY(check_range("minCTAs", least, 1, most > 0 ? most : INT_MAX));
  return check_range("maxCTAs", most, 1, INT_MAX);
}

static ncclResult_t apply_config(const ncclConfig_t* given, options* chosen) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  TRY(read_versioned(&config, sizeof config, given, NCCL_API_MAGIC, "NCCL_CONFIG_INITIALIZER"));
  // The size cannot tell: these took over what was padding.
  if (config.version < NCCL_VERSION(2, 18, 0)) config.splitShare = UNSET;
  if (config.version < NCCL_VERSION(2, 26, 0)) config.trafficClass = UNSET;
  if (config.version < NCCL_VERSION(2, 17, 0)) {
    config.cgaClusterSize = config.minCTAs = config.maxCTAs = UNSET;
    config.netName = NULL;
  }
  TRY(check_range("blocking", config.blocking, 0, 1));
  TRY(check_range("cgaClusterSize", config.cgaClusterSize, 0, INT_MAX));
  TRY(check_range("splitShare", config.splitShare, 0, 1));
  TRY(check_blocks(config.minCTAs, config.maxCTAs));
  if (config.version >= NCCL_VERSION(2, 27, 0)) {
    TRY(check_range("collnetEnable", config.collnetEnable, 0, 1));
    TRY(check_range("CTAPolicy", config.CTAPolicy, 0, NCCL_CTA_POLICY_EFFICIENCY | NCCL_CTA_POLICY_ZERO));
    TRY(check_range("shrinkShare", config.shrinkShare, 0, 1));
    TRY(check_range("nvlsCTAs", config.nvlsCTAs, 1, INT_MAX));
  }

  *chosen = (options){.blocking = config.blocking != 0};
  if (config.maxCTAs != UNSET) {
    snprintf(chosen->max_blocks, sizeof chosen->max_blocks, "NCCL_MAX_CTAS=%d", config.maxCTAs);
  }
  if (config.netName) snprintf(chosen->net, sizeof chosen->net, "NCCL_NET=%s", config.netName);
  if (config.trafficClass >= 0) {
    snprintf(chosen->traffic_class, sizeof chosen->traffic_class, "NCCL_IB_TC=%d", config.trafficClass);
    snprintf(chosen->service_level, sizeof chosen->service_level, "NCCL_IB_SL=%d", config.trafficClass & 15);
  }
  return ncclSuccess;
}

ncclResult_t read_config(const ncclConfig_t* config, options* chosen) {
  if (config) TRY(apply_config(config, chosen));
  const char* blocking = getenv("NCCL_COMM_BLOCKING");
  if (!blocking || !*blocking) return ncclSuccess;
  // This is how NCCL reads it. The core warns of a value that is odd.
  long long value = strtoll(blocking, NULL, 0);
  if (value == 0 || value == 1) chosen->blocking = value;
  return ncclSuccess;
}

// A selection is always met if it only rules out algorithms that Shoal lacks, as XLA's "^symk" does.
static bool always_met(const char* selection) {
  return !*selection || (*selection == '^' && !strcasestr(selection, "ring") && !strcasestr(selection, "tree"));
}

ncclResult_t read_call_config(const ncclCollConfig_t* given, void** event) {
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  TRY(read_versioned(&config, sizeof config, given, NCCL_API_MAGIC, "NCCL_COLLCONFIG_INITIALIZER"));
  TRY(check_blocks(config.minCTAs, config.maxCTAs));
  if (config.algSelection && config.forceAlgSelection && !always_met(config.algSelection)) {
    return fail(ncclInvalidUsage,
                "Shoal does not offer a forced algSelection (\"%s\"); set forceAlgSelection to 0, or use NCCL_ALGO",
                config.algSelection);
  }
  *event = config.launchCompletionEvent;
  return ncclSuccess;
}
