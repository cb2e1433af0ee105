#define _GNU_SOURCE
#include "machine.h"

#include <dlfcn.h>
#include <glob.h>
#include <link.h>
#include <mpi.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

// CUDA and HIP have the same numbers, and the same query, which takes any address and needs no context.
enum { POINTER_MEMORY_TYPE = 2, POINTER_DEVICE_ORDINAL = 9, MEMORY_TYPE_HOST = 1 };
typedef int pointer_query(unsigned count, const int* attributes, void** values, const void* address);
enum { HSA_VERSION_MAJOR = 0 };

// These are null until the program has loaded their libraries.
static int (*_Atomic cuda_device_count)(int* count);
static int (*_Atomic hsa_system_info)(int attribute, void* value);
static pointer_query* _Atomic cuda_query, *_Atomic hip_query;

typedef struct {
  const char *cuda, *hsa, *hip;
  unsigned long long loads;  // how many libraries the process has ever loaded
} libraries;

static int note_library(struct dl_phdr_info* library, size_t size, void* argument) {
  (void)size;
  libraries* found = argument;
  if (strstr(library->dlpi_name, "/libcuda.so")) found->cuda = library->dlpi_name;
  if (strstr(library->dlpi_name, "/libhsa-runtime64")) found->hsa = library->dlpi_name;
  if (strstr(library->dlpi_name, "/libamdhip64")) found->hip = library->dlpi_name;
  return 0;
}

static int note_loads(struct dl_phdr_info* library, size_t size, void* argument) {
  (void)size;
  ((libraries*)argument)->loads = library->dlpi_adds;
  return 1;
}

// The library is never closed, so the function stays.
static void* function_in(const char* path, const char* name) {
  void* library = path ? dlopen(path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
  return library ? dlsym(library, name) : NULL;
}

static void find_drivers(void) {
  static atomic_ullong loads_seen;
  libraries found = {0};
  dl_iterate_phdr(note_loads, &found);
  if (found.loads == loads_seen) return;
  dl_iterate_phdr(note_library, &found);
  cuda_query = function_in(found.cuda, "cuPointerGetAttributes");
  hip_query = function_in(found.hip, "hipDrvPointerGetAttributes");
  cuda_device_count = function_in(found.cuda, "cuDeviceGetCount");
  hsa_system_info = function_in(found.hsa, "hsa_system_get_info");
  loads_seen = found.loads;
}

// Returns null until the program has started a driver. HIP's own functions would start it, so HSA is asked.
static pointer_query* started_driver(void) {
  static pointer_query* _Atomic started;
  if (started) return started;
  find_drivers();
  int unused;
  if (cuda_device_count && cuda_device_count(&unused) == 0) return started = cuda_query;
  if (hsa_system_info && hsa_system_info(HSA_VERSION_MAJOR, &unused) == 0) return started = hip_query;
  return NULL;
}

static bool any_path(const char* pattern) {
  glob_t paths;
  bool found = glob(pattern, GLOB_BRACE | GLOB_NOSORT, NULL, &paths) == 0;
  globfree(&paths);
  return found;
}

static pthread_once_t devices_listed = PTHREAD_ONCE_INIT;
static bool has_gpu_file, has_rdma_file;

static void list_devices(void) {
  has_gpu_file = any_path("/dev/{nvidiactl,kfd,dxg}");
  has_rdma_file = any_path("/dev/{infiniband/uverbs,cxi,hfi1_}[0-9]*");
}

// The program may load and start a driver at any later time.
bool machine_has_gpu(void) {
  find_drivers();
  pthread_once(&devices_listed, list_devices);
  return cuda_query || hip_query || has_gpu_file;
}

bool machine_has_rdma(void) {
  pthread_once(&devices_listed, list_devices);
  return has_rdma_file;
}

bool machine_mpi_takes_gpu_memory(void) {
  static const char* const queries[] = {"MPIX_Query_cuda_support", "MPIX_Query_hip_support", "MPIX_Query_rocm_support"};
  for (size_t i = 0; i < sizeof queries / sizeof *queries; i++) {
    int (*supported)(void) = dlsym(RTLD_DEFAULT, queries[i]);
    if (supported && supported()) return true;
  }
  return false;
}

uint64_t machine_name_hash(void) {
  char name[MPI_MAX_PROCESSOR_NAME];
  int length = 0;
  PMPI_Get_processor_name(name, &length);
  uint64_t hash = 0xcbf29ce484222325;  // FNV-1a
  for (int i = 0; i < length; i++) hash = (hash ^ (unsigned char)name[i]) * 0x100000001b3;
  return hash;
}

int machine_locate(const void* address) {
  static const int attributes[] = {POINTER_MEMORY_TYPE, POINTER_DEVICE_ORDINAL};
  int type = 0, ordinal = 0;
  pointer_query* query = started_driver();
  if (!query || query(2, attributes, (void*[]){&type, &ordinal}, address) != 0) return HOST_MEMORY;
  return type > MEMORY_TYPE_HOST ? ordinal : HOST_MEMORY;
}
