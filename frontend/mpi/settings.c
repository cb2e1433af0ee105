#define _GNU_SOURCE
#include "settings.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifdef MPICH
static const bool under_mpich = true;
#else
static const bool under_mpich = false;
#endif

enum { ALGORITHM, BACKEND, FILE_NAME, VARIABLES };
enum { SPELLINGS = 3 };

// The first spelling that is set wins, as in MPICH.
#define SPELL(name) {"MPIR_CVAR_" name, "MPIR_PARAM_" name, "MPICH_" name}
static const char* const names[VARIABLES][SPELLINGS] = {SPELL("ALLREDUCE_INTRA_ALGORITHM"), SPELL("ALLREDUCE_CCL"),
                                                        SPELL("COLL_SELECTION_TUNING_JSON_FILE")};

static const char* const backends[] = {"auto", "nccl", "rccl", "shoal", NULL};
static const char* const own_algorithms[] = {
    "nb",      "smp",  "recursive_doubling",       "recursive_multiplying",      "tree",
    "recexch", "ring", "reduce_scatter_allgather", "k_reduce_scatter_allgather", NULL};

static settings current;
static char file_for_mpich[32];  // empty if it gets none

static const char* value_of(int variable) {
  for (int i = 0; i < SPELLINGS; i++) {
    const char* value = getenv(names[variable][i]);
    if (value && *value) return value;
  }
  return NULL;
}

static bool is_among(const char* word, const char* const* list) {
  while (*list && strcasecmp(word, *list) != 0) list++;
  return *list;
}

// The file stays open, because MPICH reads it again in a later session.
static bool keep_for_mpich(const char* text, shoal_error* error) {
  int file = memfd_create("shoal-selection", MFD_CLOEXEC);
  if (file < 0 || dprintf(file, "%s", text) < 0) {
    return fail(error, "cannot copy the selection file for MPICH: %s", strerror(errno));
  }
  snprintf(file_for_mpich, sizeof file_for_mpich, "/proc/self/fd/%d", file);
  return true;
}

static bool read_file(const char* path, settings* s) {
  shoal_mpi_selection selection;
  s->extras = extras_load(&s->error);
  if (!s->extras || s->extras->read_selection(path, &selection, &s->error) != SHOAL_OK) return false;
  s->digest = selection.digest;
  bool kept = !under_mpich || !selection.for_mpich || keep_for_mpich(selection.for_mpich, &s->error);
  free(selection.for_mpich);
  return kept;
}

static bool read_variables(settings* s) {
  const char *algorithm = value_of(ALGORITHM), *backend = value_of(BACKEND), *path = value_of(FILE_NAME);
  if (backend && !is_among(backend, backends)) {
    return fail(&s->error, "%s is \"%s\"; write auto, nccl, rccl or shoal", names[BACKEND][0], backend);
  }
  if (!algorithm || strcasecmp(algorithm, "auto") == 0) {
    s->policy = path ? BY_FILE : WHERE_IT_WINS;
  } else if (strcasecmp(algorithm, "ccl") == 0) {
    s->policy = ALWAYS;
  } else if (under_mpich || is_among(algorithm, own_algorithms)) {  // MPICH knows best which names it has
    s->policy = NEVER;
  } else {
    return fail(&s->error,
                "%s is \"%s\"; write ccl to offload always, auto to offload where that wins, or smp never to",
                names[ALGORITHM][0], algorithm);
  }
  return !path || read_file(path, s);
}

static void read_settings(void) {
  report_start();
  current.valid = read_variables(&current);
}

const settings* settings_get(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, read_settings);
  return &current;
}

// Threads may start sessions at the same time.
static pthread_mutex_t hiding = PTHREAD_MUTEX_INITIALIZER;
static int hiders;
static char* hidden[VARIABLES][SPELLINGS];

static void hide(int variable) {
  for (int i = 0; i < SPELLINGS; i++) {
    const char* value = getenv(names[variable][i]);
    if (value && (hidden[variable][i] = strdup(value))) unsetenv(names[variable][i]);
  }
}

void settings_hide(void) {
  const settings* s = settings_get();
  pthread_mutex_lock(&hiding);
  if (under_mpich && hiders++ == 0) {
    if (s->policy != NEVER) hide(ALGORITHM);
    hide(BACKEND);
    hide(FILE_NAME);
    if (*file_for_mpich) setenv(names[FILE_NAME][0], file_for_mpich, 1);
  }
  pthread_mutex_unlock(&hiding);
}

void settings_restore(void) {
  pthread_mutex_lock(&hiding);
  if (under_mpich && --hiders == 0) {
    if (*file_for_mpich) unsetenv(names[FILE_NAME][0]);
    for (int variable = 0; variable < VARIABLES; variable++) {
      for (int i = 0; i < SPELLINGS; i++) {
        if (hidden[variable][i]) setenv(names[variable][i], hidden[variable][i], 1);
        free(hidden[variable][i]);
        hidden[variable][i] = NULL;
      }
    }
  }
  pthread_mutex_unlock(&hiding);
}
