#include "report.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

static const char* const reasons[OUTCOMES] = {
    [USER_OPERATION] = "user-defined operation",
    [OTHER_OPERATION] = "unsupported operation",
    [DERIVED_TYPE] = "derived type",
    [OTHER_TYPE] = "unsupported type",
    [INTERCOMMUNICATOR] = "intercommunicator",
    [EMPTY_OR_INVALID] = "empty or invalid",
    [TURNED_OFF] = "another algorithm named",
    [NOT_SELECTED] = "not selected by the file",
    [TOO_SMALL] = "too small",
    [ONE_RANK] = "one rank",
    [FAST_NETWORK] = "RDMA network",
    [LITTLE_USED] = "little-used communicator",
    [NOT_JOINED] = "could not join",
};

static bool counting;
static atomic_ullong counts[OUTCOMES];

void report_start(void) { counting = getenv("SHOAL_DEBUG") || getenv("NCCL_DEBUG"); }

bool report_is_counting(void) { return counting; }

void report_count(outcome what) {
  if (counting) atomic_fetch_add_explicit(&counts[what], 1, memory_order_relaxed);
}

static bool log_line(int level, const char* text) {
  shoal_error ignored;
  const shoal_core* core = shoal_load_core(&ignored);
  return core && core->log(level, "INIT", text, &ignored) == SHOAL_OK;
}

void report_counts(int world_rank) {
  if (!counting) return;
  unsigned long long taken[OUTCOMES], total = 0;
  char others[OUTCOMES * 64] = "", rank[32] = "", line[sizeof others + 256];
  for (int what = 0, length = 0; what < OUTCOMES; what++) {
    total += taken[what] = atomic_exchange(&counts[what], 0);
    if (!reasons[what] || !taken[what]) continue;
    length += snprintf(others + length, sizeof others - length, "%s %llu %s",
                       length ? "," : "; left to MPI:", taken[what], reasons[what]);
  }
  if (world_rank >= 0) snprintf(rank, sizeof rank, " on rank %d", world_rank);
  snprintf(line, sizeof line, "MPI_Allreduce%s: offloaded %llu of %llu calls, %llu on a GPU%s", rank,
           taken[OFFLOADED] + taken[OFFLOADED_ON_GPU], total, taken[OFFLOADED_ON_GPU], others);
  log_line(SHOAL_LOG_INFO, line);
}

void report_warning(const char* consequence, const shoal_error* cause) {
  char line[sizeof cause->message + 256];
  snprintf(line, sizeof line, "%s: %s", consequence, cause->message);
  // The cause may be that the core or its settings are unusable.
  if (!log_line(SHOAL_LOG_WARN, line)) fprintf(stderr, "shoal: %s\n", line);
}

// MPIs have few codes to give, so there is one, and its string is the latest failure's.
static int error_code(const shoal_error* cause) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static int code = MPI_ERR_OTHER;
  char text[MPI_MAX_ERROR_STRING];
  snprintf(text, sizeof text, "shoal: %.*s", (int)(sizeof text - sizeof "shoal: "), cause->message);

  pthread_mutex_lock(&lock);
  int class, added;
  if (code == MPI_ERR_OTHER && PMPI_Add_error_class(&class) == MPI_SUCCESS &&
      PMPI_Add_error_code(class, &added) == MPI_SUCCESS) {
    code = added;
  }
  if (code != MPI_ERR_OTHER) PMPI_Add_error_string(code, text);
  int result = code;
  pthread_mutex_unlock(&lock);
  return result;
}

int report_failure(MPI_Comm comm, const shoal_error* cause) {
  report_warning("MPI_Allreduce failed", cause);  // in full, which an error string is too short for
  int code = error_code(cause);
  PMPI_Comm_call_errhandler(comm, code);
  return code;
}

bool fail(shoal_error* error, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(error->message, sizeof error->message, format, arguments);
  va_end(arguments);
  return false;
}
