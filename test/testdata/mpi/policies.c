// Which calls each setting offloads, and how failures arrive.
#include "check.h"

void by_default(void) {
  sum(BY_MPI, 2, MPI_COMM_WORLD);
  sum(BY_MPI, 2, MPI_COMM_WORLD);
  sum(BY_SHOAL, 4096, MPI_COMM_WORLD);
  sum(BY_MPI, 4096, MPI_COMM_SELF);
  // A program that keeps making communicators does not keep paying for joins, except on one that it uses much.
  for (int made = 1; made <= 16; made++) {
    MPI_Comm copy;
    MPI_Comm_dup(MPI_COMM_WORLD, &copy);
    sum(made < 16 ? BY_SHOAL : BY_MPI, 4096, copy);
    if (made == 16) sum(BY_SHOAL, 16 << 20, copy);
    MPI_Comm_free(&copy);
  }
}

void turned_off(void) { sum(BY_MPI, 100000, MPI_COMM_WORLD); }

// See selection.json.
void by_file(void) {
  CHECK(strstr(getenv("MPIR_CVAR_COLL_SELECTION_TUNING_JSON_FILE"), ".json"), "the variable was not put back");
  sum(BY_SHOAL, 16, MPI_COMM_WORLD);
  sum(BY_MPI, 17, MPI_COMM_WORLD);
  sum(BY_SHOAL, 1024, MPI_COMM_WORLD);

  // Ranks 0 and 1 share a host. The last shares it only if all do.
  int on_this_host;
  MPI_Comm host, pair;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
  MPI_Comm_size(host, &on_this_host);
  MPI_Comm_split(MPI_COMM_WORLD, rank == 1, 0, &pair);
  if (rank != 1) sum(on_this_host == ranks ? BY_MPI : BY_SHOAL, 16, pair);
  MPI_Comm_free(&pair);
  MPI_Comm_free(&host);
}

static int handled;

static void handle(MPI_Comm* comm, int* code, ...) { (void)comm, handled = *code; }

// Prints the error's string for the test to judge.
static void want_failure(int count, MPI_Comm comm) {
  static int data[8192];
  char text[MPI_MAX_ERROR_STRING];
  MPI_Errhandler handler;
  MPI_Comm_create_errhandler(handle, &handler);
  MPI_Comm_set_errhandler(comm, handler);
  MPI_Errhandler_free(&handler);
  for (int again = 0; again < 2; again++) {
    handled = MPI_SUCCESS;
    int code = MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_INT, MPI_SUM, comm);
    CHECK(code != MPI_SUCCESS && handled == code, "returned %d, and handled %d", code, handled);
    MPI_Error_string(code, text, &(int){0});
  }
  printf("rank %d got: %s\n", rank, text);
}

void mismatch(void) {
  MPI_Comm copy;
  MPI_Comm_split(MPI_COMM_WORLD, 0, (rank + 1) % ranks, &copy);
  MPI_Comm_set_name(copy, "rotated");
  want_failure(rank == 1 ? 5000 : 6000, copy);
  MPI_Barrier(copy);
  MPI_Comm_free(&copy);
  sum(BY_SHOAL, 5000, MPI_COMM_WORLD);
}

void refused(void) { want_failure(5000, MPI_COMM_WORLD); }
