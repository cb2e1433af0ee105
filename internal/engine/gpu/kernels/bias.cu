// The bias of an all-reduce that had no fused form, for any type and operation.
#include "arithmetic.cuh"

KERNEL(apply_bias, FollowUpArgs, args) {
  const u64 stride = u64(gridDim.x) * blockDim.x * kPackBytes;
  for (u64 at = (u64(blockIdx.x) * blockDim.x + threadIdx.x) * kPackBytes; at < args.bytes; at += stride) {
    const u32 bytes = within(at, kPackBytes, args.bytes);
    AnyMath math(args.type, args.op);
    math.add(load_some<kPackBytes>(args.sums + at, bytes), true);
    math.add(load_some<kPackBytes>(args.epilogue.bias + at, bytes), false);
    store_some<kPackBytes>(args.sums + at, math.finish(0), bytes);
  }
}
