// Buffers on a GPU.
#include "cuda.h"

enum { MOST = 100003 };
static float host[MOST];

static void sum_floats(float* send, float* receive, int count, MPI_Comm comm) {
  for (int i = 0; i < count; i++) host[i] = -1;
  device_copy(receive, host, count * sizeof *host);
  for (int i = 0; i < count; i++) host[i] = i % 1000 + rank;
  device_copy(send, host, count * sizeof *host);
  MPI_Allreduce(send == receive ? MPI_IN_PLACE : send, receive, count, MPI_FLOAT, MPI_SUM, comm);
  device_copy(host, receive, count * sizeof *host);
  for (int i = 0; i < count; i++) {
    CHECK(host[i] == i % 1000 * ranks + ranks * (ranks - 1) / 2, "element %d of %d is %g", i, count, host[i]);
  }
}

// The program comes to use a GPU only after its first call. Of 12 calls, 5 are all on the GPU.
void devices(void) {
  static float a[MOST], b[MOST];
  sum(BY_SHOAL, 10, MPI_COMM_WORLD);
  float *in = device_alloc(sizeof a), *out = device_alloc(sizeof b);
  for (int count = 1; count <= MOST; count += MOST - 1) {
    sum_floats(in, out, count, MPI_COMM_WORLD);
    sum_floats(in, in, count, MPI_COMM_WORLD);
    sum_floats(rank == 1 ? a : in, rank == 1 ? b : out, count, MPI_COMM_WORLD);
    sum_floats(rank == 0 ? a : in, rank == 0 ? out : b, count, MPI_COMM_WORLD);
    sum_floats(a, b, count, MPI_COMM_WORLD);
  }
  MPI_Comm copy;
  MPI_Comm_dup(MPI_COMM_WORLD, &copy);
  sum_floats(in, out, 1000, copy);
  MPI_Comm_free(&copy);
}

// Of 4 calls, the last is on the GPU. The others are too small, and must work whether or not the MPI knows GPUs.
void devices_by_default(void) {
  static float a[4];
  float *in = device_alloc(sizeof host), *out = device_alloc(sizeof host);
  sum_floats(in, out, 4, MPI_COMM_WORLD);
  sum_floats(in, in, 4, MPI_COMM_WORLD);
  sum_floats(rank == 1 ? a : in, out, 4, MPI_COMM_WORLD);
  sum_floats(in, out, MOST, MPI_COMM_WORLD);
}

// The driver's library is loaded, as many MPIs have it, and must stay as it was.
void no_driver(void) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  CHECK(driver, "%s", dlerror());
  int (*count_devices)(int*) = dlsym(driver, "cuDeviceGetCount");
  int before = count_devices(&(int){0});
  sum(BY_SHOAL, 100000, MPI_COMM_WORLD);
  CHECK(count_devices(&(int){0}) == before, "the driver has been started");
  if (before == 0) puts("the MPI itself had started the driver");
}
