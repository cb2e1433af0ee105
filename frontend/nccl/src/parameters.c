// NCCL's parameters: those of its variables that Shoal reads. A handle is the variable's name.
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "library.h"

// Each function that hands out a text keeps it until the same thread calls it again.
typedef struct {
  char text[4096];
} value;

EXPORT(ncclResult_t, ncclParamGetAllParameterKeys, const char*** keys, int* count) {
  TRY(check_pointer(keys, "the keys"));
  TRY(check_pointer(count, "the count"));
  TRY(load_core());
  return CORE(nccl_variables, keys, count);
}

EXPORT(ncclResult_t, ncclParamBind, ncclParamHandle_t* handle, const char* key) {
  TRY(check_pointer(handle, "the handle"));
  TRY(check_pointer(key, "the key"));
  const char** keys;
  int count;
  TRY(pncclParamGetAllParameterKeys(&keys, &count));
  for (int i = 0; i < count; i++) {
    if (strcmp(keys[i], key) == 0) return *handle = (ncclParamHandle_t)keys[i], ncclSuccess;
  }
  return fail(ncclInvalidArgument, "Shoal has no parameter %s; pass a key from ncclParamGetAllParameterKeys", key);
}

static ncclResult_t read_value(ncclParamHandle_t handle, const void* answer, value* read) {
  TRY(check_pointer(handle, "the parameter"));
  TRY(check_pointer(answer, "the value"));
  TRY(load_core());
  char* text;
  TRY(CORE(nccl_variable, (const char*)handle, &text));
  size_t length = snprintf(read->text, sizeof read->text, "%s", text);
  free(text);
  if (length < sizeof read->text) return ncclSuccess;
  return fail(ncclInvalidArgument, "%s has %zu bytes; read it from the environment", (const char*)handle, length);
}

EXPORT(ncclResult_t, ncclParamGetStr, ncclParamHandle_t handle, const char** text) {
  static _Thread_local value kept;
  TRY(read_value(handle, text, &kept));
  *text = kept.text;
  return ncclSuccess;
}

EXPORT(ncclResult_t, ncclParamGetParameter, const char* key, const char** text, int* length) {
  static _Thread_local value kept;
  ncclParamHandle_t handle;
  TRY(check_pointer(length, "the length"));
  TRY(pncclParamBind(&handle, key));
  TRY(read_value(handle, text, &kept));
  *text = kept.text;
  *length = strlen(kept.text);
  return ncclSuccess;
}

// Every parameter is text, so its bytes are that text and a null.
EXPORT(ncclResult_t, ncclParamGet, ncclParamHandle_t handle, void* bytes, int room, int* length) {
  value read;
  TRY(check_pointer(length, "the length"));
  TRY(read_value(handle, bytes, &read));
  *length = strlen(read.text) + 1;
  if (*length > room) return fail(ncclInvalidArgument, "there is room for %d bytes; give %d", room, *length);
  memcpy(bytes, read.text, *length);
  return ncclSuccess;
}

static ncclResult_t read_number(ncclParamHandle_t handle, const void* answer, long long least, unsigned long long most,
                                long long* number) {
  value read;
  TRY(read_value(handle, answer, &read));
  char* end;
  errno = 0;
  *number = strtoll(read.text, &end, 0);
  if (!errno && end != read.text && !*end && *number >= least && (*number < 0 || (unsigned long long)*number <= most)) {
    return ncclSuccess;
  }
  return fail(ncclInvalidArgument, "%s is \"%s\", which is no number of that type; use ncclParamGetStr",
              (const char*)handle, read.text);
}

#define GETTER(suffix, type, least, most)                                              \
  EXPORT(ncclResult_t, ncclParamGet##suffix, ncclParamHandle_t handle, type* answer) { \
    long long number;                                                                  \
    TRY(read_number(handle, answer, least, most, &number));                            \
    *answer = number;                                                                  \
    return ncclSuccess;                                                                \
  }
#define GETTERS(bits)                                              \
  GETTER(I##bits, int##bits##_t, INT##bits##_MIN, INT##bits##_MAX) \
  GETTER(U##bits, uint##bits##_t, 0, UINT##bits##_MAX)

GETTERS(8)
GETTERS(16)
GETTERS(32)
GETTERS(64)

EXPORT(void, ncclParamDumpAll, void) {
  const char** keys;
  int count;
  if (pncclParamGetAllParameterKeys(&keys, &count) != ncclSuccess) return;
  value read;
  for (int i = 0; i < count; i++) {
    if (read_value((ncclParamHandle_t)keys[i], &read, &read) == ncclSuccess) printf("%s=%s\n", keys[i], read.text);
  }
}
