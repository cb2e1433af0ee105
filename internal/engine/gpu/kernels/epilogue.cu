// The other kernels with an epilogue. Apart from the inline ones, neither module is the last to finish compiling.
#include "epilogue_two_shot.cuh"

KERNEL(two_shot_rows, TwoShotRowsArgs, args) {
  SHARED(TwoShotState, state);
  run_two_shot<SHOAL_MATH>(args.plain, state, RowRounds<SHOAL_MATH>{args.epilogue});
}

struct RunPartials {
  Partial of[2 * kWarp];
};

// Follows an all-reduce that had no fused form. A block takes a row at a time, of any length.
KERNEL(normalise_rows, FollowUpArgs, args) {
  SHARED(RunPartials, partials);
  const Epilogue& e = args.epilogue;
  const u32 warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  for (u64 row = blockIdx.x; row < e.rows; row += gridDim.x) {
    Partial whole = {};
    for (u32 first = 0; first < e.segments; first += kRunSegments) {
      const u32 segments = smaller(kRunSegments, e.segments - first);
      for (u32 i = warp; i < segments; i += warps) {
        const Spot spot = Spot::in(e, u32(row), first + i);
        const Partial partial =
            measure<SHOAL_MATH, false>(e, spot, load_spot<false>(args.sums + spot.offset, spot.bytes));
        if (lane() == 0) partials.of[i] = partial;
      }
      sync_shared();
      whole = whole + add_run(e, partials.of[2 * lane()], partials.of[2 * lane() + 1], segments);
      sync_shared();
    }
    const RowFactors factors = factors_of<SHOAL_MATH>(e, whole);
    for (u32 segment = warp; segment < e.segments; segment += warps) {
      const Spot spot = Spot::in(e, u32(row), segment);
      const Pack sums = load_spot<false>(args.sums + spot.offset, spot.bytes);
      store_normalised<SHOAL_MATH, false>(e, spot, sums, load_operand<false>(e, spot), factors);
    }
  }
}
