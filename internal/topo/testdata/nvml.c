// A made-up NVML: GPUs 0 and 1 have two NVLinks to each other, GPU 2 has three to a switch that a virtual machine
// hides, and GPU 3 belongs to another job.
#include <stdio.h>

typedef struct {
  char legacy[16];
  unsigned domain, bus, device, ids, subsystem;
  char bus_id[32];
} PciInfo;

enum { kNotSupported = 3, kNoPermission = 4 };

static int address(long gpu, PciInfo* info) {
  info->ids = 0x233010de;
  snprintf(info->bus_id, sizeof info->bus_id, "00000000:%lXA:00.0", gpu + 1);
  return 0;
}

static int answer(unsigned* result, unsigned value) {
  *result = value;
  return 0;
}

int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
const char* nvmlErrorString(int status) { return "Failed"; }
int nvmlDeviceGetCount_v2(unsigned* count) { return answer(count, 4); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long* gpu) {
  *gpu = index;
  return index == 3 ? kNoPermission : 0;
}

int nvmlDeviceGetName(long gpu, char* name, unsigned length) { return snprintf(name, length, "Fake H100") < 0; }
int nvmlDeviceGetPciInfo_v3(long gpu, PciInfo* info) { return address(gpu, info); }

int nvmlDeviceGetCudaComputeCapability(long gpu, unsigned* major, unsigned* minor) {
  return answer(major, 9) + answer(minor, 0);
}

int nvmlDeviceGetMaxPcieLinkGeneration(long gpu, unsigned* generation) { return answer(generation, 5); }
int nvmlDeviceGetMaxPcieLinkWidth(long gpu, unsigned* width) { return answer(width, 16); }

int nvmlDeviceGetNvLinkState(long gpu, unsigned link, unsigned* active) {
  return link >= 18 ? kNotSupported : answer(active, link < (gpu == 2 ? 3 : 2));
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(long gpu, unsigned link, PciInfo* info) {
  return gpu == 2 ? kNotSupported : address(1 - gpu, info);
}

int nvmlDeviceGetNvLinkRemoteDeviceType(long gpu, unsigned link, unsigned* type) {
  return answer(type, gpu == 2 ? 2 : 0);
}
