#include "for_mpi.h"

#include "entry.h"

#define DEFINE(name, parameters, arguments) \
  int shoal_go_##name parameters;           \
  static int name parameters SHOAL_ENTER(shoal_go_##name arguments)
SHOAL_MPI_FUNCTIONS(DEFINE)

#define LIST(name, parameters, arguments) name,
const shoal_for_mpi shoal_mpi_functions = {SHOAL_MPI_FUNCTIONS(LIST)};
