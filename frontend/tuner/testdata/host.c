// Plays NCCL's part: main PLUGIN VERSION RANKS CALL..., where a call is "collective bytes pipeOps regBuff".
// It prints the log, and for each call the entries that the plugin set to 0, and the channels.
#include <dlfcn.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

typedef void (*logger)(int, unsigned long, const char*, int, const char*, ...);

static void print_log(int level, unsigned long subsystems, const char* file, int line, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fprintf(stderr, "level %d: ", level);
  vfprintf(stderr, format, arguments);
  fputc('\n', stderr);
  va_end(arguments);
}

int ncclGetVersion(int* version) { return !(*version = 22803); }

static void ask(void* choose, int version, void* context, const char* call) {
  int collective, pipe_ops, registered, channels = 0;
  size_t bytes;
  float costs[21];
  if (sscanf(call, "%d %zu %d %d", &collective, &bytes, &pipe_ops, &registered) != 4) exit(2);
  for (int i = 0; i < 21; i++) costs[i] = i < 6 && i != 2 ? 50 - i : -1;  // trees and rings, but not tree/simple
  int result = version == 3 ? ((int (*)(void*, int, size_t, int, float*, int, int, int*))choose)(
                                  context, collective, bytes, pipe_ops, costs, 6, 3, &channels)
                            : ((int (*)(void*, int, size_t, int, float*, int, int, int, int*))choose)(
                                  context, collective, bytes, pipe_ops, costs, 7, 3, registered, &channels);
  if (result) exit(result);
  for (int i = 0; i < 21; i++) {
    if (costs[i] != (i < 6 && i != 2 ? 50 - i : -1)) printf("[%d]=%g ", i, costs[i]);
  }
  printf("channels=%d\n", channels);
}

int main(int argc, char** argv) {
  char symbol[32];
  int version = atoi(argv[2]), ranks = atoi(argv[3]), status;
  snprintf(symbol, sizeof symbol, "ncclTunerPlugin_v%d", version);
  void* library = dlopen(argv[1], RTLD_NOW);
  void** plugin = library ? dlsym(library, symbol) : NULL;
  if (!plugin) return fprintf(stderr, "%s\n", dlerror()), 99;

  // A server may fork between loading the plugin and using it.
  if (fork()) return wait(&status) > 0 && WIFEXITED(status) ? WEXITSTATUS(status) : 98;
  alarm(60);

  void* context;
  status = version < 5 ? ((int (*)(size_t, size_t, logger, void**))plugin[1])(ranks, 1, print_log, &context)
                       : ((int (*)(void**, uint64_t, size_t, size_t, logger, void*, void*))plugin[1])(
                             &context, 1, ranks, 1, print_log, NULL, NULL);
  if (status) return status;
  for (int i = 4; i < argc; i++) ask(plugin[2], version, context, argv[i]);
  return ((int (*)(void*))plugin[3])(context) || (version == 6 && plugin[4]) || dlclose(library);
}
