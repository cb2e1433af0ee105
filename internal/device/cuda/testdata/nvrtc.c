// An NVRTC of version 12.MINOR that knows the targets in TARGETS. Its machine code is its first option.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const int targets[] = {TARGETS};
enum { kCodeBytes = 64 };

int nvrtcVersion(int* major, int* minor) { return *major = 12, *minor = MINOR, 0; }
int nvrtcGetNumSupportedArchs(int* count) { return *count = sizeof targets / sizeof *targets, 0; }
int nvrtcGetSupportedArchs(int* all) { return memcpy(all, targets, sizeof targets), 0; }
const char* nvrtcGetErrorString(int result) { return "faked"; }
int nvrtcCreateProgram(char** code) { return *code = calloc(1, kCodeBytes), 0; }
int nvrtcDestroyProgram(char** code) { return free(*code), 0; }
int nvrtcCompileProgram(char* code, int count, const char** options) {
  return snprintf(code, kCodeBytes, "12.%d %s", MINOR, options[0]), 0;
}
int nvrtcGetProgramLogSize(void* program, size_t* bytes) { return *bytes = 0, 0; }
int nvrtcGetProgramLog(void) { return 0; }
int nvrtcGetCUBINSize(char* code, size_t* bytes) { return *bytes = strlen(code), 0; }
int nvrtcGetCUBIN(char* code, char* to) { return memcpy(to, code, strlen(code)), 0; }
