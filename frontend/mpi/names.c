#include "names.h"

#include <stdlib.h>

void names_of_communicator(const communicator* c, char name[MPI_MAX_OBJECT_NAME]) {
  int length;
  if (c->mpi == MPI_COMM_WORLD || PMPI_Comm_get_name(c->mpi, name, &length) != MPI_SUCCESS) name[0] = 0;
}

int* names_of_ranks(const communicator* c) {
  if (!communicator_world_is_up()) return NULL;
  int* in_world = malloc(2 * c->size * sizeof *in_world);
  if (!in_world) return NULL;
  int* own = in_world + c->size;
  for (int rank = 0; rank < c->size; rank++) own[rank] = rank;

  MPI_Group group = MPI_GROUP_NULL, world = MPI_GROUP_NULL;
  bool known = PMPI_Comm_group(c->mpi, &group) == MPI_SUCCESS &&
               PMPI_Comm_group(MPI_COMM_WORLD, &world) == MPI_SUCCESS &&
               PMPI_Group_translate_ranks(group, c->size, own, world, in_world) == MPI_SUCCESS;
  if (group != MPI_GROUP_NULL) PMPI_Group_free(&group);
  if (world != MPI_GROUP_NULL) PMPI_Group_free(&world);
  for (int rank = 0; known && rank < c->size; rank++) known = in_world[rank] != MPI_UNDEFINED;
  if (known) return in_world;
  free(in_world);
  return NULL;
}
