// A driver that only checks how it is called. Unless told otherwise, it has one GPU that is out of memory.
#include <stdint.h>
#include <string.h>

#ifndef INIT_RESULT
#define INIT_RESULT 0
#endif
#ifndef VERSION
#define VERSION 13000
#endif
#ifndef VMM
#define VMM 1
#endif
#ifndef ATTRIBUTE  // one more that the GPU has
#define ATTRIBUTE 0
#endif
#ifndef CAPABILITY
#define CAPABILITY 9
#endif

enum { kInvalidValue = 1, kInvalidImage = 200, kInvalidContext = 201, kNotReady = 600, kUnsafeInCapture = 900 };
enum { kPrimary = 0xc0, kRelaxed = 2 };

static __thread intptr_t context;
static __thread int mode;

static int check(int right) { return context != kPrimary ? kInvalidContext : right ? 0 : kInvalidValue; }
int fake_check(int right) { return mode == kRelaxed ? check(right) : kUnsafeInCapture; }

int cuInit(unsigned flags) { return INIT_RESULT; }
int cuDriverGetVersion(int* version) { return *version = VERSION, 0; }
int cuGetErrorName(int code, const char** name) { return *name = "CUDA_ERROR_FAKE", 0; }
int cuGetErrorString(int code, const char** text) { return *text = "faked", 0; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGetName(char* name, int length, int device) { return strncpy(name, "Fake GPU", length), 0; }
int cuDeviceGetAttribute(int* value, int which, int device) {
  *value = which == 75 ? CAPABILITY : which == 16 ? 132 : VMM && (which == 102 || which == 103 || which == 110);
  *value |= which == ATTRIBUTE;
  return 0;
}
int cuDevicePrimaryCtxRetain(intptr_t* primary, int device) { return *primary = kPrimary, 0; }
int cuCtxGetCurrent(intptr_t* current) { return *current = context, 0; }
int cuCtxSetCurrent(intptr_t next) { return context = next, 0; }
int cuEventQuery(void* event) { return mode == kRelaxed ? kNotReady : kUnsafeInCapture; }

// It loads the code of nvrtc.c, unless that is from 12.9.
int cuModuleLoadData(intptr_t* module, const char* code) {
  *module = 1;
  return strncmp(code, "12.9", 4) ? fake_check(1) : kInvalidImage;
}

int cuThreadExchangeStreamCaptureMode(int* other) {
  const int previous = mode;
  mode = *other;
  *other = previous;
  return 0;
}

typedef struct {
  char bytes[64];
} Handle;

int cuIpcOpenMemHandle_v2(uint64_t* p, Handle handle, unsigned flags) {
  int right = flags == 1;
  for (int i = 0; i < 64; i++) right &= handle.bytes[i] == i + 1;
  *p = 0x7f0000000100;
  return fake_check(right);
}

int cuLaunchKernel(intptr_t kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared, intptr_t stream, void** parameters,
                   void** extra) {
  return check(kernel == 7 && grid_x == 3 && grid_y == 1 && grid_z == 1 && block_x == 512 && block_y == 1 &&
               block_z == 1 && shared == 0 && stream == 9 && memcmp(parameters[0], "argument", 8) == 0 && !extra);
}

typedef struct {
  unsigned grid[3], block[3], shared;
  intptr_t stream;
  const struct {
    int id, padding, value;
  }* attributes;
  unsigned count;
} Config;

int cuLaunchKernelEx(const Config* c, intptr_t kernel, void** parameters, void** extra) {
  if (c->count != 1 || c->attributes->id != 6 || c->attributes->value != 1) return kInvalidValue;
  return cuLaunchKernel(kernel, c->grid[0], c->grid[1], c->grid[2], c->block[0], c->block[1], c->block[2], c->shared,
                        c->stream, parameters, extra);
}
