// The lives of communicators, and the MPI's other traffic, while the offload is forced.
#include <dirent.h>
#include <pthread.h>

#include "check.h"

static int open_files(void) {
  int count = 0;
  DIR* folder = opendir("/proc/self/fd");
  while (readdir(folder)) count++;
  closedir(folder);
  return count;
}

void communicators(void) {
  MPI_Comm copy, part;
  sum(BY_SHOAL, 5, MPI_COMM_SELF);
  sum(BY_SHOAL, 5, MPI_COMM_WORLD);
  MPI_Comm_dup(MPI_COMM_WORLD, &copy);
  sum(BY_SHOAL, 100000, copy);
  // Freeing must not wait for other ranks.
  if (rank == 1) MPI_Recv(NULL, 0, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  MPI_Comm_free(&copy);
  if (rank == 0) MPI_Send(NULL, 0, MPI_INT, 1, 0, MPI_COMM_WORLD);
  sum(BY_SHOAL, 100000, MPI_COMM_WORLD);

  // These get the handle of the one before, with other ranks in another order.
  enum { ROUNDS = 12 };
  int files = open_files();
  for (int round = 0; round < ROUNDS; round++) {
    MPI_Comm_split(MPI_COMM_WORLD, rank == round % ranks, -rank, &part);
    sum(BY_SHOAL, 1000, part);
    MPI_Comm_free(&part);
  }
  CHECK(open_files() < files + ROUNDS, "%d open files have become %d", files, open_files());
}

static void* sum_often(void* comm) {
  for (int i = 0; i < 50; i++) sum(BY_SHOAL, 1 + 100 * i, *(MPI_Comm*)comm);
  return NULL;
}

void threads(void) {
  MPI_Comm comms[2];
  pthread_t ids[2];
  for (int i = 0; i < 2; i++) MPI_Comm_dup(MPI_COMM_WORLD, &comms[i]);
  for (int i = 0; i < 2; i++) pthread_create(&ids[i], NULL, sum_often, &comms[i]);
  for (int i = 0; i < 2; i++) pthread_join(ids[i], NULL);
  for (int i = 0; i < 2; i++) MPI_Comm_free(&comms[i]);
}

// The last rank comes to each sum only if rank 0's MPI goes on working while rank 0 is inside it.
void progress(void) {
  static char message[8 << 20];
  int last = ranks - 1, note = 0;
  MPI_Request request = MPI_REQUEST_NULL;
  sum(BY_SHOAL, 1, MPI_COMM_WORLD);
  if (rank == last) MPI_Send(&note, 1, MPI_INT, 0, 1, MPI_COMM_WORLD);  // stays unreceived, for a probe to find

  if (rank == 0) MPI_Irecv(message, sizeof message, MPI_CHAR, last, 0, MPI_COMM_WORLD, &request);
  if (rank == last) MPI_Ssend(message, sizeof message, MPI_CHAR, 0, 0, MPI_COMM_WORLD);
  sum(BY_SHOAL, 1, MPI_COMM_WORLD);
  MPI_Wait(&request, MPI_STATUS_IGNORE);

  if (rank == 0) MPI_Isend(message, sizeof message, MPI_CHAR, last, 0, MPI_COMM_WORLD, &request);
  if (rank == last) MPI_Recv(message, sizeof message, MPI_CHAR, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  sum(BY_SHOAL, 100000, MPI_COMM_WORLD);
  MPI_Wait(&request, MPI_STATUS_IGNORE);

  MPI_Iallreduce(MPI_IN_PLACE, message, 1 << 20, MPI_BYTE, MPI_BOR, MPI_COMM_WORLD, &request);
  if (rank == last) MPI_Wait(&request, MPI_STATUS_IGNORE);
  sum(BY_SHOAL, 1, MPI_COMM_WORLD);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  if (rank == 0) MPI_Recv(&note, 1, MPI_INT, last, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);

  // Conversely, a rank that has its result may block in the MPI while the others still need its data.
  for (int i = 0; i < 3; i++) {
    sum(BY_SHOAL, 2 << 20, MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
  }
}

static int sum_at_the_end(MPI_Comm comm, int key, void* value, void* extra) {
  (void)comm, (void)key, (void)value, (void)extra;
  sum(BY_SHOAL, 10, MPI_COMM_WORLD);
  return MPI_SUCCESS;
}

// Libraries clean up in such callbacks, which run inside MPI_Finalize.
void finalizing(void) {
  int key;
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, sum_at_the_end, &key, NULL);
  MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
}

void sessions(void) {
#if MPI_VERSION >= 4 || defined(MPI_SESSION_NULL)
  MPI_Session session;
  MPI_Group group;
  MPI_Comm comm;
  MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
  MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
  MPI_Comm_create_from_group(group, "test", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
  MPI_Comm_rank(comm, &rank);
  sum(BY_SHOAL, 100000, comm);
  MPI_Comm_free(&comm);
  MPI_Group_free(&group);
  MPI_Session_finalize(&session);
#endif
}
