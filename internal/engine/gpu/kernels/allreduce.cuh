// The fused form of the dda-tree all-reduce. Thread r of each block looks after rank r.
//
// Staged, round i pushes piece i of each peer's slice to that peer, reduces piece i-1 of this rank's
// slice, and fetches the peers' results for piece i-2, all between two barriers. One header a round
// says that the round is over, so two slots are enough and they stay in the second-level cache.
// When all buffers are in windows, a rank reduces its slice from all inputs into all outputs instead.
#pragma once
#include "windows.cuh"

struct AllReduceState {
  Session session;
  Moves table;
  Batch batches[2];  // the reduction, and the copies
  Buffers buffers;
};

// The bytes of [from, from + most) in a rank's slice that exist.
DEVICE u32 in_slice(const Collective& call, u32 owner, u64 from, u32 most) {
  const u64 start = owner * call.chunk_bytes;
  return within(start + from, most, smaller(start + call.chunk_bytes, call.part_bytes));
}

// Move 0 is the reduction. A push to each peer and a fetch from each follow.
DEVICE void prepare_round(const Collective& call, AllReduceState& state, u32 round, u32 turns) {
  const Comm& comm = call.comm;
  const u32 r = threadIdx.x, size = comm.size;
  Link& link = state.session.links[r];
  Operand* operands = state.table.operands;
  // Before its first piece, a stage's turn wraps to a huge number.
  auto start = [&](u32 turn) { return u64(blockIdx.x + turn * gridDim.x) * call.piece_bytes; };
  auto bytes = [&](u32 owner, u32 turn) {
    return turn < turns ? in_slice(call, owner, start(turn), call.piece_bytes) : 0;
  };
  auto in = [&](u32 place, u32 turn) { return call.buffer[place] + r * call.chunk_bytes + start(turn); };

  const u32 reduced = bytes(comm.rank, round - 1);
  if (r == comm.rank) {
    state.table.moves[0] = {reduced, 0, u8(size), 2, 1};
    operands[r].at = in(kInput, round - 1);
    operands[size].at = slot(comm, link.in, (round - 1) % 2);
    operands[size + 1].at = in(kOutput, round - 1);
    return;
  }
  // Each rank starts with another peer, which spreads the load over the links.
  const u32 order = r > comm.rank ? r - comm.rank : r + size - comm.rank, first = size + 2 + 4 * r;
  const u32 pushed = bytes(r, round);
  state.table.moves[order] = {pushed, u16(first), 1, 1, 0};
  state.table.moves[size - 1 + order] = {bytes(r, round - 2), u16(first + 2), 1, 1, 0};
  operands[r].at = slot(comm, link.in, (round - 1) % 2);
  operands[first].at = in(kInput, round);
  operands[first + 1].at = slot(comm, link.out, round % 2);
  operands[first + 2].at = slot(comm, link.theirs, round % 2);
  operands[first + 3].at = in(kOutput, round - 2);
  link.bytes_sent += pushed + reduced;
}

DEVICE u64 prepare_direct_span(const Collective& call, AllReduceState& state, u64 from) {
  const Comm& comm = call.comm;
  const u32 r = threadIdx.x, bytes = in_slice(call, comm.rank, from, kDirectSpan);
  const u64 start = comm.rank * call.chunk_bytes + from;
  char* source = state.table.operands[r].at = state.buffers.at[kInput][r] + start;
  char* target = state.table.operands[comm.size + r].at = state.buffers.at[kOutput][r] + start;
  if (r == comm.rank) state.table.moves[0] = {bytes, 0, u8(comm.size), u8(comm.size), 1};
  if (r != comm.rank && blockIdx.x == 0)
    state.session.links[r].bytes_sent += bytes + in_slice(call, r, from, kDirectSpan);
  return u64(source) | u64(target);
}

// False if it was aborted.
template <class Math>
DEVICE bool run_staged(const Collective& call, AllReduceState& state, bool has_met) {
  const Comm& comm = call.comm;
  Session& s = state.session;
  // The rounds pace themselves, but earlier calls may have left messages in the slots. Peers that have been met have
  // finished those calls. A rank with private buffers knows that the call is staged, and reads their first headers
  // later.
  if (!has_met) {
    if (sync_block_any(serves_peer(comm) && !await_room(comm, s, threadIdx.x, 0))) return false;
    if (serves_peer(comm)) post_header(s.links[threadIdx.x], s.links[threadIdx.x].sent++, message_signature(call, s));
  }

  const u32 turns = (call.pieces - blockIdx.x + gridDim.x - 1) / gridDim.x;
  const bool ragged = (u64(call.buffer[kInput]) | u64(call.buffer[kOutput])) % kPackBytes != 0;
#pragma unroll 1
  for (u32 round = 0; round < turns + 2; round++) {  // the last two drain the pipeline
    if (threadIdx.x < comm.size) {
      prepare_round(call, state, round, turns);
      u32 headers = !serves_peer(comm) || round == 0 ? 0 : round == 1 && !has_met ? 2 : 1;
#pragma unroll 1
      for (; headers > 0; headers--)
        await_message(comm, s, threadIdx.x, message_signature(call, s), headers == 2 ? kInWindows : 0);
    }
    if (sync_block_any(serves_peer(comm) && s.failed)) return false;
#pragma unroll 1
    for (u32 batch = 0; batch < 2; batch++) {
      const u32 longest = batch == 0 ? state.table.moves[0].bytes : round == turns && turns == 1 ? 0 : call.piece_bytes;
      make_moves<Math>(state.table, batch, state.batches[batch], longest, ragged);
    }
    sync_block();  // the round's data is complete before the header says so
    if (serves_peer(comm)) {
      Link& link = s.links[threadIdx.x];
      round <= turns ? publish(link, link.sent++, message_signature(call, s)) : release(link, link.received);
    }
  }
  return true;
}

template <class Math>
DEVICE void run_allreduce(const AllReduceArgs& args, AllReduceState& state) {
  const Collective& call = args.call;
  const Comm& comm = call.comm;
  Session& s = state.session;
  if (threadIdx.x == kWarp) {
    state.table.arithmetic = {call.type, call.op, call.divisor, 0, {}};
    state.batches[0] = batch_of(1, comm.size);
    state.batches[1] = batch_of(2 * comm.size - 2, 0);
  }
  check_reach(comm, args.reach, state.buffers);
  if (sync_block_any(!open_collective(call, s))) return;
  count_call(comm, s.number);

  const bool meets = state.buffers.in_windows();
  const Meeting meeting = meets ? meet_in_windows(call, args.reach, s, state.buffers) : Meeting::kOutOfReach;
  if (meeting == Meeting::kFailed) return;
  auto prepare = [&](u64 from) { return prepare_direct_span(call, state, from); };
  const bool complete = meeting == Meeting::kInReach ? move_in_windows<Math>(call, args.reach, s, state.buffers,
                                                                             state.table, state.batches[0], prepare)
                                                     : run_staged<Math>(call, state, meets);
  if (!complete) return;
  record_end(comm, s.number);
  close_links(comm, s);
}
