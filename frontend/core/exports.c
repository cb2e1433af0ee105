// The library's entry points.
#include "entry.h"

#define DEFINE(name, parameters, arguments) \
  int shoal_go_##name parameters;           \
  int shoal_##name parameters SHOAL_ENTER(shoal_go_##name arguments)
SHOAL_CORE_FUNCTIONS(DEFINE)

#define LIST(name, parameters, arguments) shoal_##name,
const shoal_core shoal_core_functions = {SHOAL_CORE_FUNCTIONS(LIST)};
const int shoal_core_version = SHOAL_CORE_VERSION;
