// What is kept for each of the program's communicators. MPI orders the collective calls on one, so it needs no lock.
#ifndef SHOAL_MPI_COMMUNICATOR_H
#define SHOAL_MPI_COMMUNICATOR_H

#include <sys/queue.h>

#include "settings.h"

// A shadow communicator: one of Shoal's with the same ranks.
typedef struct {
  shoal_comm handle;
  int device;
  shoal_error* failure;  // why joining failed, on all ranks; it is not tried again
} shadow;

typedef struct communicator {
  MPI_Comm mpi;
  int rank, size;
  bool inter;
  bool stage_for_mpi;  // this rank may have buffers on a GPU, and its MPI cannot take them

  // Calls with fewer elements go to the MPI with no further look: of any type, and of the one that was used last.
  MPI_Count small_count, small_count_of_type;
  MPI_Datatype type;

  // From the introduction on, these are the same on all ranks.
  bool introduced;
  shoal_error* bad_settings;
  bool several_hosts, any_gpu, any_rdma;
  bool one_of_many;          // some rank has joined many others already
  int64_t forgone;           // roughly, the bytes that went to MPI for that reason
  shoal_mpi_call last_call;  // that the selection file was asked about
  int last_selected;

  const shoal_core* core;  // set once the host's shadow is joined
  shadow host, gpu;
  LIST_ENTRY(communicator) link;
} communicator;

// Returns what this thread found last, if that was for the same communicator, and otherwise null.
communicator* communicator_recent(MPI_Comm comm);
// Involves no other rank. Returns an MPI error, which has been raised.
int communicator_find(MPI_Comm comm, communicator** result);
// A program that uses only sessions has no MPI_COMM_WORLD.
bool communicator_world_is_up(void);
// Closes the shadows of those that the program never freed. The MPI has been finalized.
void communicator_forget_all(void);

#endif
