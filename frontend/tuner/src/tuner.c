// libnccl-tuner-shoal.so: a tuner plugin that gives Shoal's rules to the real NCCL and RCCL.
//
// The core reads the rules when a communicator starts. Loading the plugin and looking a call up never enter Go.
#include "../../core/tuner.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "host.h"
#include "loader.h"

#ifndef SYSFS
#define SYSFS "/sys"
#endif

// NCCL's results.
enum { SUCCESS = 0, SYSTEM_ERROR = 2, INVALID_USAGE = 5 };

// NCCL's numbers index these.
enum { ALGORITHMS = 7, PROTOCOLS = 3 };
static const char* const collective_names[] = {"broadcast", "reduce", "allgather", "reducescatter", "allreduce"};
static const char* const algorithm_names[ALGORITHMS] = {"tree",      "ring", "collnet_direct", "collnet_chain", "nvls",
                                                        "nvls_tree", "pat"};
static const char* const protocol_names[PROTOCOLS] = {"ll", "ll128", "simple"};

typedef struct {
  host_log log;
  shoal_tuner_rules rules;
} tuner;

static int load_rules(size_t ranks, size_t nodes, shoal_tuner_rules* rules, shoal_error* error) {
  if (!shoal_load_core(error)) return SYSTEM_ERROR;
  void* core = dlopen("libshoal-core.so", RTLD_NOW | RTLD_NOLOAD);
  __typeof__(shoal_load_tuner_rules)* load = core ? dlsym(core, "shoal_load_tuner_rules") : NULL;
  if (!load) {
    snprintf(error->message, sizeof error->message,
             "libshoal-core.so has no rules; take all libraries from one build of Shoal");
    return SYSTEM_ERROR;
  }
  return load(ranks, nodes, SYSFS, rules, error) == SHOAL_OK ? SUCCESS : INVALID_USAGE;
}

// A failure fails the communicator: a rank that went on without the rules would choose differently, and hang.
static int start(size_t ranks, size_t nodes, host_logger logger, void** context) {
  tuner* t = *context = calloc(1, sizeof *t);
  if (!t) return SYSTEM_ERROR;
  t->log = host_log_of(logger);
  shoal_error error;
  int result = load_rules(ranks, nodes, &t->rules, &error);
  if (result != SUCCESS) {
    LOG_ERROR(t->log, "%s", error.message);
    free(t);
    *context = NULL;
  } else if (t->rules.source) {
    LOG_INFO(t->log, SUBSYSTEM_INIT | SUBSYSTEM_TUNING,
             "%s: %zu rules for %zu ranks on %zu nodes, and %zu that only Shoal can follow", t->rules.source,
             t->rules.count, ranks, nodes, t->rules.foreign);
  } else {
    LOG_INFO(t->log, SUBSYSTEM_INIT | SUBSYSTEM_TUNING, "no NCCL_TUNER_CONFIG_FILE and no CPX mode: nothing changes");
  }
  return result;
}

static int end(void* context) {
  tuner* t = context;
  if (!t) return SUCCESS;
  free(t->rules.list);
  free(t->rules.source);
  free(t);
  return SUCCESS;
}

static int meets(int condition, int value) { return condition == SHOAL_TUNER_ANY || condition == value; }

// Returns the rule's cheapest entry that the host offers, or -1. One that it has marked would fail if revived.
static int cheapest_entry(const shoal_tuner_rule* rule, const float* costs, int algorithms, int protocols) {
  int best = -1;
  for (int a = 0; a < algorithms && a < ALGORITHMS; a++) {
    for (int p = 0; p < protocols && p < PROTOCOLS; p++) {
      int entry = a * protocols + p;
      int admitted = rule->entries >> (a * PROTOCOLS + p) & 1;
      if (admitted && costs[entry] >= 0 && (best < 0 || costs[entry] < costs[best])) best = entry;
    }
  }
  return best;
}

// NCCL's header calls the costs a float**, but they are one block.
static int choose(void* context, int collective, size_t bytes, int pipe_ops, float* costs, int algorithms,
                  int protocols, int registered, int* channels) {
  const tuner* t = context;
  for (size_t i = 0; t && i < t->rules.count; i++) {
    const shoal_tuner_rule* rule = &t->rules.list[i];
    if (rule->collective != collective || bytes < rule->min_bytes || bytes > rule->max_bytes) continue;
    if (!meets(rule->pipe_ops, pipe_ops) || !meets(rule->registered, registered != 0)) continue;
    int entry = cheapest_entry(rule, costs, algorithms, protocols);
    if (entry < 0) continue;
    costs[entry] = 0;  // RCCL counts only exactly 0 as a choice
    if (rule->channels > 0) *channels = rule->channels;
    LOG_INFO(t->log, SUBSYSTEM_TUNING, "%s: %zu bytes -> %s/%s, by %s:%d", collective_names[collective], bytes,
             algorithm_names[entry / protocols], protocol_names[entry % protocols], t->rules.source, rule->line);
    break;
  }
  return SUCCESS;
}

static int choose_v3(void* context, int collective, size_t bytes, int pipe_ops, float* costs, int algorithms,
                     int protocols, int* channels) {
  return choose(context, collective, bytes, pipe_ops, costs, algorithms, protocols, 0, channels);
}

static int start_v5(void** context, uint64_t id, size_t ranks, size_t nodes, host_logger logger, void* domains,
                    void* constants) {
  (void)id, (void)domains, (void)constants;
  return start(ranks, nodes, logger, context);
}

#define EXPORT(version, start_function, choose_function)                      \
  __attribute__((visibility("default"))) const struct {                       \
    const char* name;                                                         \
    __typeof__(start_function)* init;                                         \
    __typeof__(choose_function)* get_coll_info;                               \
    __typeof__(end)* finalize;                                                \
    void* get_chunk_size; /* from version 6 on; null leaves it to the host */ \
  } ncclTunerPlugin_v##version = {"shoal", start_function, choose_function, end, NULL}

EXPORT(3, start, choose_v3);
EXPORT(4, start, choose);
EXPORT(5, start_v5, choose);
EXPORT(6, start_v5, choose);
