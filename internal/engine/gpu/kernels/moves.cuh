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

// Returns the word of another lane. Every lane of the warp must call it.
DEVICE u32 word_of_lane(u32 word, u32 source) { return shuffle_xor(word, lane() ^ source % kWarp); }

DEVICE Batch batch_of(u32 moves, u32 widest) { return {u16(moves), u16(widest), ((1u << 31) + moves - 1) / moves}; }

// An item is a warp's share of work: the first tile of every move, then the second of every move, and so on.
template <class Visit>
DEVICE void take_item(const Move* moves, Batch batch, u32 item, Visit visit) {
  const u32 tile = u32(u64(item) * batch.reciprocal >> 31);
  visit(moves[item - tile * batch.moves], tile);
}

template <class Visit>
DEVICE void for_each_tile(const Move* moves, Batch batch, u32 tiles, Visit visit) {
#pragma unroll 1
  for (u32 item = threadIdx.x / kWarp; item < tiles * batch.moves; item += blockDim.x / kWarp)
    take_item(moves, batch, item, visit);
}

// Speed comes from loads in flight: each thread has up to this many, whatever the number of sources.
constexpr u32 kLogLoads = 3, kLoads = 1 << kLogLoads;
constexpr u32 kRowBytes = kWarp * kPackBytes;
// Arithmetic that is not in line needs registers for its calls.
template <class Math>
constexpr u32 kSumLoads = Math::kInline ? kLoads : kLoads / 2;

// A staged call lets the caller's buffers leave the cache first, so that its slots stay there.
enum Caching { kPlain, kStreaming };

template <Caching kCaching>
DEVICE bool passes_once(const Operand& operand) {
  return kCacheHints && kCaching == kStreaming && operand.place <= kOutput;
}

// A thread's share of a tile: one pack in each of kRows rows, of which `length` bytes remain.
template <u32 kRows>
struct Rows {
  Pack packs[kRows] = {};  // left undefined, they would hold registers all round the calling loop

  template <bool kOnce = false>
  DEVICE void load(const char* from, int length) {
#pragma unroll
    for (u32 row = 0; row < kRows; row++, from += kRowBytes) {
      if (int(row * kRowBytes) < length) packs[row] = kOnce ? load_pack_once(from) : load_pack(from);
    }
  }

  template <bool kOnce>
  DEVICE void store_to(char* to, int length) const {
#pragma unroll
    for (u32 row = 0; row < kRows; row++, to += kRowBytes) {
      if (int(row * kRowBytes) < length) kOnce ? store_pack_once(to, packs[row]) : store_pack(to, packs[row]);
    }
  }

  template <Caching kCaching>
  DEVICE void store(const Operand* operands, Move m, u32 offset, int length) const {
#pragma unroll 1
    for (u32 target = m.sources; target < u32(m.sources + m.targets); target++) {
      char* to = operands[target].at + offset;
      passes_once<kCaching>(operands[target]) ? store_to<true>(to, length) : store_to<false>(to, length);
    }
  }
};

template <Caching kCaching>
DEVICE void copy_rows(const Operand* operands, Move m, u32 offset, int length) {
  Rows<kLoads> rows;
  const char* from = operands[0].at + offset;
  passes_once<kCaching>(operands[0]) ? rows.load<true>(from, length) : rows.load(from, length);
  rows.store<kCaching>(operands, m, offset, length);
}

// For up to kSources sources, and a divisor that divides simply.
template <class Math, u32 kSources, Caching kCaching>
DEVICE void reduce_few(const Operand* operands, Move m, const Arithmetic& a, u32 offset, int length) {
  constexpr u32 kRows = kSumLoads<Math> / kSources;
  Rows<kRows> in[kSources];
#pragma unroll
  for (u32 source = 0; source < kSources; source++) {
    in[source].load(operands[source < m.sources ? source : 0].at + offset, source < m.sources ? length : 0);
  }
#pragma unroll
  for (u32 row = 0; row < kRows; row++) {
    Math math(a);
#pragma unroll
    for (u32 source = 0; source < kSources; source++) {
      if (source < m.sources) math.add(in[source].packs[row], source == 0);
    }
    in[0].packs[row] = math.finish_simply(m.final ? a.divisor : 0);
  }
  in[0].template store<kCaching>(operands, m, offset, length);
}

