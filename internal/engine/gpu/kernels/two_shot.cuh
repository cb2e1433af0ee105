// The two-shot all-reduce, for calls that do more with a sum than exchange.cuh can: they pass it between hosts, or
// apply an epilogue to it. Thread r of each block looks after rank r.
//
// Staged, round i pushes slice i of each peer's chunk to that peer, reduces slice i-1 of this rank's
// chunk, and fetches the peers' results for slice i-2, all between two barriers. One header a round
// says that the round is over, so two slots are enough and they stay in the second-level cache.
//
// A Route says which piece of the buffers each stage works on. OneHost is here, and hosts.cu has the other.
// Rounds says what the stages do with it. PlainRounds is here, and epilogue_two_shot.cuh has the other.
#pragma once
#include "direct.cuh"

struct TwoShotState {
  Session session;
  Moves table;
  Batch batches[2];  // the reduction, and the copies
  Buffers buffers;
};

// A block takes every n-th slice of each chunk, and what it has summed is the result.
struct OneHost {
  // The operands before the ranks' terms, and the moves before the pushes.
  static constexpr u32 kFarTerms = 0, kOwnMoves = 1;
  const Collective& call;
  u32 count;

  // Before its first slice, a stage's index wraps to a huge number.
  DEVICE u32 to_sum(u32 index) const { return index; }
  DEVICE u32 to_spread(u32 index) const { return index; }
  DEVICE u64 start(u32 index) const { return u64(blockIdx.x + index * gridDim.x) * call.slice_bytes; }
  DEVICE u64 offset(u32, u32 index, u32 owner) const { return owner * call.chunk_bytes + start(index); }
  DEVICE u32 bytes(u32 index, u32 owner) const {
    return index < count ? in_chunk(call, owner, start(index), call.slice_bytes) : 0;
  }

  DEVICE bool direct() const { return false; }
  DEVICE bool spreads() const { return true; }
  DEVICE u32 result_targets_at(u32) const { return call.comm.size; }
  DEVICE u32 copies_at() const { return call.comm.size + 2; }
  DEVICE u32 longest_copy(u32 round) const { return round == count && count == 1 ? 0 : call.slice_bytes; }
  DEVICE void describe_own_moves(Moves& table, u32 summed, u32) const {
    table.moves[0] = {bytes(summed, call.comm.rank), 0, u8(call.comm.size), 2, 1};
  }

  DEVICE bool serves_rail() const { return false; }
  DEVICE void prepare_rail(u32) const {}
  DEVICE void post_rail() const {}
};

// Move 0 is the reduction. A push to each peer and a fetch from each come last.
template <class Route>
DEVICE void prepare_round(const Collective& call, const Route& route, TwoShotState& state, u32 round) {
  const Comm& comm = call.comm;
  const u32 r = threadIdx.x, size = comm.size;
  // Each rank starts with another peer, which spreads the load over the links.
  const u32 order = r >= comm.rank ? r - comm.rank : r + size - comm.rank;
  Link& link = state.session.links[r];
  const auto summed = route.to_sum(round - 1), spread = route.to_spread(round - 1);
  Operand *operands = state.table.operands, &term = operands[Route::kFarTerms + r];
  Operand* targets = operands + route.result_targets_at(summed);
  if (order == 0) route.describe_own_moves(state.table, summed, spread);
  const u32 given = route.spreads() ? route.bytes(spread, comm.rank) : 0;

  if (route.direct()) {
    term = {state.buffers.at[kInput][r] + route.offset(kInput, summed, comm.rank), kInput};
    if (order == 0 || route.spreads())
      targets[order] = {state.buffers.at[kOutput][r] + route.offset(kOutput, spread, comm.rank), kOutput};
    if (order != 0) link.bytes_sent += route.bytes(summed, r) + given;
    return;
  }
  if (order == 0) {
    term = {call.buffer[kInput] + route.offset(kInput, summed, r), kInput};
    if (route.spreads()) *targets++ = {slot(comm, link.results, (round - 1) % kResultSlots), kWire};
    *targets = {call.buffer[kOutput] + route.offset(kOutput, spread, r), kOutput};
    return;
  }
  const auto pushed = route.to_sum(round), fetched = route.to_spread(round - 2);
  const u32 first = route.copies_at() + 4 * r, move = Route::kOwnMoves + order - 1, sent = route.bytes(pushed, r);
  state.table.moves[move] = {sent, u16(first), 1, 1, 0};
  state.table.moves[size - 1 + move] = {route.spreads() ? route.bytes(fetched, r) : 0, u16(first + 2), 1, 1, 0};
  term = {slot(comm, link.in_slots, (round - 1) % 2), kWire};
  operands[first] = {call.buffer[kInput] + route.offset(kInput, pushed, r), kInput};
  operands[first + 1] = {slot(comm, link.out_slots, round % 2), kWire};
  operands[first + 2] = {slot(comm, link.results, round % kResultSlots), kWire};
  operands[first + 3] = {call.buffer[kOutput] + route.offset(kOutput, fetched, r), kOutput};
  link.bytes_sent += sent + given;
}

