// The epilogue of the inline kernels.
//
// A row belongs to one block, whose warps add up their segments' partial sums through block-shared memory. In the
// one-shot kernel that block also exchanges the row. In the two-shot kernel the sums know nothing of rows: they are
// made as in the plain call, and each rank takes whole rows from its slots of results.
//
// A multiprocessor writes slowly, so a call of few rows spreads each over several blocks. Their warps leave the partial
// sums in the GPU's memory instead. Such a note carries the call's number, so nobody clears it.
#pragma once
#include "epilogue.cuh"
#include "flagless.cuh"

// The layout of unaligned rows, each of which starts at a new pack.
struct PaddedRows {
  const Epilogue& e;

  DEVICE Pack load(const char* buffer, u32 at) const {
    const Spot spot = Spot::at(e, at / e.pitch, at % e.pitch);
    return load_some<kPackBytes>(buffer + spot.offset, spot.bytes);
  }
};

DEVICE Pack pinned(Pack p) { return {{pinned(p.word[0]), pinned(p.word[1]), pinned(p.word[2]), pinned(p.word[3])}}; }

// Consecutive turns use different sides, so a turn needs only one barrier.
struct RowPartials {
  Partial of[2][512 / kWarp * kTwoShotRowPacks];
};

// A thread's packs of the row that its warp has in one turn. Rows take the kernel's warps in order.
template <class Math, u32 kPacks, bool kAligned>
struct RowShare {
  const InlineRowsArgs& args;
  BlockState& block;
  const Epilogue& e = args.epilogue;
  u32 first_warp = blockIdx.x * blockDim.x / kWarp;  // the block's, in this turn
  u32 side = 0;

  DEVICE void next_turn() { first_warp += gridDim.x * blockDim.x / kWarp, side ^= 1; }
  DEVICE bool has_turn() const { return first_warp < e.rows * e.row_warps; }
  DEVICE u32 warp() const { return first_warp + threadIdx.x / kWarp; }
  DEVICE u32 row() const { return u32(u64(warp()) * e.row_warps_reciprocal >> 31); }
  DEVICE u32 segment(u32 i) const { return warp() + (i - row()) * e.row_warps; }
  DEVICE u32 column(u32 i) const { return segment(i) * kSegmentBytes + lane() * kPackBytes; }

  DEVICE Stride stride() const {
    const u32 start = row() * e.pitch;
    return {start + column(0), e.row_warps * kSegmentBytes, smaller(start + e.pitch, e.padded_bytes)};
  }

  DEVICE bool is_spread() const { return (kPacks == 1 || !kAligned) && e.notes_at != 0; }
  DEVICE u32 stamp() const { return u32(block.calls + 1) << 1 | 1; }
  DEVICE char* note_of(u32 segment) const {
    return args.plain.from[kSelf] + (e.notes_at + (row() * e.row_warps + segment) * kPackBytes);
  }
  DEVICE Partial& shared_partial(RowPartials& shared, u32 segment) const {
    return shared.of[side][(row() * e.row_warps - first_warp) * kPacks + segment];
  }

  // Gives the row the partial sum of one of the warp's segments.
  DEVICE void post(RowPartials& shared, u32 i, bool arrived, Partial partial) const {
    if (lane() != 0) return;
    if (!is_spread()) {
      shared_partial(shared, segment(i)) = partial;
    } else if (arrived) {
      store_flagged(note_of(segment(i)), {{as_bits(partial.squares), stamp(), partial.peak, stamp()}});
    }
  }

