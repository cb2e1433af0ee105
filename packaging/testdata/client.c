// Adds the numbers of two ranks, and prints NCCL's version and their results.
#include <nccl.h>
#include <stdio.h>

static int failed(void) {
  puts(ncclGetLastError(NULL));
  return 1;
}

int main(void) {
  ncclUniqueId id;
  ncclComm_t comms[2];
  int version, values[2] = {40, 2};
  if (ncclGetVersion(&version) || ncclGetUniqueId(&id)) return failed();

  ncclGroupStart();
  for (int r = 0; r < 2; r++) ncclCommInitRank(&comms[r], 2, id, r);
  if (ncclGroupEnd()) return failed();

  ncclGroupStart();
  for (int r = 0; r < 2; r++) ncclAllReduce(&values[r], &values[r], 1, ncclInt32, ncclSum, comms[r], 0);
  if (ncclGroupEnd()) return failed();

  printf("%d %d %d\n", version, values[0], values[1]);
  return ncclCommDestroy(comms[0]) || ncclCommDestroy(comms[1]);
}
