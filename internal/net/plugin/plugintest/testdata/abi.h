// The binary interface of a net plugin of version VERSION. TestRealNCCLRunsOnEveryVersion holds it to NCCL's.
#include <stddef.h>
#include <stdint.h>

#include "options.h"

enum { kSuccess = 0, kSystemError = 2, kInvalidUsage = 5, kRemoteError = 6 };
enum { kHost = 1, kDevice = 2, kDmaBuf = 4 };
enum { kWarn = 2, kInfo = 3, kNetSubsystem = 0x10 };
enum { kHandleBytes = 128, kMaxRequests = 32 };

typedef void Logger(int level, unsigned long subsystems, const char* file, int line, const char* format, ...);
typedef int Profiler(void** event, int type, void* parent, int64_t plugin, void* data);

typedef struct {
  int traffic_class;
} Config;

// Each of these leaves its arguments out of the versions that lack them.
#if VERSION >= 9
#define FROM_9(...) __VA_ARGS__
typedef size_t Length;
#else
#define FROM_9(...)
typedef int Length;
#endif
#if VERSION >= 10
#define FROM_10(...) __VA_ARGS__
#else
#define FROM_10(...)
#endif
#if VERSION == 10
#define ONLY_10(...) __VA_ARGS__
#else
#define ONLY_10(...)
#endif
#if VERSION >= 11
#define FROM_11(...) __VA_ARGS__
#else
#define FROM_11(...)
#endif

typedef struct {
  const char *name, *pci_path;
  uint64_t guid;
  int memory_kinds, regions_are_global;
#if VERSION >= 9
  int force_flush;
#endif
  int mbps, port;
  float latency;
  int most_connections, most_grouped, unpacking, unpacking_version;
#if VERSION >= 9
  int fused_count, fused[VERSION >= 12 ? 8 : 4];
  size_t longest_message, longest_collective;
#endif
#if VERSION >= 11
  int most_requests_in_one;
#endif
#if VERSION >= 12
  int16_t rail, plane;
#endif
} Properties;

// Each function is declared where it is defined.
typedef struct {
  const char* name;
  void *start, *count, *describe, *listen, *connect, *accept;
  void *register_memory, *register_dmabuf, *deregister;
  void *send, *receive, *flush, *test;
  void *close_sender, *close_receiver, *close_listener;
  void *region_for_kernel, *consumed;
#if VERSION >= 9
  void* fuse;
#endif
#if VERSION >= 11
  void *end, *hint;
#endif
} Plugin;

#define PASTE(a, b) a##b
#define PLUGIN_SYMBOL(version) PASTE(ncclNetPlugin_v, version)
