// The rounds of the two-shot kernel with an epilogue. Chunks and slices are whole rows.
//
// An owner adds the residual to its sums, and leaves each segment's partial sum behind them in its slot. Whoever
// fetches a row can then normalise it on the way, with no barrier, and only the sums cross the links. If all inputs are
// registered, owners read them where they are, and nothing is pushed.
#pragma once
#include "epilogue.cuh"
#include "two_shot.cuh"

template <class Math>
struct RowRounds {
  const Epilogue& e;
  bool pulls = false, unaligned_terms = e.unaligned != 0;

  // Follows a swap of locations in which every rank offered its input.
  DEVICE void pull(const Comm& comm, const Buffers& buffers) {
    pulls = true;
    unaligned_terms |=
        sync_block_any(threadIdx.x < comm.size && u64(buffers.at[kInput][threadIdx.x]) % kPackBytes != 0);
    if (blockIdx.x == 0 && keeps_books()) add_local(&comm.blocks[0].direct, u64(1));
  }

  DEVICE u32 first_round() const { return pulls; }

  // The index of a row's first partial sum is even, so that a lane can load two.
  DEVICE char* partial_at(const Collective& call, char* results, u32 row, u32 segment) const {
    const u32 index = row * ((e.segments + 1) & ~1u) + segment;
    return results + ((call.slice_bytes + kPackBytes - 1) & ~(kPackBytes - 1)) + index * u32(sizeof(Partial));
  }

  DEVICE u32 first_row(u32 owner, u32 slice) const {
    return owner * e.chunk_rows + (blockIdx.x + slice * gridDim.x) * e.slice_rows;
  }

  DEVICE u32 rows_in(u32 owner, u32 slice) const {
    return within(first_row(owner, slice), e.slice_rows, smaller(u64(owner + 1) * e.chunk_rows, u64(e.rows)));
  }

  // A warp sums kSegments at a time. With several, all of their terms fit in registers together.
  template <u32 kTerms, u32 kSegments, bool kAligned>
  DEVICE void sum(const Collective& call, const TwoShotState& state, u32 slice) const {
    const Comm& comm = call.comm;
    char* results = slot(comm, state.session.links[comm.rank].results, slice % kResultSlots);
    const u32 first = first_row(comm.rank, slice), tiles = (e.segments + kSegments - 1) / kSegments;
    const u32 items = rows_in(comm.rank, slice) * tiles;
#pragma unroll 1
    for (u32 item = threadIdx.x / kWarp; item < items; item += blockDim.x / kWarp) {
      const u32 row = item / tiles, segment = (item - row * tiles) * kSegments;
      auto spot = [&](u32 i) { return Spot::in(e, first + row, segment + i); };
      const u32 at = row * e.row_bytes + spot(0).column;
      Pack residuals[kSegments], sums[kSegments];
#pragma unroll
      for (u32 i = 0; i < kSegments; i++)
        residuals[i] = load_spot<kAligned>(e.residual + spot(i).offset, e.residual ? spot(i).bytes : 0);
      Math math(Arithmetic{});
      u32 from = 0;
#pragma unroll 1
      do {
        Pack terms[kTerms][kSegments];
#pragma unroll
        for (u32 t = 0; t < kTerms; t++) {
          const bool exists = from + t < comm.size;
          const char* term = state.table.operands[exists ? from + t : 0].at + at;
#pragma unroll
          for (u32 i = 0; i < kSegments; i++)
            terms[t][i] = load_spot<kAligned>(term + i * kSegmentBytes, exists ? spot(i).bytes : 0);
        }
#pragma unroll
        for (u32 i = 0; i < kSegments; i++) {
          if (i > 0) math = Math(Arithmetic{});
#pragma unroll
          for (u32 t = 0; t < kTerms; t++) {
            if (from + t < comm.size) math.add(terms[t][i], false);
          }
          if (kSegments == 1 && from + kTerms < comm.size) break;
          if (e.residual) math.add(residuals[i], false);
          sums[i] = math.finish_simply(0);
        }
      } while (kSegments == 1 && (from += kTerms) < comm.size);
#pragma unroll
      for (u32 i = 0; i < kSegments; i++) {
        store_spot<kAligned>(results + at + i * kSegmentBytes, sums[i], spot(i).bytes);
        if (!e.weight || segment + i >= e.segments) continue;
        const Partial partial = measure<Math, kAligned>(e, spot(i), sums[i]);
        if (lane() == 0)
          *(u64*)partial_at(call, results, row, segment + i) = as_bits(partial.squares) | u64(partial.peak) << 32;
      }
    }
  }

  // Fetches a slice of every owner's sums, this rank's too.
  template <u32 kSegments, bool kAligned>
  DEVICE void finish(const Collective& call, const TwoShotState& state, u32 slice) const {
    const Comm& comm = call.comm;
    const u32 tiles = (e.segments + kSegments - 1) / kSegments, items = rows_in(0, slice) * tiles * comm.size;
#pragma unroll 1
    for (u32 item = threadIdx.x / kWarp; item < items; item += blockDim.x / kWarp) {
      // Each rank starts with another peer, which spreads the load over the links.
      const u32 tile = item / comm.size, owner = (item + comm.rank) % comm.size;
      const u32 row = tile / tiles, segment = (tile - row * tiles) * kSegments;
      if (row >= rows_in(owner, slice)) continue;
      char* results = slot(comm, state.session.links[owner].results, slice % kResultSlots);
      auto spot = [&, first = first_row(owner, slice)](u32 i) { return Spot::in(e, first + row, segment + i); };
      const bool has_partials = e.weight && 2 * lane() < e.segments;
      const Pack pair = has_partials ? load_pack(partial_at(call, results, row, 2 * lane())) : Pack{};
      Pack sums[kSegments], operands[kSegments];
#pragma unroll
      for (u32 i = 0; i < kSegments; i++) {
        sums[i] = load_spot<kAligned>(results + row * e.row_bytes + spot(i).column, spot(i).bytes);
        operands[i] = load_operand<kAligned>(e, spot(i));
      }
      const Partial even = {as_float(pair.word[0]), pair.word[1]}, odd = {as_float(pair.word[2]), pair.word[3]};
      const RowFactors factors = e.weight ? factors_of<Math>(e, add_run(e, even, odd, e.segments)) : RowFactors{};
#pragma unroll
      for (u32 i = 0; i < kSegments; i++)
        finish_spot<Math, kAligned>(e, call.buffer[kOutput], spot(i), sums[i], operands[i], factors);
    }
  }

  DEVICE void aim(const Collective& call, const OneHost& route, TwoShotState& state, u32 round) const {
    const u32 r = threadIdx.x;
    if (pulls)
      state.table.operands[r].at = state.buffers.at[kInput][r] + route.offset(kInput, round - 1, call.comm.rank);
  }

  DEVICE void move(const Collective& call, const OneHost& route, TwoShotState& state, u32 round, bool) const {
    const u32 size = call.comm.size;
    if (!pulls && round < route.count)
      make_moves<Math>(state.table, 1, batch_of(size - 1, 0), call.slice_bytes, e.unaligned);
    if (round - 1 < route.count) {
      unaligned_terms ? sum<1, 1, false>(call, state, round - 1)
      : size <= 2     ? sum<2, 2, true>(call, state, round - 1)
      : size <= 4     ? sum<4, 2, true>(call, state, round - 1)
                      : sum<8, 1, true>(call, state, round - 1);
    }
    if (round >= 2) e.unaligned ? finish<1, false>(call, state, round - 2) : finish<4, true>(call, state, round - 2);
  }
};
