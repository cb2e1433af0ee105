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

static ncclResult_t check_policy(int policy) {
  return check_range("CTAPolicy", policy, 0, NCCL_CTA_POLICY_EFFICIENCY | NCCL_CTA_POLICY_ZERO);
}

// Each signal of each context takes one of the core's counters.
static ncclResult_t share_counters(int contexts, int signals, options* chosen) {
  TRY(check_range("numRmaCtx", contexts, 0, SHOAL_COUNTERS));
  TRY(check_range("numRmaSig", signals, 0, SHOAL_COUNTERS / (contexts > 0 ? contexts : 1)));
  if (signals == UNSET) signals = contexts > USUAL_CONTEXTS ? SHOAL_COUNTERS / contexts : USUAL_SIGNALS;
  if (contexts == UNSET) contexts = signals > USUAL_SIGNALS ? SHOAL_COUNTERS / signals : USUAL_CONTEXTS;
  chosen->contexts = contexts, chosen->signals = signals;
  return ncclSuccess;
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
    TRY(check_policy(config.CTAPolicy));
    TRY(check_range("shrinkShare", config.shrinkShare, 0, 1));
    TRY(check_range("nvlsCTAs", config.nvlsCTAs, 1, INT_MAX));
  }
  TRY(check_range("rmaEagerInit", config.rmaEagerInit, 0, 1));

  *chosen = (options){.blocking = config.blocking != 0, .eager_signals = config.rmaEagerInit == 1};
  TRY(share_counters(config.numRmaCtx, config.numRmaSig, chosen));
  if (config.CTAPolicy >= 0) {
    snprintf(chosen->cta_policy, sizeof chosen->cta_policy, "NCCL_CTA_POLICY=%d",
             config.CTAPolicy & NCCL_CTA_POLICY_ZERO);
  }
  if (config.maxCTAs != UNSET) {
    snprintf(chosen->max_blocks, sizeof chosen->max_blocks, "NCCL_MAX_CTAS=%d", config.maxCTAs);
  }
  if (config.netName) snprintf(chosen->net, sizeof chosen->net, "NCCL_NET=%s", config.netName);
  if (config.version >= NCCL_VERSION(2, 27, 0) && config.commName) {
    snprintf(chosen->name, sizeof chosen->name, "%s", config.commName);
  }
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

ncclResult_t read_call_config(const ncclCollConfig_t* given, shoal_call* call, void** event) {
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  TRY(read_versioned(&config, sizeof config, given, NCCL_API_MAGIC, "NCCL_COLLCONFIG_INITIALIZER"));
  TRY(check_blocks(config.minCTAs, config.maxCTAs));
  TRY(check_range("forceAlgSelection", config.forceAlgSelection, 0, 1));
  TRY(check_policy(config.CTAPolicy));
  if (config.CTAPolicy != UNSET) {
    call->cta_policy = config.CTAPolicy & NCCL_CTA_POLICY_ZERO ? SHOAL_CTAS_ZERO : SHOAL_CTAS_USED;
  }
  const char* selection = config.algSelection;
  if (selection && *selection && !select_algorithm(selection, call) && config.forceAlgSelection) {
    return fail(ncclInvalidArgument,
                "Shoal has no algorithm for this call in the algSelection \"%s\"; admit RING, TREE or PAT where NCCL "
                "has them, or set forceAlgSelection to 0",
                selection);
  }
  *event = config.launchCompletionEvent;
  return ncclSuccess;
}
