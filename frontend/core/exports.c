// The library's entry points. They keep a forked child out of Go, whose threads a fork does not copy.
#include <pthread.h>
#include <stdio.h>

#include "core.h"

static int forked;

static void note_fork(void) { forked = 1; }

__attribute__((constructor)) static void watch_for_forks(void) { pthread_atfork(NULL, NULL, note_fork); }

int shoal_refuse_if_forked(shoal_error* e) {
  if (!forked) return SHOAL_OK;
  snprintf(e->message, sizeof e->message,
           "this process was forked from one that had already used Shoal, and cannot use it; fork before the first "
           "communicator or ID is made, or start processes afresh (in Python, with the spawn method)");
  return SHOAL_FORKED;
}

#define DEFINE(name, parameters, arguments) \
  int shoal_go_##name parameters;           \
  int shoal_##name parameters { return forked ? shoal_refuse_if_forked(e) : shoal_go_##name arguments; }
SHOAL_CORE_FUNCTIONS(DEFINE)

#define LIST(name, parameters, arguments) shoal_##name,
const shoal_core shoal_core_functions = {SHOAL_CORE_FUNCTIONS(LIST)};
const int shoal_core_version = SHOAL_CORE_VERSION;