  // Gets those of segments 2l and 2l+1 for lane l, added up. False if some thread's sums have not arrived.
  DEVICE bool gather(RowPartials& shared, bool arrived, Partial& pair) const {
    const u32 segments = e.weight && row() < e.rows ? e.segments : 0;
    Partial two[2] = {};
    if (is_spread()) {
      const InlineBase<kMaxInlineRanks> thread = {args.plain, block};
      arrived = arrived && thread.await([&] {
        Pack notes[2];
#pragma unroll
        for (u32 i = 0; i < 2; i++)
          notes[i] = 2 * lane() + i < segments ? load_flagged(note_of(2 * lane() + i)) : Pack{{0, stamp(), 0, stamp()}};
        u32 late = 0;
#pragma unroll
        for (u32 i = 0; i < 2; i++) {
          two[i] = {as_float(notes[i].word[0]), notes[i].word[2]};
          late |= (notes[i].word[1] ^ stamp()) | (notes[i].word[3] ^ stamp());
        }
        return late != 0 ? args.plain.call.comm.rank : kOnTime;
      });
      if (warp_any(!arrived)) return false;
    } else {
      if (sync_block_any(!arrived)) return false;
#pragma unroll
      for (u32 i = 0; i < 2; i++) {
        if (2 * lane() + i < segments) two[i] = shared_partial(shared, 2 * lane() + i);
      }
    }
    pair = two[0] + two[1];
    return true;
  }

  // Most calls are like this, and each instruction that they skip saves a few nanoseconds.
  DEVICE bool is_plain_norm() const { return kAligned && e.weight && e.scaling == kNoScale; }

  // Beside more packs than two, the weights would not fit the registers for long.
  static constexpr bool kHoldsWeights = kAligned && kPacks <= 2;

  DEVICE void load_weights(Stride s, Pack (&weights)[kPacks]) const {
#pragma unroll
    for (u32 i = 0; i < kPacks; i++)
      weights[i] = kAligned && e.weight && s.has(i) ? load_pack(e.weight + column(i)) : Pack{};
  }

  // Every thread of the block must call it, with zeros for the packs that it does not have. It returns false if
  // the call was aborted.
  DEVICE bool finish(char* output, RowPartials& shared, Stride s, bool arrived, Pack (&sums)[kPacks],
                     Pack (&weights)[kPacks]) const {
    arrived = !warp_any(!arrived);
    if (!is_plain_norm()) return finish_any(output, shared, arrived, sums, weights);
    float squares[kPacks];
#pragma unroll
    for (u32 i = 0; i < kPacks; i++) squares[i] = sum_across_lanes(sum_of_squares<Math>(sums[i]));
    s.for_each<kPacks>([&](u32 i) { post(shared, i, arrived, {squares[i], 0}); });
    if (arrived) s.for_each<kPacks>([&](u32 i) { store_pack(output + s.at(i), sums[i]); });
    if (!kHoldsWeights) load_weights(s, weights);
    Partial pair;
    if (!gather(shared, arrived, pair)) return false;
    const RowFactors factors = {inverse_rms(e, sum_across_lanes(pair.squares))};
#pragma unroll
    for (u32 i = 0; i < kPacks; i++) {
      // Kept wide since the squares, several packs would spill.
      const Pack narrow = kPacks > 2 ? pinned(sums[i]) : sums[i];
      if (s.has(i)) store_pack(e.out + s.at(i), normalised<Math>(e, narrow, weights[i], factors));
    }
    return true;
  }

  // Has one copy of its code for all packs, which take the first place in turn. A visit gets the weights or the bias.
  template <class Visit>
  DEVICE void for_each_spot(Pack (&sums)[kPacks], Pack (&weights)[kPacks], Visit visit) const {
#pragma unroll 1
    for (u32 i = 0; i < kPacks; i++) {
      const Spot spot = Spot::at(e, row(), column(i));
      if (segment(i) < e.segments)
        visit(i, spot, kHoldsWeights && e.weight ? weights[0] : load_operand<kAligned>(e, spot));
      rotate(sums);
      if (kHoldsWeights) rotate(weights);
    }
  }

  DEVICE bool finish_any(char* output, RowPartials& shared, bool arrived, Pack (&sums)[kPacks],
                         Pack (&weights)[kPacks]) const {
    if (e.weight) {
      for_each_spot(sums, weights, [&](u32 i, const Spot&, Pack operand) {
        post(shared, i, arrived, measure<Math>(e, sums[0], operand));
      });
    }
    Partial pair;
    if (!gather(shared, arrived, pair)) return false;
    RowFactors factors = {};
    if (e.weight) factors = factors_of<Math>(e, pair.across_lanes(e));
    for_each_spot(sums, weights, [&](u32, const Spot& spot, Pack operand) {
      finish_spot<Math, kAligned>(e, output, spot, sums[0], operand, factors);
    });
    return true;
  }

