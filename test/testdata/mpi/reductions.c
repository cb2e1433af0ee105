// Types and operations: those that Shoal carries when it is forced to, and those that it must not.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>

#include "check.h"

enum { MOST = 70001, WIDEST = 16 };
static char in[MOST * WIDEST], out[MOST * WIDEST], want[MOST * WIDEST];

// Floats are small and whole, so any order gives the same result. Integers use all their bits, which shows a wrong
// sign or width, except in sums, where some MPIs' vector code saturates.
static void fill(int of_rank, int bytes, int float_bytes, bool all_bits) {
  uint32_t state = 1 + of_rank;
  for (int i = 0; i < bytes / (float_bytes ? float_bytes : 1); i++) {
    state = state * 1664525 + 1013904223;
    int whole = (int)(state >> 29) * 2 - 7;
    if (float_bytes == 4) ((float*)in)[i] = whole;
    if (float_bytes == 8) ((double*)in)[i] = whole;
    if (float_bytes == 0) in[i] = state >> (all_bits ? 24 : 30);
  }
}

static void compare(MPI_Datatype type, int float_bytes, MPI_Op op) {
  int size;
  MPI_Type_size(type, &size);
  for (int count = 1; count <= MOST; count += MOST - 1) {
    bool all_bits = op != MPI_SUM && op != MPI_PROD;
    for (int r = 0; r < ranks; r++) {
      fill(r, count * size, float_bytes, all_bits);
      r == 0 ? (void)memcpy(want, in, count * size) : (void)MPI_Reduce_local(in, want, count, type, op);
    }
    fill(rank, count * size, float_bytes, all_bits);
    memset(out, 0xee, count * size);
    allreduce(BY_SHOAL, in, out, count, type, op, MPI_COMM_WORLD);
    allreduce(BY_SHOAL, MPI_IN_PLACE, in, count, type, op, MPI_COMM_WORLD);
    char name[MPI_MAX_OBJECT_NAME];
    MPI_Type_get_name(type, name, &(int){0});
    CHECK(memcmp(out, want, count * size) == 0 && memcmp(in, want, count * size) == 0, "%d of %s, operation %d", count,
          name, MPI_Op_c2f(op));
  }
}

#define EACH(name, type, ...) \
  for (type list_##name[] = {__VA_ARGS__}, *name = list_##name; name < (type*)(&list_##name + 1); name++)

void reductions(void) {
  EACH(op, MPI_Op, MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX) {
    EACH(type, MPI_Datatype, MPI_INT, MPI_UNSIGNED, MPI_LONG, MPI_UINT64_T, MPI_INT8_T, MPI_UNSIGNED_CHAR,
         MPI_INTEGER) {
      compare(*type, 0, *op);
    }
    EACH(type, MPI_Datatype, MPI_FLOAT, MPI_REAL) compare(*type, 4, *op);
    EACH(type, MPI_Datatype, MPI_DOUBLE, MPI_REAL8) compare(*type, 8, *op);
  }
  EACH(op, MPI_Op, MPI_BAND, MPI_BOR, MPI_BXOR) {
    EACH(type, MPI_Datatype, MPI_BYTE, MPI_SHORT, MPI_UINT64_T) compare(*type, 0, *op);
  }
  compare(MPI_C_FLOAT_COMPLEX, 4, MPI_SUM);
  compare(MPI_DOUBLE_COMPLEX, 8, MPI_SUM);

#if MPI_VERSION >= 4
  long one = 1, total = 0;
  watch(&total);
  MPI_Allreduce_c(&one, &total, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
  CHECK(total == ranks && watched_calls() == 0, "the large-count form gave %ld", total);
  MPI_Allreduce_c(&one, &total, 1, MPI_LONG, MPI_LAND, MPI_COMM_WORLD);
  CHECK(total == 1 && watched_calls() == 1, "the large-count form gave %ld", total);
#endif
}

static void add_ints(void* from, void* to, int* count, MPI_Datatype* type) {
  int size;
  MPI_Type_size(*type, &size);
  for (size_t i = 0; i < *count * size / sizeof(int); i++) ((int*)to)[i] += ((int*)from)[i];
}

static void across_halves(const int* ones, int* got, int count) {
  MPI_Comm half, inter;
  MPI_Comm_split(MPI_COMM_WORLD, rank == 0, 0, &half);
  MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, rank == 0, 0, &inter);
  allreduce(BY_MPI, ones, got, count, MPI_INT, MPI_SUM, inter);
  CHECK(got[count - 1] == (rank == 0 ? ranks - 1 : 1), "the other group's sum is %d", got[count - 1]);
  MPI_Comm_free(&inter);
  MPI_Comm_free(&half);
}

// The calls are large enough for any policy to want them.
void fallbacks(void) {
  enum { COUNT = 16384 };
  static int ones[2 * COUNT], got[2 * COUNT];
  for (int i = 0; i < 2 * COUNT; i++) ones[i] = 1;
  MPI_Op add;
  MPI_Datatype pair;
  MPI_Type_contiguous(2, MPI_INT, &pair);
  MPI_Type_commit(&pair);
  for (int commutes = 0; commutes < 2; commutes++) {
    MPI_Op_create(add_ints, commutes, &add);
    allreduce(BY_MPI, ones, got, COUNT, commutes ? pair : MPI_INT, add, MPI_COMM_WORLD);
    CHECK(got[(1 + commutes) * COUNT - 1] == ranks, "a user's operation went wrong");
    MPI_Op_free(&add);
  }
  allreduce(BY_MPI, ones, got, COUNT, MPI_INT, MPI_LAND, MPI_COMM_WORLD);
  CHECK(got[0] == 1, "got %d", got[0]);
  allreduce(BY_MPI, ones, got, COUNT, MPI_SHORT, MPI_SUM, MPI_COMM_WORLD);
  CHECK(got[0] == ranks, "got %d", got[0]);
  allreduce(BY_MPI, ones, got, 0, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  across_halves(ones, got, COUNT);

  // Whether a derived type may have a built-in operation is for the MPI to say.
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  watch(got);
  MPI_Allreduce(ones, got, COUNT, pair, MPI_SUM, MPI_COMM_WORLD);
  CHECK(watched_calls() == 1, "a derived type reached the MPI %d times", watched_calls());
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
  MPI_Type_free(&pair);
}

// Calls as compiled Fortran does. MPICH's bindings go through the C function, and need no test of their own.
void fortran(void) {
#ifdef OPEN_MPI
  extern MPI_Fint mpi_fortran_in_place_;
  void (*call)(void*, void*, MPI_Fint*, MPI_Fint*, MPI_Fint*, MPI_Fint*, MPI_Fint*) =
      dlsym(RTLD_DEFAULT, "mpi_allreduce_");
  MPI_Fint count = 1, type = MPI_Type_c2f(MPI_DOUBLE_PRECISION), op = MPI_Op_c2f(MPI_SUM), error = -1;
  MPI_Fint comm = MPI_Comm_c2f(MPI_COMM_WORLD);
  double value = 2;
  watch(&value);
  call(&mpi_fortran_in_place_, &value, &count, &type, &op, &comm, &error);
  CHECK(value == 2 * ranks && error == MPI_SUCCESS && watched_calls() == 0, "got %g and error %d", value, error);
#endif
}
