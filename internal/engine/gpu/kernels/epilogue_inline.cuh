// The epilogue of the inline kernels.
//
// A warp has one segment of a row for each owner, so a row is spread over many warps and blocks. An owner notes each
// segment's partial sum beside the slots of the ranks that need it: all of them in the two-shot kernel, where it travels
// with the sums, and itself in the one-shot kernel. A note carries the call's number, so nobody clears it.
#pragma once
#include "epilogue.cuh"
#include "inline.cuh"

template <class Math>
struct InlineRows {
  const Epilogue& e;

  template <class Thread, bool kChunked>
  struct Ending {
    static constexpr u32 kOwners = kChunked ? Thread::kMost : 1;
    // Registers hold only so many operands beside the sums.
    static constexpr u32 kAhead = kOwners > 4 ? 1 : kOwners;
    const Epilogue& e;
    const Thread& thread;
    u32 row, first_column;
    Pack residual = {}, operands[kOwners] = {}, notes[2] = {};

    DEVICE Ending(const InlineRows& rows, const Thread& thread) : e(rows.e), thread(thread) {
      row = warp() / e.row_warps;
      first_column = (warp() - row * e.row_warps) * owners() * kSegmentBytes + lane() * kPackBytes;
    }

    DEVICE u32 warp() const { return (blockIdx.x * blockDim.x + threadIdx.x) / kWarp; }
    DEVICE u32 owners() const { return kChunked ? thread.args.call.comm.size : 1; }
    // Pinned, or all owners' spots would be worked out at the start and spilled.
    DEVICE Spot spot(u32 owner) const {
      Spot spot = Spot::at(e, row, pinned(first_column) + owner * kSegmentBytes);
      spot.offset = u32(spot.offset);
      return spot;
    }
    DEVICE Spot own_spot() const { return spot(kChunked ? thread.args.call.comm.rank : 0); }
    DEVICE bool normalises() const { return e.weight && row < e.rows; }
    DEVICE u32 stamp() const { return u32(thread.number) << 1 | 1; }
    DEVICE u32 note_of(u32 warp) const { return thread.args.partials_at + warp * kPackBytes; }

    DEVICE InlineSpan span(u32 owner) const {
      const Spot s = spot(owner);
      return {u32(s.offset), s.bytes};
    }

    DEVICE void load_operands(u32 first, u32 end) {
#pragma unroll
      for (u32 r = first; r < end && r < kOwners; r++) {
        if (!e.unaligned) operands[r] = load_operand<true>(e, spot(r));
      }
    }

    DEVICE void begin() {
      const Spot own = own_spot();
      if (e.residual) residual = load_spot<false>(e.residual + own.offset, own.bytes);
      if (kOwners <= 4) load_operands(0, kAhead);
    }

    DEVICE void add_last_term(Math& math) const {
      if (e.residual) math.add(residual, false);
    }

    DEVICE void take_sums(Pack sums) {
      if (kOwners > 4) load_operands(0, kAhead);
      if (!normalises()) return;
      const Comm& comm = thread.args.call.comm;
      const Partial partial = measure<Math, false>(e, own_spot(), sums);
      if (kChunked ? lane() < comm.size : lane() == comm.rank) {
        store_flagged(thread.args.to[lane()] + note_of(warp()),
                      {{as_bits(partial.squares), stamp(), partial.peak, stamp()}});
      }
    }

    // Returns a rank whose note is missing, or kOnTime.
    DEVICE u32 poll() {
      u32 late = kOnTime, owner[2];
      const u32 segments = normalises() ? e.segments : 0;
#pragma unroll
      for (u32 i = 0; i < 2; i++) {
        const u32 segment = 2 * lane() + i, turn = kChunked ? segment * e.owners_reciprocal >> 16 : segment;
        owner[i] = kChunked ? segment - turn * owners() : thread.args.call.comm.rank;
        if (segment < segments) notes[i] = load_flagged(thread.args.from[owner[i]] + note_of(row * e.row_warps + turn));
      }
#pragma unroll
      for (u32 i = 0; i < 2; i++) {
        if (2 * lane() + i < segments && (notes[i].word[1] != stamp() || notes[i].word[3] != stamp())) late = owner[i];
      }
      return late;
    }

    DEVICE void store(Pack (&sums)[Thread::kMost]) {
      auto partial = [&](u32 i) { return Partial{as_float(notes[i].word[0]), notes[i].word[2]}; };
      const RowFactors factors = e.weight ? RowFactors(e, add_run(e, partial(0), partial(1), e.segments)) : RowFactors{};
      char* output = thread.args.call.buffer[kOutput];
      if (e.weight && e.scaling == kNoScale && !e.unaligned) {
#pragma unroll
        for (u32 r = 0; r < kOwners; r++) {
          if (r >= owners()) break;
          const Spot s = spot(r);
          store_spot<true>(output + s.offset, sums[r], s.bytes);
          load_operands(kAhead + 3 * r, kAhead + 3 * r + 3);  // into the registers that earlier packs have left
          store_spot<true>(e.out + s.offset, normalised<Math>(e, sums[r], operands[r], factors), s.bytes);
        }
        return;
      }
      // The rest shares one copy of the code, for which the packs move up.
      Pack next = e.unaligned ? load_operand<false>(e, spot(0)) : operands[0];
#pragma unroll 1
      for (u32 r = 0; r < owners(); r++) {
        const Pack operand = next;
        if (r + 1 < owners()) next = load_operand<false>(e, spot(r + 1));
        finish_spot<Math, false>(e, output, spot(r), sums[0], operand, factors);
#pragma unroll
        for (u32 i = 0; i + 1 < kOwners; i++) sums[i] = sums[i + 1];
      }
    }
  };
};
