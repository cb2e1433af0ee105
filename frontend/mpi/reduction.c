#include "reduction.h"

#define LENGTH(array) (sizeof(array) / sizeof *(array))

enum { NONE = -1 };

typedef enum { SIGNED, UNSIGNED, BITS, FLOAT, BRAIN_FLOAT, COMPLEX } family;

// Handles are no constant expressions in every MPI, so these are searched: the most used come first.
// Sizes are the MPI's to say, because Fortran's depend on how it was built.
static const struct {
  MPI_Datatype handle;
  family family;
} types[] = {
    {MPI_DOUBLE, FLOAT},
    {MPI_FLOAT, FLOAT},
    {MPI_INT, SIGNED},
    {MPI_LONG, SIGNED},
    {MPI_DOUBLE_PRECISION, FLOAT},
    {MPI_REAL, FLOAT},
    {MPI_INTEGER, SIGNED},
    {MPI_LONG_LONG, SIGNED},
    {MPI_SHORT, SIGNED},
    {MPI_SIGNED_CHAR, SIGNED},
    {MPI_CHAR, (char)-1 < 0 ? SIGNED : UNSIGNED},
    {MPI_INT8_T, SIGNED},
    {MPI_INT16_T, SIGNED},
    {MPI_INT32_T, SIGNED},
    {MPI_INT64_T, SIGNED},
    {MPI_AINT, SIGNED},
    {MPI_OFFSET, SIGNED},
    {MPI_COUNT, SIGNED},
    {MPI_UNSIGNED, UNSIGNED},
    {MPI_UNSIGNED_LONG, UNSIGNED},
    {MPI_UNSIGNED_LONG_LONG, UNSIGNED},
    {MPI_UNSIGNED_SHORT, UNSIGNED},
    {MPI_UNSIGNED_CHAR, UNSIGNED},
    {MPI_UINT8_T, UNSIGNED},
    {MPI_UINT16_T, UNSIGNED},
    {MPI_UINT32_T, UNSIGNED},
    {MPI_UINT64_T, UNSIGNED},
    {MPI_BYTE, BITS},
    {MPI_C_FLOAT_COMPLEX, COMPLEX},
    {MPI_C_DOUBLE_COMPLEX, COMPLEX},
    {MPI_CXX_FLOAT_COMPLEX, COMPLEX},
    {MPI_CXX_DOUBLE_COMPLEX, COMPLEX},
    {MPI_COMPLEX, COMPLEX},
    {MPI_DOUBLE_COMPLEX, COMPLEX},
// Open MPI has these only if its Fortran compiler did.
#if defined(MPI_INTEGER8) && defined(MPI_REAL8) && defined(MPI_COMPLEX16)
    {MPI_INTEGER1, SIGNED},
    {MPI_INTEGER4, SIGNED},
    {MPI_INTEGER8, SIGNED},
    {MPI_REAL4, FLOAT},
    {MPI_REAL8, FLOAT},
    {MPI_COMPLEX8, COMPLEX},
    {MPI_COMPLEX16, COMPLEX},
#endif
#ifdef MPIX_C_FLOAT16
    {MPIX_C_FLOAT16, FLOAT},
#endif
#ifdef MPIX_BFLOAT16
    {MPIX_BFLOAT16, BRAIN_FLOAT},
#endif
};

static const struct {
  MPI_Op handle;
  int op;
} operations[] = {
    {MPI_SUM, SHOAL_SUM}, {MPI_MAX, SHOAL_MAX},  {MPI_MIN, SHOAL_MIN}, {MPI_PROD, SHOAL_PROD}, {MPI_BAND, SHOAL_AND},
    {MPI_BOR, SHOAL_OR},  {MPI_BXOR, SHOAL_XOR}, {MPI_LAND, NONE},     {MPI_LOR, NONE},        {MPI_LXOR, NONE},
    {MPI_MINLOC, NONE},   {MPI_MAXLOC, NONE},    {MPI_REPLACE, NONE},  {MPI_NO_OP, NONE},      {MPI_OP_NULL, NONE},
};

static int float_of(int bytes) {
  return bytes == 2 ? SHOAL_FLOAT16 : bytes == 4 ? SHOAL_FLOAT32 : bytes == 8 ? SHOAL_FLOAT64 : NONE;
}

static int integer_of(int bytes, bool is_signed) {
  if (bytes == 1) return is_signed ? SHOAL_INT8 : SHOAL_UINT8;
  if (bytes == 4) return is_signed ? SHOAL_INT32 : SHOAL_UINT32;
  if (bytes == 8) return is_signed ? SHOAL_INT64 : SHOAL_UINT64;
  return NONE;
}

// Sets the type and the parts, given the operation and the bytes.
static void choose_type(family kind, reduction* r) {
  bool integer = kind == SIGNED || kind == UNSIGNED;
  r->type = NONE;
  r->parts = 1;
  if (r->op == SHOAL_AND || r->op == SHOAL_OR || r->op == SHOAL_XOR) {
    if (integer || kind == BITS) r->type = SHOAL_UINT8;
    r->parts = r->bytes;
  } else if (integer) {
    r->type = integer_of(r->bytes, kind == SIGNED);
  } else if (kind == FLOAT) {
    r->type = float_of(r->bytes);
  } else if (kind == BRAIN_FLOAT) {
    r->type = SHOAL_BFLOAT16;
  } else if (kind == COMPLEX && r->op == SHOAL_SUM) {
    r->type = float_of(r->bytes / 2);
    r->parts = 2;
  }
}

static bool is_derived(MPI_Datatype type) {
  int combiner = MPI_COMBINER_NAMED;
#if MPI_VERSION >= 4  // the older query fails for a type that was made with large counts
  MPI_Count unused[4];
  PMPI_Type_get_envelope_c(type, &unused[0], &unused[1], &unused[2], &unused[3], &combiner);
#else
  int unused[3];
  PMPI_Type_get_envelope(type, &unused[0], &unused[1], &unused[2], &combiner);
#endif
  return combiner != MPI_COMBINER_NAMED;
}

static outcome translate(MPI_Datatype type, MPI_Op op, reduction* result) {
  size_t o = 0, t = 0;
  while (o < LENGTH(operations) && operations[o].handle != op) o++;
  if (o == LENGTH(operations)) return USER_OPERATION;
  if (operations[o].op == NONE) return OTHER_OPERATION;
  if (type == MPI_DATATYPE_NULL) return EMPTY_OR_INVALID;
  while (t < LENGTH(types) && types[t].handle != type) t++;
  if (t == LENGTH(types)) return is_derived(type) ? DERIVED_TYPE : OTHER_TYPE;

  result->op = operations[o].op;
  if (PMPI_Type_size(type, &result->bytes) != MPI_SUCCESS || result->bytes <= 0) return OTHER_TYPE;
  choose_type(types[t].family, result);
  return result->type == NONE ? OTHER_TYPE : OFFLOADED;
}

// Only predefined types and operations are offloaded, and their handles are never reused.
static _Thread_local struct {
  MPI_Datatype type;
  MPI_Op op;
  reduction result;
} last __attribute__((tls_model("initial-exec")));

outcome reduction_translate(MPI_Datatype type, MPI_Op op, reduction* result) {
  if (last.result.bytes == 0 || last.type != type || last.op != op) {
    outcome verdict = translate(type, op, result);
    if (verdict != OFFLOADED) return verdict;
    last.type = type, last.op = op, last.result = *result;
  }
  *result = last.result;
  return OFFLOADED;
}
