// The two-shot all-reduce, which is the fused form of dda-tree. Thread r of each block looks after rank r.
//
// Staged, round i pushes slice i of each peer's chunk to that peer, reduces slice i-1 of this rank's
// chunk, and fetches the peers' results for slice i-2, all between two barriers. One header a round
// says that the round is over, so two slots are enough and they stay in the second-level cache.
// When all buffers are registered, a rank reduces its chunk from all inputs into all outputs instead.
#pragma once
#include "direct.cuh"

struct TwoShotState {
  Session session;
  Moves table;
  Batch batches[2];  // the reduction, and the copies
  Buffers buffers;
};

// Move 0 is the reduction. A push to each peer and a fetch from each follow.
DEVICE void prepare_round(const Collective& call, TwoShotState& state, u32 round, u32 count) {
  const Comm& comm = call.comm;
  const u32 r = threadIdx.x, size = comm.size;
  Link& link = state.session.links[r];
  Operand* operands = state.table.operands;
  // Before its first slice, a stage's index wraps to a huge number.
  auto start = [&](u32 index) { return u64(blockIdx.x + index * gridDim.x) * call.slice_bytes; };
  auto bytes = [&](u32 owner, u32 index) {
    return index < count ? in_chunk(call, owner, start(index), call.slice_bytes) : 0;
  };
  auto in = [&](u32 place, u32 index) { return call.buffer[place] + r * call.chunk_bytes + start(index); };

  const u32 reduced = bytes(comm.rank, round - 1);
  if (r == comm.rank) {
    state.table.moves[0] = {reduced, 0, u8(size), 2, 1};
    operands[r] = {in(kInput, round - 1), kInput};
    operands[size] = {slot(comm, link.results, (round - 1) % kResultSlots), kWire};
    operands[size + 1] = {in(kOutput, round - 1), kOutput};
    return;
  }
  // Each rank starts with another peer, which spreads the load over the links.
  const u32 order = r > comm.rank ? r - comm.rank : r + size - comm.rank, first = size + 2 + 4 * r;
  const u32 pushed = bytes(r, round);
  state.table.moves[order] = {pushed, u16(first), 1, 1, 0};
  state.table.moves[size - 1 + order] = {bytes(r, round - 2), u16(first + 2), 1, 1, 0};
  operands[r] = {slot(comm, link.in_slots, (round - 1) % 2), kWire};
  operands[first] = {in(kInput, round), kInput};
  operands[first + 1] = {slot(comm, link.out_slots, round % 2), kWire};
  operands[first + 2] = {slot(comm, link.results, round % kResultSlots), kWire};
  operands[first + 3] = {in(kOutput, round - 2), kOutput};
  link.bytes_sent += pushed + reduced;
}

// False if it was aborted.
template <class Math>
DEVICE bool run_staged(const Collective& call, TwoShotState& state, bool has_swapped) {
  const Comm& comm = call.comm;
  Session& s = state.session;
  // The rounds pace themselves, but earlier calls may have left messages in the slots. Peers whose locations have come
  // have finished those calls. A rank with private buffers knows that the call is staged, and reads their first headers
  // later.
  if (!has_swapped) {
    if (sync_block_any(serves_peer(comm) && !await_room(comm, s, threadIdx.x, 0))) return false;
    if (serves_peer(comm)) post_header(s.links[threadIdx.x], s.links[threadIdx.x].sent++, message_signature(call, s));
  }

  const u32 count = (call.slices - blockIdx.x + gridDim.x - 1) / gridDim.x;
  const bool unaligned = (u64(call.buffer[kInput]) | u64(call.buffer[kOutput])) % kPackBytes != 0;
#pragma unroll 1
  for (u32 round = 0; round < count + 2; round++) {  // the last two drain the pipeline
    if (threadIdx.x < comm.size) {
      prepare_round(call, state, round, count);
      u32 headers = !serves_peer(comm) || round == 0 ? 0 : round == 1 && !has_swapped ? 2 : 1;
#pragma unroll 1
      for (; headers > 0; headers--)
        await_message(comm, s, threadIdx.x, message_signature(call, s), headers == 2 ? kOffersBuffers : 0);
    }
    if (sync_block_any(serves_peer(comm) && s.failed)) return false;
#pragma unroll 1
    for (u32 batch = 0; batch < 2; batch++) {
      const u32 longest = batch == 0 ? state.table.moves[0].bytes : round == count && count == 1 ? 0 : call.slice_bytes;
      make_moves<Math>(state.table, batch, state.batches[batch], longest, unaligned);
    }
    sync_block();  // the round's data is complete before the header says so
    if (serves_peer(comm)) {
      Link& link = s.links[threadIdx.x];
      round <= count ? publish(link, link.sent++, message_signature(call, s)) : release(link, link.received);
    }
  }
  return true;
}

template <class Math>
DEVICE void run_two_shot(const TwoShotArgs& args, TwoShotState& state) {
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
  const Direct direct = offers
                            ? run_direct<Math>(call, args.buffers, kAllReducePattern, 0, s, state.table, state.buffers)
                            : Direct::kStaged;
  if (direct == Direct::kFailed || (direct == Direct::kStaged && !run_staged<Math>(call, state, offers))) return;
  record_end(comm, s.number);
  close_links(comm, s);
}
