// Moves that all blocks of a kernel make together, from the same table.
//
// They go through memory side by side, in bundles of an item or two for each warp. Blocks draw their bundles as
// they go, since their speeds differ: with fixed shares they would drift apart, keep more pages open,
// and leave the slowest to end alone.
#pragma once
#include "shifted_moves.cuh"

struct WorkCounter {
  u32* drawn;  // zero between calls; null for fixed shares
  u32* next;   // two words of the block's own
};

constexpr u32 kAnySources = 0;

// Moves with one source are copies.
template <class Math, u32 kSources>
DEVICE void move_tile(const Moves& table, Move m, u32 offset, int length) {
  const Operand* operands = &table.operands[m.first];
  // Were the count unknown, the assembler would wait for the first load before it issues the others.
  if (kSources != kAnySources) m.sources = kSources;
  if constexpr (kSources == 1) {
    copy_rows<kPlain>(operands, m, offset, length);
  } else if constexpr (kSources == kAnySources || (!Math::kInline && kSources > 2)) {
    reduce_many<Math, kPlain>(operands, m, table.arithmetic, offset);
  } else {
    reduce_few<Math, kSources, kPlain>(operands, m, table.arithmetic, offset, length);
  }
}

// The first `whole` bytes of each move.
template <class Math, u32 kSources>
DEVICE void move_whole_packs(const Moves& table, Batch batch, u32 whole, WorkCounter counter) {
  constexpr u32 kRows = kSources == kAnySources ? 1
                        : kSources == 1         ? kLoads
                                                : kSumLoads<Math> / kSources,
                kTileBytes = kRows * kRowBytes;
  const u32 items = (whole + kTileBytes - 1) / kTileBytes * batch.moves, warps = blockDim.x / kWarp;
  const bool draws = counter.drawn && items > 2 * warps * gridDim.x;
  // One row for each warp is too short a run of memory.
  const u32 bundle_items = kRows == 1 && draws ? 2 * warps : warps;
#pragma unroll 1
  for (u32 bundle = blockIdx.x, side = 0; bundle * bundle_items < items; bundle += gridDim.x, side ^= 1) {
    // The draw comes first, so that the loads hide its wait.
    const u32 drawn = draws && threadIdx.x == 0 ? add_local(counter.drawn, 1u) : 0;
    u32 item = threadIdx.x / kWarp;
#pragma unroll 1
    do {
      take_item(table.moves, batch, bundle * bundle_items + item, [&](Move m, u32 tile) {
        const u32 offset = tile * kTileBytes + lane() * kPackBytes;
        if (offset < whole) move_tile<Math, kSources>(table, m, offset, whole - offset);
      });
    } while (kRows == 1 && (item += warps) < bundle_items);
    if (!draws) continue;
    if (threadIdx.x == 0) {
      counter.next[side] = drawn;
      // Every bundle has one draw, so the last to draw can clear the count.
      if ((drawn + 1) * bundle_items >= items) *counter.drawn = 0;
    }
    sync_shared();
    bundle = counter.next[side];
  }
}

// The batch's moves differ only in their operands. Unless `unaligned`, all of those are aligned to a pack.
template <class Math>
DEVICE void make_grid_moves(const Moves& table, Batch batch, bool unaligned, WorkCounter counter) {
  const Move first = table.moves[0];
  const u32 whole = unaligned ? 0 : first.bytes & ~(kPackBytes - 1);
  const u32 sources = divides_simply(table.arithmetic.divisor) ? first.sources : kAnySources;
  if (!first.reduces()) {
    move_whole_packs<Math, 1>(table, batch, whole, counter);
  } else if (sources == 2) {
    move_whole_packs<Math, 2>(table, batch, whole, counter);
  } else if (Math::kInline && sources == 4) {
    move_whole_packs<Math, 4>(table, batch, whole, counter);
  } else if (Math::kInline && sources == 8) {
    move_whole_packs<Math, 8>(table, batch, whole, counter);
  } else {
    move_whole_packs<Math, kAnySources>(table, batch, whole, counter);
  }

  const u32 stride = gridDim.x * blockDim.x * kPackBytes;
#pragma unroll 1
  for (u32 offset = whole + (blockIdx.x * blockDim.x + threadIdx.x) * kPackBytes; offset < first.bytes;
       offset += stride) {
#pragma unroll 1
    for (u32 i = 0; i < batch.moves; i++)
      move_unaligned_pack<Math>(&table.operands[table.moves[i].first], table.moves[i], table.arithmetic, offset);
  }
}

// The same for copies between any addresses, in fixed shares.
DEVICE void make_shifted_grid_copies(const Moves& table, Batch batch) {
  const u32 warps = blockDim.x / kWarp, tiles = (table.moves[0].bytes + kShiftedTileBytes - 1) / kShiftedTileBytes;
#pragma unroll 1
  for (u32 item = blockIdx.x * warps + threadIdx.x / kWarp; item < tiles * batch.moves; item += gridDim.x * warps) {
    take_item(table.moves, batch, item,
              [&](Move m, u32 tile) { copy_shifted(&table.operands[m.first], m, tile * kShiftedTileBytes, 0); });
  }
}
