// Copies whose operands start at any address.
//
// Memory is fast only in aligned packs. So a warp loads the aligned packs that cover its data, and each lane shifts its
// pack together with its neighbour's. A store does the reverse.
#pragma once
#include "moves.cuh"

DEVICE Pack pack_of_lane(Pack p, u32 source) {
#pragma unroll
  for (u32 i = 0; i < 4; i++) p.word[i] = word_of_lane(p.word[i], source);
  return p;
}

// Takes the 16 bytes that start `bits` into word kFirst of two packs. One of the two is another lane's: with kAhead the
// next lane's, and otherwise the one's before. `given` is what this lane has for the lane that needs it.
template <u32 kFirst, bool kAhead>
DEVICE Pack straddle(Pack own, Pack given, u32 bits) {
  Pack p;
  u32 low = 0;
#pragma unroll
  for (u32 i = 0; i < 5; i++) {
    const u32 at = kFirst + i;
    const u32 high =
        at / 4 == kAhead ? word_of_lane(given.word[at % 4], kAhead ? lane() + 1 : lane() - 1) : own.word[at % 4];
    if (i > 0) p.word[i - 1] = u32((u64(high) << 32 | low) >> bits);
    low = high;
  }
  return p;
}

// Shifting takes many registers, so a warp does half a tile at a time.
constexpr u32 kLogShiftedRows = kLogLoads - 1, kShiftedRows = 1 << kLogShiftedRows;
constexpr u32 kShiftedBytes = kShiftedRows * kRowBytes, kShiftedTileBytes = kLoads * kRowBytes;

// Calls visit(row, pack) for each row below `end`, with the bytes that start `skip` bytes into the lane's pack, or
// without kAhead into the pack before it.
template <bool kAhead, u32 kFirst = 0, class Visit>
DEVICE void shift_rows(const Pack (&rows)[kShiftedRows + 1], u32 skip, u32 end, Visit visit) {
  // With the words chosen at run time, a warp would be slower than memory.
  if constexpr (kFirst < 4 - kAhead) {
    if (skip / 4 != kFirst) return shift_rows<kAhead, kFirst + 1>(rows, skip, end, visit);
  }
#pragma unroll
  for (u32 row = 0; row < kShiftedRows + !kAhead; row++) {
    if (row * kRowBytes >= end) break;
    const Pack own = rows[row < kShiftedRows ? row : row - 1], wrapped = rows[kAhead     ? row + 1
                                                                              : row == 0 ? 0
                                                                                         : row - 1];
    visit(row, straddle<kFirst, kAhead>(own, choose(lane() == (kAhead ? 0 : kWarp - 1), wrapped, own), skip % 4 * 8));
  }
}

// Stores the first bytes of the pack that one lane holds, a byte for each lane.
DEVICE void store_bytes_of_lane(char* to, Pack p, u32 source, u32 bytes) {
  p = pack_of_lane(p, source);
  const u32 word =
      choose(lane() & 8, choose(lane() & 4, p.word[3], p.word[2]), choose(lane() & 4, p.word[1], p.word[0]));
  if (lane() < bytes) to[lane()] = char(word >> lane() % 4 * 8);
}

// Half a tile of a copy. Every lane of the warp calls each method with the same arguments.
struct ShiftedRows {
  // Only the first lane uses the last row.
  Pack packs[kShiftedRows + 1];

  // So many bytes may be read from the start, which can be more than the tile has. The first pack may begin before
  // the data, but not before its allocation, which is aligned.
  DEVICE ShiftedRows(const char* from, u32 readable, bool once) {
    const u32 skew = u64(from) % kPackBytes, end = smaller(skew + readable, kShiftedBytes + (skew ? kPackBytes : 0));
    const int whole = int(end & ~(kPackBytes - 1)) - int(lane() * kPackBytes);
    from = from - skew + lane() * kPackBytes;
    Pack last = {};
    if (end % kPackBytes != 0 && whole % int(kRowBytes) == 0) last = load_unaligned(from + whole, end % kPackBytes);
#pragma unroll
    for (u32 row = 0; row <= kShiftedRows; row++, from += kRowBytes) {
      packs[row] = last;
      if (int(row * kRowBytes) < whole) packs[row] = once ? load_pack_once(from) : load_pack(from);
    }
    if (skew != 0) shift_rows<true>(packs, skew, end, [&](u32 row, Pack p) { packs[row] = p; });
  }

  // The first and the last pack may be shared with other tiles, or with memory that is not the call's.
  DEVICE void store(char* to, u32 bytes, bool once) const {
    const u32 skew = u64(to) % kPackBytes, end = skew + bytes;
    const u32 head = smaller((kPackBytes - skew) % kPackBytes, bytes), tail = (bytes - head) % kPackBytes;
    const int whole = int(end & ~(kPackBytes - 1)) - int(lane() * kPackBytes);
    if (head != 0) store_bytes_of_lane(to, packs[0], 0, head);
    char* at = to - skew + lane() * kPackBytes;
    Pack last = {};
    shift_rows<false>(packs, kPackBytes - skew, end, [&](u32 row, Pack p) {
      last = p;
      if (int(row * kRowBytes) < whole && (row != 0 || lane() != 0 || skew == 0))
        once ? store_pack_once(at + row * kRowBytes, p) : store_pack(at + row * kRowBytes, p);
    });
    if (tail != 0) store_bytes_of_lane(to + bytes - tail, last, end / kPackBytes, tail);
  }
};

// Makes the half tile that begins `start` bytes into a copy. Every lane of the warp calls it. The source has `spare`
// more bytes behind the copy's, and a whole pack of them saves a slow last load.
DEVICE void copy_shifted_half(const Operand* operands, Move m, u32 start, u32 spare) {
  if (start >= m.bytes) return;
  const ShiftedRows rows(operands[0].at + start, m.bytes - start + spare, passes_once<kStreaming>(operands[0]));
#pragma unroll 1
  for (u32 target = 1; target <= m.targets; target++) {
    rows.store(operands[target].at + start, smaller(m.bytes - start, kShiftedBytes),
               passes_once<kStreaming>(operands[target]));
  }
}

// The same for a whole tile.
DEVICE void copy_shifted(const Operand* operands, Move m, u32 start, u32 spare) {
#pragma unroll 1
  for (u32 half = 0; half < 2; half++) copy_shifted_half(operands, m, start + half * kShiftedBytes, spare);
}
