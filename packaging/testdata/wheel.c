// Stands for the NCCL that a Python wheel brings, and with -DPROGRAM for what finds it there by RPATH.
#include <stdio.h>

int ncclGetVersion(int* version);

#ifdef PROGRAM
int main(void) {
  int version = 0;
  ncclGetVersion(&version);
  printf("%d\n", version);
  return 0;
}
#else
int ncclGetVersion(int* version) {
  *version = 1;
  return 0;
}
#endif