template <class Math>
struct PlainRounds {
  DEVICE u32 first_round() const { return 0; }

  // Follows prepare_round, on the same threads.
  template <class Route>
  DEVICE void aim(const Collective&, const Route&, TwoShotState&, u32) const {}

  template <class Route>
  DEVICE void move(const Collective&, const Route& route, TwoShotState& state, u32 round, bool unaligned) const {
#pragma unroll 1
    for (u32 batch = 0; batch < 2; batch++) {
      const u32 longest = batch == 0 ? state.table.moves[0].bytes : route.longest_copy(round);
      make_moves<Math>(state.table, batch, state.batches[batch], longest, unaligned);
    }
  }
};

// False if it was aborted.
template <class Math, class Route, class Rounds = PlainRounds<Math>>
DEVICE bool run_rounds(const Collective& call, const Route& route, TwoShotState& state, bool has_swapped,
                       bool unaligned, const Rounds& rounds = {}) {
  const Comm& comm = call.comm;
  Session& s = state.session;
  // The rounds pace themselves, but earlier calls may have left messages in the slots. Peers whose locations have come
  // have finished those calls. A rank with private buffers knows that the call is staged, and reads their first headers
  // later.
  if (!has_swapped) {
    if (sync_block_any(serves_peer(comm) && !await_room(comm, s, threadIdx.x, 0))) return false;
    if (serves_peer(comm)) post_header(s.links[threadIdx.x], s.links[threadIdx.x].sent++, message_signature(call, s));
  }

#pragma unroll 1
  for (u32 round = rounds.first_round(); round < route.count + 2; round++) {  // the last two drain the pipeline
    if (threadIdx.x < comm.size) {
      prepare_round(call, route, state, round);
      rounds.aim(call, route, state, round);
      const bool awaits = serves_peer(comm) && !route.direct() && round != rounds.first_round();
      u32 headers = !awaits ? 0 : round == 1 && !has_swapped ? 2 : 1;
#pragma unroll 1
      for (; headers > 0; headers--)
        await_message(comm, s, threadIdx.x, message_signature(call, s), headers == 2 ? kOffersBuffers : 0);
    }
    if (route.serves_rail()) route.prepare_rail(round);
    if (sync_block_any((serves_peer(comm) || route.serves_rail()) && s.failed)) return false;
    if (round == route.count + 1 && Route::kFarTerms == 0) admit_next_kernel();  // ranks on other hosts may be late
    rounds.move(call, route, state, round, unaligned);
    sync_block();  // the round's data is complete before the header says so
    if (serves_peer(comm) && !route.direct()) {
      Link& link = s.links[threadIdx.x];
      round <= route.count ? publish(link, link.sent++, message_signature(call, s)) : release(link, link.received);
    }
    if (route.serves_rail()) route.post_rail();
  }
  return true;
}

template <class Math, class Rounds>
DEVICE bool run_staged(const Collective& call, TwoShotState& state, bool has_swapped, const Rounds& rounds) {
  const OneHost route = {call, (call.slices - blockIdx.x + gridDim.x - 1) / gridDim.x};
  const bool unaligned = (u64(call.buffer[kInput]) | u64(call.buffer[kOutput])) % kPackBytes != 0;
  return run_rounds<Math>(call, route, state, has_swapped, unaligned, rounds);
}

// A call on registered buffers keeps its rounds, and only reads the inputs where they are.
template <class Math, class Rounds>
DEVICE void run_two_shot(const TwoShotArgs& args, TwoShotState& state, Rounds rounds) {
  const Collective& call = args.call;
  const Comm& comm = call.comm;
  Session& s = state.session;
  if (threadIdx.x == kWarp) {
    state.table.arithmetic = {call.type, call.op, call.divisor, 0, {}};
    state.batches[0] = batch_of(1, comm.size);
    state.batches[1] = batch_of(2 * comm.size - 2, 0);
  }
  if (sync_block_any(!open_collective(call, s))) return;
  begin_collective(comm, s);

  const bool offers = is_registered(args.buffers);
  const Direct direct = offers ? swap_locations(call, args.buffers, threadIdx.x, s, state.buffers) : Direct::kStaged;
  if (direct == Direct::kPossible) rounds.pull(comm, state.buffers);
  if (direct == Direct::kFailed || !run_staged<Math>(call, state, offers, rounds)) return;
  record_end(comm, s.number);
  close_links(comm, s);
}
