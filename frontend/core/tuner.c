#include "tuner.h"

#include "entry.h"

__typeof__(shoal_load_tuner_rules) shoal_go_load_tuner_rules;

int shoal_load_tuner_rules(size_t ranks, size_t nodes, const char* sysfs, shoal_tuner_rules* out, shoal_error* e) {
  SHOAL_ENTER(shoal_go_load_tuner_rules(ranks, nodes, sysfs, out, e))
}
