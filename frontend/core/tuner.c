#include "tuner.h"

__typeof__(shoal_load_tuner_rules) shoal_go_load_tuner_rules;

int shoal_load_tuner_rules(size_t ranks, size_t nodes, const char* sysfs, shoal_tuner_rules* out, shoal_error* e) {
  int status = shoal_refuse_if_forked(e);
  return status ? status : shoal_go_load_tuner_rules(ranks, nodes, sysfs, out, e);
}