  static DEVICE void rotate(Pack (&packs)[kPacks]) {
#pragma unroll
    for (u32 w = 0; w < 4; w++) {  // whole packs would go through AMD's stack
      const u32 first = packs[0].word[w];
#pragma unroll
      for (u32 i = 1; i < kPacks; i++) packs[i - 1].word[w] = packs[i].word[w];
      packs[kPacks - 1].word[w] = first;
    }
  }
};

template <class Math, bool kAligned, u32 kPacks, class Thread>
DEVICE bool one_shot_rows(const Thread& thread, const InlineRowsArgs& args, RowPartials& partials) {
  // Registers hold the lines of eight ranks for only one pack at a time.
  constexpr u32 kTogether = Thread::kPeers > 3 ? 1 : kPacks;
  constexpr bool kWeightsFirst = Thread::kPeers * kPacks <= 4;
  RowShare<Math, kPacks, kAligned> pushed = {args, thread.block}, share = {args, thread.block};
  bool alive = true;
#pragma unroll 1
  do {
    alive = thread.template push<kPacks>(pushed.stride());
  } while (pushed.next_turn(), alive && pushed.has_turn());
  if (alive) thread.sign();

#pragma unroll 1
  do {
    const Stride s = share.stride();
    Pack sums[kPacks] = {}, weights[kPacks];
    if (kWeightsFirst) share.load_weights(s, weights);
#pragma unroll
    for (u32 i = 0; i < kPacks; i += kTogether)
      alive =
          alive && thread.template sum<kTogether, false>({s.at(i), s.step, s.end}, args.epilogue.residual, sums + i);
    if (!kWeightsFirst) share.load_weights(s, weights);
    if (alive) thread.template clear<kPacks>(thread.terms_at(), s, false);
#pragma unroll
    for (u32 i = 0; i < kPacks; i++) sums[i] = s.has(i) ? sums[i] : Pack{};
    if (!share.finish(thread.args.call.buffer[kOutput], partials, s, alive, sums, weights)) return false;
  } while (share.next_turn(), share.has_turn());
  return true;
}

// The owner of a position. Counting is quicker than dividing.
DEVICE u32 owner_of(u32 at, u32 chunk_bytes) {
  u32 owner = 0;
#pragma unroll
  for (u32 step = kMaxInlineRanks / 2; step > 0; step /= 2) owner += at >= (owner + step) * chunk_bytes ? step : 0;
  return owner;
}

// The second shot. Every thread of the block must call it, with what the first returned.
template <class Math, bool kAligned, u32 kPacks>
DEVICE bool collect_rows(const InlineRowsArgs& args, BlockState& block, RowPartials& partials, bool alive) {
  const InlineBase<kMaxInlineRanks> thread = {args.plain, block};
  const u32 chunk_bytes = u32(args.plain.call.chunk_bytes), rank = args.plain.call.comm.rank;
#pragma unroll 1
  for (RowShare<Math, kPacks, kAligned> share = {args, block}; share.has_turn(); share.next_turn()) {
    const Stride s = share.stride();
    u32 places[kPacks];  // in the owner's slots, with its place in the argument in the low bits
#pragma unroll
    for (u32 i = 0; i < kPacks; i++) {
      const u32 owner = owner_of(s.at(i), chunk_bytes);
      places[i] = pinned(thread.slot_at(kResultSlot) + s.at(i) - owner * chunk_bytes +
                         (owner == rank ? kSelf : owner - (owner > rank)));
    }
    auto line_at = [&](u32 i) { return args.plain.from[places[i] % kPackBytes] + (places[i] & -kPackBytes); };
    Pack sums[kPacks] = {}, weights[kPacks] = {};
    if (share.kHoldsWeights) share.load_weights(s, weights);
    s.for_each<kPacks>([&](u32 i) { sums[i] = load_flagged(line_at(i)); });
    alive = alive && thread.await([&] {
      u32 late = kOnTime;
      s.for_each<kPacks>([&](u32 i) {
        if (is_missing(sums[i])) sums[i] = load_flagged(line_at(i)), late = s.at(i);
      });
      return late == kOnTime ? late : owner_of(late, chunk_bytes);
    });
    s.for_each<kPacks>([&](u32 i) { sums[i] = inverted(sums[i]), store_flagged(line_at(i), {}); });
    if (!share.finish(args.plain.call.buffer[kOutput], partials, s, alive, sums, weights)) return false;
  }
  return alive;
}

