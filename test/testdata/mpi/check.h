// What the scenarios share. They are plain MPI, and learn who carried a call by watching PMPI_Allreduce.
#ifndef CHECK_H
#define CHECK_H

#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

extern int rank, ranks;

#define CHECK(condition, ...)                                                      \
  do {                                                                             \
    if (condition) break;                                                          \
    fprintf(stderr, "rank %d, %s:%d: %s: ", rank, __FILE__, __LINE__, #condition); \
    fprintf(stderr, __VA_ARGS__);                                                  \
    fputs("\n", stderr);                                                           \
    _Exit(1);                                                                      \
  } while (0)

typedef enum { BY_SHOAL, BY_MPI } carrier;

// Starts counting the calls of the MPI's own routine that have this receive buffer.
void watch(const void* receive);
int watched_calls(void);

// Makes a call, which must succeed, and reach the MPI's own routine once or not at all.
void allreduce(carrier by, const void* send, void* receive, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm);
// Adds up so many ints, and checks the result.
void sum(carrier by, int count, MPI_Comm comm);

void reductions(void), fallbacks(void), fortran(void);
void communicators(void), threads(void), progress(void), finalizing(void), sessions(void);
void by_default(void), turned_off(void), by_file(void), mismatch(void), refused(void);
void plain_handlers(void), rounding(void), exit_from_a_handler(void);
void devices(void), devices_by_default(void), no_driver(void);

#endif
