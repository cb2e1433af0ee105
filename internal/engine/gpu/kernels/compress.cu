// The kernel of the compressed collectives.
#include "compress.cuh"

KERNEL(compress, CompressArgs, args) {
  SHARED(CompressState, state);
  run_compressed(args, state);
}
