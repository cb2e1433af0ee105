// The fused form of the dda-tree all-reduce. Thread r of each block looks after rank r.
//
// Staged, round i pushes piece i of each peer's slice to that peer, reduces piece i-1 of this rank's
// slice, and fetches the peers' results for piece i-2, all between two barriers. One header a round
// says that the round is over, so two slots are enough and they stay in the second-level cache.
// When all buffers are in windows, a rank reduces its slice from all inputs into all outputs instead.
#pragma once
#include "link.cuh"
#include "moves.cuh"

struct AllReduceState {
  Session session;
  Moves table;
  Batch batches[2];   // the reduction, and the copies
  bool reachable[2];  // by place
};

DEVICE bool serves_peer(const Comm& comm) { return threadIdx.x < comm.size && threadIdx.x != comm.rank; }

DEVICE u64 message_signature(const Collective& call, const Session& s) { return s.signature + call.part_bytes; }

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

// A block's first header says whether its rank's buffers are in windows, by flipping this bit of the
// signature. So ranks need not know what the others have registered, or had when they captured a graph.
constexpr u64 kInWindows = 1;

// The host may grant a loan while a kernel runs, and all blocks must see the same. So block 0 only marks the grant
// with its call's number, and later calls use it.
DEVICE bool is_reachable(const AllReduceArgs& args, u64 location, u64 number) {
  const u32 row = u32(location >> kOffsetBits);
  if (location == kPrivate || row < kMaxWindows) return location != kPrivate;
  u64* grant = &args.grants[row - kMaxWindows];
  const u64 seen = load_relaxed(grant), mark = number | 1ull << 63;
  if (seen == kGranted && blockIdx.x == 0) store_relaxed(grant, mark);
  return seen > kGranted && seen != mark;
}

// Swaps locations with every peer, and fills in the direct move. Returns whether it can be made.
DEVICE bool meet_in_windows(const AllReduceArgs& args, AllReduceState& state) {
  const Comm& comm = args.call.comm;
  Session& s = state.session;
  const u32 r = threadIdx.x;
  u64 location[2] = {args.location[kInput], args.location[kOutput]};
  if (serves_peer(comm)) {
    Link& link = s.links[r];
    const u64 signature = message_signature(args.call, s);
    store_flagged(link.out->headers[link.sent % kDepth].note, from_halves(location[kInput], location[kOutput]));
    publish(link, link.sent++, signature ^ kInWindows);
    const Header* in = &link.in->headers[link.received % kDepth];
    await_message(comm, s, r, signature, kInWindows);
    const Pack theirs = load_flagged(in->note);
    location[kInput] = (load_relaxed(&in->word[0]) ^ signature) & kInWindows ? half_of(theirs, 0) : kPrivate;
    location[kOutput] = half_of(theirs, 1);
  }
  if (sync_block_any(r < comm.size && location[kInput] == kPrivate)) return false;
  if (r < comm.size && !s.failed) {
#pragma unroll
    for (u32 place = kInput; place <= kOutput; place++) {
      char* base = args.windows[(location[place] >> kOffsetBits) * comm.size + r];
      state.table.operands[place * comm.size + r].at = base + (location[place] & ((1ull << kOffsetBits) - 1));
    }
  }
  return true;
}

// A move's length has 31 bits, so a direct round covers this much of the slice.
constexpr u32 kDirectSpan = 1u << 30;

// All blocks share the one move. Were each to take a range of its own, they would together keep more
// pages open than the GPU can translate.
DEVICE void prepare_direct_round(const Collective& call, AllReduceState& state, u32 round) {
  const Comm& comm = call.comm;
  const u32 r = threadIdx.x;
  const u64 from = u64(round) * kDirectSpan, advance = round == 0 ? comm.rank * call.chunk_bytes : kDirectSpan;
  const u32 bytes = in_slice(call, comm.rank, from, kDirectSpan);
  state.table.operands[r].at += advance;
  state.table.operands[comm.size + r].at += advance;
  if (r == comm.rank) state.table.moves[0] = {bytes, 0, u8(comm.size), u8(comm.size), 1};
  if (r != comm.rank && blockIdx.x == 0)
    state.session.links[r].bytes_sent += bytes + in_slice(call, r, from, kDirectSpan);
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
  if (const u32 place = threadIdx.x; place <= kOutput) {
    const u64 location = place == kInput ? args.location[kInput] : args.location[kOutput];
    state.reachable[place] = is_reachable(args, location, comm.blocks[blockIdx.x].calls + 1);
  }
  if (sync_block_any(!open_collective(call, s))) return;
  const bool in_windows = state.reachable[kInput] && state.reachable[kOutput];
  count_call(comm, s.number);
  // The rounds pace themselves, but earlier calls may have left messages in the slots.
  if (sync_block_any(serves_peer(comm) && !await_room(comm, s, threadIdx.x, 0))) return;

  // A rank with private buffers knows that the call is staged, and reads the peers' first headers later.
  if (!in_windows && serves_peer(comm)) {
    Link& link = s.links[threadIdx.x];
    post_header(link, link.sent++, message_signature(call, s));
  }
  const bool direct = in_windows && meet_in_windows(args, state);
  if (in_windows && sync_block_any(s.failed)) {
    // The caller is about to get its buffers back, so a peer that comes late must not find them offered.
    if (serves_peer(comm)) post_header(s.links[threadIdx.x], s.links[threadIdx.x].sent + kDepth - 1, 0);
    return;
  }
  // Direct, the last round only waits for the peers' stores. Staged, the last two drain the pipeline.
  const u32 turns =
      direct ? u32(call.chunk_bytes / kDirectSpan) : (call.pieces - blockIdx.x + gridDim.x - 1) / gridDim.x;
#pragma unroll 1
  for (u32 round = 0; round < turns + 2; round++) {
    u64 addresses = 0;
    if (threadIdx.x < comm.size) {
      direct ? prepare_direct_round(call, state, round) : prepare_round(call, state, round, turns);
      const Operand* operands = &state.table.operands[threadIdx.x];
      addresses = direct ? u64(operands[0].at) | u64(operands[comm.size].at)
                         : u64(call.buffer[kInput]) | u64(call.buffer[kOutput]);
      u32 headers = !serves_peer(comm) || round == 0 ? 0 : round == 1 && !in_windows ? 2 : 1;
#pragma unroll 1
      for (; headers > 0; headers--)
        await_message(comm, s, threadIdx.x, message_signature(call, s), headers == 2 ? kInWindows : 0);
    }
    const bool ragged = sync_block_any(addresses % kPackBytes != 0);
    if (s.failed) return;
#pragma unroll 1
    for (u32 batch = 0; batch < (direct ? 1 : 2); batch++) {
      Team team = block_team();
      if (direct) team = {blockIdx.x * team.size + team.index, gridDim.x * team.size};
      const u32 longest = batch == 0 ? state.table.moves[0].bytes : round == turns && turns == 1 ? 0 : call.piece_bytes;
      make_moves<Math>(state.table, batch, state.batches[batch], longest, ragged, team);
    }
    sync_block();  // the round's data is complete before the header says so
    if (serves_peer(comm)) {
      Link& link = s.links[threadIdx.x];
      round <= turns ? publish(link, link.sent++, message_signature(call, s)) : release(link, link.received);
    }
  }
  record_end(comm, s.number);
  close_links(comm, s);
}
