// Facts about this process's machine and memory. Finding them out starts no GPU driver.
#ifndef SHOAL_MPI_MACHINE_H
#define SHOAL_MPI_MACHINE_H

#include <stdbool.h>

#include "loader.h"

enum { HOST_MEMORY = -1 };

bool machine_has_gpu(void);
bool machine_has_rdma(void);
bool machine_mpi_takes_gpu_memory(void);
// Equal for the ranks of one host.
uint64_t machine_name_hash(void);
// Returns the ordinal of the GPU that holds an address, or HOST_MEMORY.
int machine_locate(const void* address);

#endif
