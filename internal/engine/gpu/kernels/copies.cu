// The kernels that do no arithmetic.
#include "transfer.cuh"

static_assert(sizeof(FewTransfers) == SHOAL_FEW_TRANSFERS && sizeof(ManyTransfers) == SHOAL_MANY_TRANSFERS &&
                  sizeof(LayoutArgs) == SHOAL_LAYOUT_ARGS,
              "layout.cuh and layout.go differ");

// A launch takes longer the larger its argument, hence two sizes.
KERNEL(few_transfers, FewTransfers, args) {
  SHARED(TransferState, state);
  run_transfers(args.comm, args.transfers, args.count, args.misaligned, state);
}

KERNEL(many_transfers, ManyTransfers, args) {
  SHARED(TransferState, state);
  run_transfers(args.comm, args.transfers, args.count, args.misaligned, state);
}

// Puts per-rank counts where the next kernel reads them. As an argument, they are part of a graph.
KERNEL(store_layout, LayoutArgs, args) {
  for (u32 i = threadIdx.x; i < 4 * kMaxRanks; i += blockDim.x) args.to[i] = args.values[i];
}