template <class Math, bool kChunked, bool kAligned, u32 kRanks, u32 kFewest = kRanks / 2 + 1, class Layout>
DEVICE bool exchange_rows(const InlineRowsArgs& args, BlockState& block, RowPartials& partials, Layout layout) {
  const Epilogue& e = args.epilogue;
  const FlaglessThread<Math, kChunked, Layout, kRanks, kFewest> thread = {{args.plain, block}, layout};
  if constexpr (kChunked) {
    auto keep = [&](u32 at, Pack sum) {
      store_flagged(args.plain.to[kSelf] + (thread.slot_at(kResultSlot) + at), line_of(sum));
    };
    if (kAligned && kRanks == 2 && args.plain.wide) return thread.template reduce<2, false>(e.residual, keep);
    return thread.template reduce<1, false>(e.residual, keep);
  } else {
    if constexpr (kAligned) {
      if (e.segments <= e.row_warps) return one_shot_rows<Math, true, 1>(thread, args, partials);
    }
    return one_shot_rows<Math, kAligned, kOneShotRowPacks>(thread, args, partials);
  }
}

// Not a lambda, which at this length would not be inlined. It serves from kFewest to kRanks ranks.
template <class Math, bool kChunked, bool kAligned, u32 kFewest, u32 kRanks>
struct RowsExchange {
  const InlineRowsArgs& args;
  RowPartials& partials;

  DEVICE bool first_shot(BlockState& block) const {
    const Epilogue& e = args.epilogue;
    const Contiguous<true> rows = {e.padded_bytes};
    const u32 size = args.plain.call.comm.size;
    if constexpr (!kAligned) {
      return exchange_rows<Math, kChunked, false, kRanks, kFewest>(args, block, partials, PaddedRows{e});
    } else if constexpr (kFewest > 4) {
      return exchange_rows<Math, kChunked, true, 8>(args, block, partials, rows);
    } else {
      if (size <= 2) return exchange_rows<Math, kChunked, true, 2>(args, block, partials, rows);
      if constexpr (kRanks > 4) {
        if (size > 4) return exchange_rows<Math, kChunked, true, 8>(args, block, partials, rows);
      }
      return exchange_rows<Math, kChunked, true, 4>(args, block, partials, rows);
    }
  }

  DEVICE bool operator()(BlockState& block) const {
    const Epilogue& e = args.epilogue;
    const bool alive = first_shot(block);
    if constexpr (kChunked && kAligned) {
      if (e.segments <= e.row_warps) return collect_rows<Math, true, 1>(args, block, partials, alive);
      if (e.segments <= 2 * e.row_warps) return collect_rows<Math, true, 2>(args, block, partials, alive);
    }
    if constexpr (kChunked) return collect_rows<Math, kAligned, kTwoShotRowPacks>(args, block, partials, alive);
    return alive;
  }
};

template <class Math, InlineForm kForm, bool kAligned, u32 kFewest, u32 kRanks>
DEVICE void run_rows(const InlineRowsArgs& args, RowPartials& partials) {
  keep_apart(2 * kRanks + kAligned);
  run_inline_call<kForm>(args.plain, RowsExchange<Math, kForm == kTwoShot, kAligned, kFewest, kRanks>{args, partials});
}

// Unaligned buffers have one copy of the code for any number of ranks.
template <class Math, InlineForm kForm>
DEVICE void run_inline_rows(const InlineRowsArgs& args, RowPartials& partials) {
  if (args.epilogue.unaligned) return run_rows<Math, kForm, false, 2, 8>(args, partials);
  if constexpr (kForm == kTwoShot) {
    run_rows<Math, kForm, true, 2, 8>(args, partials);
  } else {
    args.plain.call.comm.size <= 4 ? run_rows<Math, kForm, true, 2, 4>(args, partials)
                                   : run_rows<Math, kForm, true, 5, 8>(args, partials);
  }
}
