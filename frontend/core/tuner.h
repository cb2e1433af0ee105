// What libnccl-tuner-shoal.so takes from the core: rules, in NCCL's terms.
#ifndef SHOAL_TUNER_H
#define SHOAL_TUNER_H

#include "core.h"

#define SHOAL_TUNER_ANY (-1)

typedef struct {
  size_t min_bytes, max_bytes;  // both inclusive
  int collective;               // NCCL's number
  int pipe_ops, registered;     // or SHOAL_TUNER_ANY
  uint32_t entries;             // a bit for each entry of the table of costs that the rule admits
  int channels;                 // below 1 to leave them to the host
  int line;
} shoal_tuner_rule;

typedef struct {
  shoal_tuner_rule* list;  // the caller frees this and source
  size_t count;
  size_t foreign;  // rules that were left out because only Shoal has their algorithm or collective
  char* source;    // null if there is neither a rule file nor a machine with built-in rules
} shoal_tuner_rules;

// Gives a communicator the rules of the rule file, or without one those for the machine that sysfs shows.
int shoal_load_tuner_rules(size_t ranks, size_t nodes, const char* sysfs, shoal_tuner_rules* out, shoal_error* e);

#endif
