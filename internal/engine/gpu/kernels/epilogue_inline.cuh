// The epilogue of the inline kernels.
//
// A warp has one segment of a row for each owner, so a row is spread over many warps and blocks. An owner notes each
// segment's partial sum beside the slots of the ranks that need it: all of them in the two-shot kernel, where it
// travels with the sums, and itself in the one-shot kernel. A note carries the call's number, so nobody clears it.
#pragma once
#include "epilogue.cuh"
#include "inline.cuh"

template <class Math, class Thread, bool kChunked, bool kAligned>
struct RowEnding {
  static constexpr u32 kOwners = kChunked ? Thread::kMost : 1;
  // Registers hold only so many operands beside the sums, and the notes only beside a few sums.
  static constexpr u32 kAhead = kOwners > 4 ? 2 : kOwners;
  static constexpr bool kNotesWithSums = kChunked && kOwners <= 4;

  const Thread& thread;
  const Epilogue& e;
  u32 row = warp() / e.row_warps;
  u32 first_column = (warp() - row * e.row_warps) * owners() * kSegmentBytes + lane() * kPackBytes;
  Pack residual = {}, operands[kOwners] = {}, notes[2] = {};
  RowFactors factors = {};

  DEVICE u32 warp() const { return (blockIdx.x * blockDim.x + threadIdx.x) / kWarp; }
  DEVICE u32 owners() const { return kChunked ? thread.args.call.comm.size : 1; }
  DEVICE bool normalises() const { return e.weight && row < e.rows; }
  DEVICE u32 stamp() const { return u32(thread.number) << 1 | 1; }
  DEVICE u32 note_of(u32 warp) const { return thread.args.partials_at + warp * kPackBytes; }

  // Pinned, or all owners' spots would be worked out at the start and spilled.
  DEVICE Spot spot(u32 owner) const {
    Spot spot = Spot::at(e, row, pinned(first_column) + owner * kSegmentBytes);
    spot.offset = u32(spot.offset);
    return spot;
  }
  DEVICE Spot own_spot() const { return spot(kChunked ? thread.args.call.comm.rank : 0); }

  DEVICE Pack load_rows(const char* buffer, Spot at) const { return load_spot<kAligned>(buffer + at.offset, at.bytes); }
  DEVICE Pack load(u32 owner) const { return load_rows(thread.args.call.buffer[kInput], spot(owner)); }

  DEVICE void load_operands(u32 first, u32 end) {
#pragma unroll
    for (u32 r = first; kAligned && r < end && r < kOwners; r++) operands[r] = load_operand<true>(e, spot(r));
  }

  DEVICE void begin() {
    if (e.residual) residual = load_rows(e.residual, own_spot());
    if (kOwners <= 4) load_operands(0, kAhead);
  }

  DEVICE Pack finish(Math& math) const {
    if (e.residual) math.add(residual, false);
    return math.finish_simply(0);
  }

  DEVICE void take_sums(Pack sums) {
    if (kOwners > 4) load_operands(0, kAhead);
    if (!normalises()) return;
    const Comm& comm = thread.args.call.comm;
    const Partial partial = measure<Math, kAligned>(e, own_spot(), sums);
    const Pack note = {{as_bits(partial.squares), stamp(), partial.peak, stamp()}};
    if (kChunked ? lane() < comm.size : lane() == comm.rank)
      store_flagged(thread.args.to[lane()] + note_of(warp()), note);
  }

  // False if it was aborted.
  DEVICE bool await_others() {
    if (kNotesWithSums || !normalises()) return true;
    if (warp_any(!thread.await([&] { return poll_notes(); }))) return false;
    add_notes();
    return true;
  }

  DEVICE u32 poll() { return kNotesWithSums ? poll_notes() : kOnTime; }

  // Returns a rank whose note is missing, or kOnTime.
  DEVICE u32 poll_notes() {
    u32 late = kOnTime, owner[2];
    const u32 segments = normalises() ? e.segments : 0;
#pragma unroll
    for (u32 i = 0; i < 2; i++) {
      const u32 segment = 2 * lane() + i, turn = kChunked ? segment * e.owners_reciprocal >> 16 : segment;
      owner[i] = kChunked ? segment - turn * owners() : thread.args.call.comm.rank;
      const char* note = thread.args.from[owner[i]] + note_of(row * e.row_warps + turn);
      notes[i] = segment < segments ? load_flagged(note) : Pack{};
    }
#pragma unroll
    for (u32 i = 0; i < 2; i++) {
      if (2 * lane() + i < segments && (notes[i].word[1] != stamp() || notes[i].word[3] != stamp())) late = owner[i];
    }
    return late;
  }

  DEVICE void add_notes() {
    auto partial = [&](u32 i) { return Partial{as_float(notes[i].word[0]), notes[i].word[2]}; };
    factors = factors_of<Math>(e, add_run(e, partial(0), partial(1), e.segments));
  }

  DEVICE void store(Pack (&sums)[Thread::kMost]) {
    if (kNotesWithSums && e.weight) add_notes();
    char* output = thread.args.call.buffer[kOutput];
    if (kAligned && e.weight && e.scaling == kNoScale) {
#pragma unroll
      for (u32 r = 0; r < kOwners; r++) {
        if (r >= owners()) break;
        const Spot s = spot(r);
        store_spot<true>(output + s.offset, sums[r], s.bytes);
        store_spot<true>(e.out + s.offset, normalised<Math>(e, sums[r], operands[r], factors), s.bytes);
        load_operands(kAhead + 2 * r, kAhead + 2 * r + 2);  // into the registers that this pack has left
      }
      return;
    }
    // The rest shares one copy of the code, for which the packs move up.
    Pack operand = kAligned ? operands[0] : load_operand<false>(e, spot(0));
#pragma unroll 1
    for (u32 r = 0; r < owners(); r++) {
      const Pack next = r + 1 < owners() ? load_operand<kAligned>(e, spot(r + 1)) : Pack{};
      finish_spot<Math, kAligned>(e, output, spot(r), sums[0], operand, factors);
      operand = next;
#pragma unroll
      for (u32 i = 0; i + 1 < kOwners; i++) sums[i] = sums[i + 1];
    }
  }
};

template <class Math, bool kChunked, bool kAligned, class Thread>
DEVICE bool reduce_rows(const InlineRowsArgs& args, const BlockState& block) {
  Thread thread = {{args.plain, block.calls + 1}};
  return reduce_inline<Math, kChunked>(thread, block,
                                       RowEnding<Math, Thread, kChunked, kAligned>{thread, args.epilogue});
}

// Unaligned buffers have one copy of the code for any number of ranks.
template <class Math, InlineForm kForm>
DEVICE void run_inline_rows(const InlineRowsArgs& args) {
  constexpr bool kChunked = kForm == kTwoShot;
  run_inline_call<kForm>(args.plain, [&](const BlockState& block) {
    if (args.epilogue.unaligned)
      return reduce_rows<Math, kChunked, false, DenseThread<kMaxInlineRanks, 2>>(args, block);
    const u32 size = args.plain.call.comm.size;
    return size <= 2   ? reduce_rows<Math, kChunked, true, DenseThread<2>>(args, block)
           : size <= 4 ? reduce_rows<Math, kChunked, true, DenseThread<4>>(args, block)
                       : reduce_rows<Math, kChunked, true, DenseThread<8>>(args, block);
  });
}
