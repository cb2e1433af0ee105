// A tuner plugin of the version given by -DVERSION. It picks tree/LL128 for all-reduces up to LIMIT bytes.
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#ifndef NAME
#define NAME "test"
#endif
#ifndef LIMIT
#define LIMIT 4096
#endif

typedef void (*logger)(int level, unsigned long subsystems, const char* file, int line, const char* format, ...);
typedef struct {
  logger log;
  size_t limit;
} state;

static int start(size_t ranks, size_t nodes, logger log, void** context) {
  if (ranks == 5) return 3;
  state* s = *context = malloc(sizeof *s);
  *s = (state){log, (size_t)LIMIT};
  log(3, 0x40, __FILE__, __LINE__, "%zu ranks, %lu nodes, %5.1f%% %s %d %u %#x %c %.*s %lld %g\n", ranks, nodes, 99.5,
      "sure", -1, 7u, 255, 'x', 2, "abc", -(1LL << 40), 0.25);
  log(2, 0x40, __FILE__, __LINE__, "%d %Lf %s", 1, 2.0L, "lost");
  return 0;
}

static int choose(state* s, int collective, size_t bytes, int pipe_ops, float* costs, int algorithms, int protocols,
#if VERSION > 3
                  int registered,
#endif
                  int* channels) {
#if VERSION > 3
  if (registered != 0) abort();
#endif
  if (pipe_ops != 1 || algorithms != 7 || protocols != 3 || *channels != 0) abort();
  *channels = 2;
  s->log(3, 0x40, __FILE__, __LINE__, "asked about %zu bytes", bytes);
  if (collective == 4 && bytes <= s->limit) costs[1] = 0;
  if (collective == 2) costs[14] = 0;  // NVLS, which is not on offer
  if (collective == 0) costs[3] = 0;   // and then fails
  return collective == 0;
}

static int end(state* s) {
  s->log(3, 0x40, __FILE__, __LINE__, "ended");
  free(s);
  return 0;
}

#if VERSION >= 5
static int start_first(void** context, uint64_t id, size_t ranks, size_t nodes, logger log, int* domains,
                       double* constants) {
  if (id == 0 || domains[0] != (int)nodes) abort();
  constants[143] = 1;
  return start(ranks, nodes, log, context);
}
#define start start_first
#endif

#define JOIN(a, b) a##b
#define SYMBOL(version) JOIN(ncclTunerPlugin_v, version)
const void* const SYMBOL(VERSION)[5] = {NAME, start, choose, end};