template <class Math, Caching kCaching>
DEVICE void reduce_many(const Operand* operands, Move m, const Arithmetic& a, u32 offset) {
  constexpr u32 kBatch = kSumLoads<Math>;
  Math math(a);
#pragma unroll 1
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
  const Rows<1> out = {{math.finish(m.final ? a.divisor : 0)}};
  out.store<kCaching>(operands, m, offset, kPackBytes);
}

// Handles whatever the others cannot: tails, misaligned buffers and pre-multiplication.
template <class Math>
DEVICE void move_unaligned_pack(const Operand* operands, Move m, const Arithmetic& a, u32 offset) {
  const u32 bytes = within(offset, kPackBytes, m.bytes);
  Math math(a);
  Pack p = {};
#pragma unroll 1
  for (u32 source = 0; source < m.sources; source++) {
    p = load_some<kPackBytes>(operands[source].at + offset, bytes);
    if (a.premultiplied && operands[source].place == kInput) p = Math::scale(p, a);
    if (m.reduces()) math.add(p, source == 0);
  }
  if (m.reduces()) p = math.finish(m.final ? a.divisor : 0);
#pragma unroll 1
  for (u32 target = m.sources; target < u32(m.sources + m.targets); target++) {
    store_some<kPackBytes>(operands[target].at + offset, p, bytes);
  }
}

// How a batch of moves is cut into tiles. Unless `unaligned`, every operand is aligned to a pack.
template <class Math>
struct Tiling {
  u32 log_rows;
  bool unaligned;

  // `widest` is the most sources of a reduction, or zero if all the moves are copies.
  DEVICE Tiling(const Arithmetic& a, u32 widest, bool unaligned = false) : unaligned(unaligned) {
    const bool few = widest <= kSumLoads<Math> / 2 && divides_simply(a.divisor);
    log_rows = unaligned ? 0 : widest == 0 ? kLogLoads : !few ? 0 : kLogLoads - (widest <= 2 && Math::kInline ? 1 : 2);
  }

  DEVICE u32 tiles(u32 bytes) const { return ((bytes + kRowBytes - 1) / kRowBytes + (1 << log_rows) - 1) >> log_rows; }

  DEVICE void make(const Moves& table, Move m, u32 tile) const {
    const Arithmetic& a = table.arithmetic;
    const Operand* operands = &table.operands[m.first];
    const u32 tile_bytes = kRowBytes << log_rows, start = tile * tile_bytes, offset = start + lane() * kPackBytes;
    const u32 whole = unaligned ? 0 : m.bytes & ~(kPackBytes - 1);
    const int length = int(whole) - int(offset);
    if (length > 0) {
      if (!m.reduces()) {
        copy_rows<kStreaming>(operands, m, offset, smaller(length, int(tile_bytes)));
      } else if (log_rows == 0) {
        reduce_many<Math, kStreaming>(operands, m, a, offset);
      } else if (!Math::kInline || log_rows == kLogLoads - 1) {
        reduce_few<Math, 2, kStreaming>(operands, m, a, offset, length);
      } else {
        reduce_few<Math, 4, kStreaming>(operands, m, a, offset, length);
      }
    }
    if (whole == m.bytes) return;
    const bool has_tail = whole - start < tile_bytes && lane() == 0;
    if (unaligned ? offset < m.bytes : has_tail) move_unaligned_pack<Math>(operands, m, a, unaligned ? offset : whole);
  }
};

// Makes a batch of the table's moves, none longer than `longest`. Every thread of the block calls it.
template <class Math>
DEVICE void make_moves(const Moves& table, u32 first, Batch batch, u32 longest, bool unaligned) {
  const Tiling<Math> tiling(table.arithmetic, batch.widest, unaligned);
  for_each_tile(table.moves + first, batch, tiling.tiles(longest),
                [&](Move m, u32 tile) { tiling.make(table, m, tile); });
}
