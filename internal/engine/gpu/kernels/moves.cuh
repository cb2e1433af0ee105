// A block's table of moves, and how its warps share them out and make them under the simple protocol.
#pragma once
#include "arithmetic.cuh"

struct alignas(16) Operand {
  char* at;
  u32 place;
  u32 flag;  // of a wire, under the flagged protocols
};

struct alignas(8) Move {
  u32 bytes;
  u16 first;  // operand; the sources come before the targets
  u8 sources;
  u8 targets : 7, final : 1;

  DEVICE bool reduces() const { return sources > 1 || final; }
};

struct Moves {
  Operand operands[kMaxOperands];
  Move moves[kMaxOperands / 2];
  Arithmetic arithmetic;
};

DEVICE u32 lane() { return threadIdx.x % kWarp; }

// Deals the tiles of successive moves to the warps in turn. Their number is a power of two.
struct Dealer {
  u32 warps = blockDim.x / kWarp;
  u32 first = threadIdx.x / kWarp;  // this warp's first tile of the current move

  DEVICE void next_move(u32 tiles) { first = (first - tiles) & (warps - 1); }
};

// Speed comes from loads in flight: each thread has up to this many, whatever the number of sources.
constexpr u32 kLogLoads = 3, kLoads = 1 << kLogLoads;
constexpr u32 kRowBytes = kWarp * kPackBytes;

template <u32 kRows>
DEVICE void store_rows(const Operand* operands, Move m, u32 offset, const Pack (&rows)[kRows]) {
  for (u32 target = m.sources; target < u32(m.sources + m.targets); target++) {
    char* to = operands[target].at + offset;
#pragma unroll
    for (u32 row = 0; row < kRows; row++) {
      if (offset + row * kRowBytes < m.bytes) store_pack(to + row * kRowBytes, rows[row]);
    }
  }
}

template <u32 kRows>
DEVICE void load_rows(const char* from, Move m, u32 offset, Pack (&rows)[kRows]) {
#pragma unroll
  for (u32 row = 0; row < kRows; row++) {
    if (offset + row * kRowBytes < m.bytes) rows[row] = load_pack(from + offset + row * kRowBytes);
  }
}

DEVICE void copy_tile(const Operand* operands, Move m, u32 offset) {
  Pack rows[kLoads] = {};
  load_rows(operands[0].at, m, offset, rows);
  store_rows(operands, m, offset, rows);
}

template <class Math, u32 kSources>
DEVICE void reduce_few(const Operand* operands, Move m, const Arithmetic& a, u32 offset) {
  constexpr u32 kRows = kLoads / kSources;
  Pack in[kSources][kRows] = {};
#pragma unroll
  for (u32 source = 0; source < kSources; source++) {
    if (source < m.sources) load_rows(operands[source].at, m, offset, in[source]);
  }
  Pack out[kRows];
#pragma unroll
  for (u32 row = 0; row < kRows; row++) {
    Math math(a);
#pragma unroll
    for (u32 source = 0; source < kSources; source++) {
      if (source < m.sources) math.add(in[source][row], source == 0);
    }
    out[row] = math.finish(m.final ? a.divisor : 0);
  }
  store_rows(operands, m, offset, out);
}

template <class Math>
DEVICE void reduce_many(const Operand* operands, Move m, const Arithmetic& a, u32 offset) {
  constexpr u32 kBatch = Math::kInline ? kLoads : kLoads / 2;
  if (offset >= m.bytes) return;
  Math math(a);
  for (u32 first = 0; first < m.sources; first += kBatch) {
    Pack in[kBatch] = {};
#pragma unroll
    for (u32 i = 0; i < kBatch; i++) {
      if (first + i < m.sources) in[i] = load_pack(operands[first + i].at + offset);
    }
#pragma unroll
    for (u32 i = 0; i < kBatch; i++) {
      if (first + i < m.sources) math.add(in[i], first + i == 0);
    }
  }
  const Pack out[1] = {math.finish(m.final ? a.divisor : 0)};
  store_rows(operands, m, offset, out);
}

// Handles whatever the others cannot: tails, misaligned buffers and pre-multiplication.
template <class Math>
DEVICE void move_ragged_pack(const Operand* operands, Move m, const Arithmetic& a, u32 offset) {
  const u32 bytes = within(offset, kPackBytes, m.bytes);
  if (bytes == 0) return;
  Math math(a);
  Pack p = {};
  for (u32 source = 0; source < m.sources; source++) {
    p = load_some<kPackBytes>(operands[source].at + offset, bytes);
    if (a.premultiplied && operands[source].place == kInput) p = Math::scale(p, a);
    if (m.reduces()) math.add(p, source == 0);
  }
  if (m.reduces()) p = math.finish(m.final ? a.divisor : 0);
  for (u32 target = m.sources; target < u32(m.sources + m.targets); target++) {
    store_some<kPackBytes>(operands[target].at + offset, p, bytes);
  }
}

// Every thread of the block calls it. Unless `ragged`, every operand is aligned to a pack.
template <class Math>
DEVICE void make_moves(const Moves& table, u32 count, bool ragged) {
  const Arithmetic& a = table.arithmetic;
  Dealer dealer;
  for (u32 i = 0; i < count; i++) {
    const Move m = table.moves[i];
    const Operand* operands = &table.operands[m.first];
    Move whole = m;
    whole.bytes = ragged ? 0 : m.bytes & ~(kPackBytes - 1);
    const bool few = Math::kInline && m.sources <= 4;
    const u32 log_rows = !m.reduces() ? kLogLoads : !few ? 0 : m.sources <= 2 ? kLogLoads - 1 : kLogLoads - 2;
    const u32 rows = 1 << log_rows, tiles = ((whole.bytes + kRowBytes - 1) / kRowBytes + rows - 1) >> log_rows;
    for (u32 tile = dealer.first; tile < tiles; tile += dealer.warps) {
      const u32 offset = tile * rows * kRowBytes + lane() * kPackBytes;
      if (rows == kLoads) {
        copy_tile(operands, whole, offset);
      } else if (rows == 1) {
        reduce_many<Math>(operands, whole, a, offset);
      } else if constexpr (Math::kInline) {
        rows == kLoads / 2 ? reduce_few<Math, 2>(operands, whole, a, offset)
                           : reduce_few<Math, 4>(operands, whole, a, offset);
      }
    }
    dealer.next_move(tiles);
    for (u32 offset = whole.bytes + threadIdx.x * kPackBytes; offset < m.bytes; offset += blockDim.x * kPackBytes) {
      move_ragged_pack<Math>(operands, m, a, offset);
    }
  }
}
