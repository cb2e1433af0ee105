// The direct collectives of one host, through slots. A pattern says which one. Thread r of each block looks after rank
// r.
//
// A block takes every n-th slice of the buffers, and works in rounds. A slice passes through up to three stages, each
// `lag` rounds after the one before:
//
//   Collective                   Gives                           Sums                Takes
//   all-to-all, gather, scatter  to the receiver's slots                             from its own slots
//   all-gather                   once, to its own result slots                       from every peer's result slots
//   broadcast                    to each peer's result slots                         from all those result slots
//   the sums of dda-flat         to the receiver's slots         into its output
//   the sums of dda-tree         to the receiver's slots         into result slots   from every peer's result slots
//
// After a round, a block tells every peer with a header that the round is over. That says both that the slots which it
// wrote are full, and that those which it read are free. With a lag of one, the next round waits for the peers'
// headers. With a lag of two, only the round after it does, so that one warp sends and awaits headers while the others
// move data. Twice as many slots as the lag are enough.
#pragma once
#include "direct.cuh"
#include "typed_moves.cuh"

// Threads add the copies of a round to its table in any order, and warps then draw its tiles.
struct RoundCounts {
  u32 copies, drawn;
};

struct ExchangeState {
  Session session;
  // Two rounds are in use at a time, so the counts of a third can be cleared. Move 0 is the sum.
  Moves tables[2];
  RoundCounts counts[4];
  Buffers buffers;
  // A result that passes through scratch may take one more round than the peers share.
  u32 shared_rounds, rounds;
  u32 reciprocals[2 * kMaxMembers + 1];  // of each count of copies, as in a Batch
};

// One rank's view of a staged call. Unless kShifted, its buffers and their parts are aligned to a pack.
template <bool kShifted>
struct Exchange {
  const ExchangeArgs& args;
  // Otherwise the compiler works out all that follows from these before the first round, and spills it.
  u32 pattern = pinned(args.pattern), lag = pinned(args.lag);

  DEVICE bool has(u32 bits) const { return (pattern & bits) != 0; }
  DEVICE bool broadcasts() const { return pattern == kFromRoot; }
  DEVICE bool has_chunks() const { return broadcasts() || sums_chunks(pattern); }
  DEVICE bool uses_results() const { return has_chunks() || pattern == kKeepsEach; }
  DEVICE bool has_input(u32 rank) const { return !has(kFromRoot) || rank == args.root; }
  DEVICE bool has_output(u32 rank) const { return !has(kToRoot) || rank == args.root; }
  DEVICE bool receives(u32 rank) const { return has_output(rank) || sums_chunks(pattern); }

  DEVICE u32 take_lag() const { return sums_chunks(pattern) ? 2 * lag : lag; }
  DEVICE u32 rounds() const { return (args.call.slices - blockIdx.x + gridDim.x - 1) / gridDim.x + take_lag(); }

  // A piece is a chunk where the pattern has them, and otherwise a part. Before its first slice, a stage's index wraps
  // to a number beyond the last.
  DEVICE u32 piece_of(u32 rank) const {
    return broadcasts() ? broadcast_chunk(rank, args.root, args.call.comm.size) : rank;
  }
  DEVICE u64 start(u32 index) const { return u64(blockIdx.x + index * gridDim.x) * args.call.slice_bytes; }
  // With up to so many more, if the piece has them.
  DEVICE u32 bytes(u32 piece, u32 index, u32 more = 0) const {
    return in_chunk(args.call, has_chunks() ? piece : 0, start(index), args.call.slice_bytes + more);
  }
  DEVICE Operand in_buffer(u32 place, u32 piece, u32 index) const {
    const bool has_pieces = broadcasts() || has(place == kInput ? kSendsEach : kKeepsEach);
    const u64 stride = has_chunks() ? args.call.chunk_bytes : args.call.part_bytes;
    // The flag is the spare bytes of copy_shifted_half.
    const u32 spare = kShifted && place == kInput ? bytes(piece, index, kPackBytes) - bytes(piece, index) : 0;
    return {args.call.buffer[place] + (has_pieces ? piece * stride : 0) + start(index), place, spare};
  }
  // Only slots that one peer fills for one other are wires.
  DEVICE Operand in_slots(char* slots, u32 index, u32 place) const {
    return {slots + (index & (2 * lag - 1)) * args.call.slice_bytes, place, 0};
  }

  // Only copies can shift. So a sum's own term, or its result, passes through scratch if its buffer is not aligned.
  DEVICE bool detours(u32 place) const {
    const u32 rank = args.call.comm.rank;
    return kShifted && has(kReduces) && (place == kInput ? receives(rank) : has_output(rank)) &&
           u64(in_buffer(place, rank, 0).at) % kPackBytes != 0;
  }
  DEVICE Operand in_scratch(const Link& own, u32 place, u32 index) const {
    return {own.in_slots + (2 * place + index % 2) * args.call.slice_bytes, kScratch, 0};
  }
};

// The operands of the sum come first. Each rank then has those of a copy that gives and of one that takes. A copy with
// a second target has no copy that takes beside it.
constexpr u32 kSumTargets = 2, kCopyOperands = 4;
static_assert(kSumTargets + (1 + kCopyOperands) * kMaxMembers <= kMaxOperands, "a round must fit the table");

// Rank r's part of one round's table. Each stage is prepared by another warp, since a warp alone takes a microsecond.
template <bool kShifted>
struct RoundPart : Exchange<kShifted> {
  ExchangeState& state;
  u32 round, r;

  DEVICE Moves& table() const { return state.tables[round % 2]; }
  DEVICE Link& link() const { return state.session.links[r]; }
  DEVICE u32 rank() const { return this->args.call.comm.rank; }

  DEVICE void add_copy(u32 at, u32 bytes, Operand from, Operand to, Operand also = {}) const {
    if (bytes == 0 || to.at == from.at) return;
    const u32 first = this->args.call.comm.size + kSumTargets + kCopyOperands * r + at;
    const u8 targets = also.at && also.at != from.at ? 2 : 1;
    table().moves[1 + add_shared(&state.counts[round % 4].copies, 1)] = {bytes, u16(first), 1, targets, 0};
    table().operands[first] = from, table().operands[first + 1] = to;
    if (targets == 2) table().operands[first + 2] = also;
  }

  DEVICE void give() const {
    const Exchange<kShifted>& e = *this;
    const bool own = r == rank(), spreads = e.uses_results() && !e.has(kReduces);
    const u32 piece = e.piece_of(r), index = own && e.has(kReduces) ? round + 1 - e.lag : round;
    const u32 bytes = e.has_input(rank()) && e.receives(r) ? e.bytes(piece, index) : 0;
    const Operand output = e.in_buffer(kOutput, piece, index);
    Operand to = e.in_slots(spreads ? link().results : link().out_slots, index, kScratch);
    if (own && !spreads) to = e.has(kReduces) ? e.in_scratch(link(), kInput, index) : output;
    if (own ? !e.has(kReduces) || e.detours(kInput) : !spreads || e.broadcasts())
      add_copy(0, bytes, e.in_buffer(kInput, piece, index), to, {spreads ? output.at : nullptr, kOutput, 0});
  }

  DEVICE void sum() const {
    const Exchange<kShifted>& e = *this;
    const u32 index = round - e.lag, size = e.args.call.comm.size;
    if (r == rank()) table().moves[0].bytes = 0;
    if (!e.has(kReduces) || !e.receives(rank())) return;
    Operand* operands = table().operands;
    operands[r] = e.in_slots(link().in_slots, index, kWire);
    if (r != rank()) return;
    operands[r] = e.detours(kInput) ? e.in_scratch(link(), kInput, index) : e.in_buffer(kInput, r, index);
    const bool spreads = e.has_chunks() && !(e.has(kToRoot) && r == e.args.root);
    operands[size] = e.in_slots(link().results, index, kScratch);
    operands[size + spreads] = !e.has_output(r)     ? operands[size]
                               : e.detours(kOutput) ? e.in_scratch(link(), kOutput, index)
                                                    : e.in_buffer(kOutput, r, index);
    table().moves[0] = {e.bytes(r, index), 0, u8(size), u8(spreads + e.has_output(r)), 1};
  }

  DEVICE void take() const {
    const Exchange<kShifted>& e = *this;
    const bool own = r == rank(), detour = own && e.detours(kOutput);
    const bool from_peer = !own && e.has_output(rank()) && e.has_input(r) && (e.uses_results() || !e.has(kReduces));
    if (!(e.broadcasts() ? rank() != e.args.root : from_peer || detour)) return;
    const u32 piece = e.piece_of(r), index = round - (detour ? e.lag + 1 : e.take_lag());
    const Operand from = detour             ? e.in_scratch(link(), kOutput, index)
                         : e.uses_results() ? e.in_slots(link().results, index, kScratch)
                                            : e.in_slots(link().in_slots, index, kWire);
    add_copy(2, e.bytes(piece, index), from, e.in_buffer(kOutput, piece, index));
  }

  // A result that a peer fetches counts as sent by the rank that holds it.
  DEVICE void count() const {
    const Exchange<kShifted>& e = *this;
    if (r == rank()) {
      state.counts[(round + 2) % 4] = {};
      return;
    }
    const bool fetches = e.has_chunks() && e.has_output(r) && !(e.broadcasts() && r == e.args.root);
    link().bytes_sent += (e.has_input(rank()) && e.receives(r) ? e.bytes(e.piece_of(r), round) : 0) +
                         (fetches ? e.bytes(e.piece_of(rank()), round) : 0);
  }
};

// The last warps do it, while the first wait for the peers.
template <bool kShifted>
DEVICE void prepare_exchange(const ExchangeArgs& args, ExchangeState& state, u32 round) {
#pragma unroll 1
  for (u32 task = blockDim.x - 1 - threadIdx.x; task < 4 * kMaxMembers; task += blockDim.x) {
    const RoundPart<kShifted> part = {{args}, state, round, task % kMaxMembers};
    const u32 stage = task / kMaxMembers;
    if (part.r >= args.call.comm.size) continue;
    stage == 0 ? part.give() : stage == 1 ? part.take() : stage == 2 ? part.sum() : part.count();
  }
}

// Drops from the cache what a tile has read from wires, which nobody reads again. Every lane of the warp calls it.
DEVICE void discard_tile(const Operand* operands, Move m, u32 tile, u32 log_rows) {
  const u32 lines = kRowBytes / kLineBytes << log_rows, source = lane() / (kRowBytes / kLineBytes) >> log_rows;
  warp_any(false);  // all lanes have their data
  if (source < m.sources && operands[source].place == kWire)
    discard_line(operands[source].at + (tile * lines + (lane() & (lines - 1))) * kLineBytes);
}

// Warps draw their tiles, since some come late from preparing the next round or from waiting for the peers. A tile
// needs nearly all registers, so each reads the round's figures afresh. With kTyped, the Math only copies.
template <class Math, bool kShifted, bool kTyped>
DEVICE void make_tiles(const ExchangeArgs& args, ExchangeState& state, u32 round) {
#pragma unroll 1
  for (;;) {
    round = pinned(round);
    const Moves& table = state.tables[round % 2];
    RoundCounts& counts = state.counts[round % 4];
    Tiling<Math> summing(table.arithmetic, args.call.comm.size), copying(table.arithmetic, 0);
    if (kShifted) copying.log_rows = kLogShiftedRows;
    const u32 copies = counts.copies, sums = summing.tiles(table.moves[0].bytes);
    const Batch batch = {u16(copies), 0, state.reciprocals[copies]};
    u32 tile = word_of_lane(lane() == 0 ? add_shared(&counts.drawn, 1) : 0, 0);
    if (tile >= sums + copies * copying.tiles(args.call.slice_bytes)) return;
    Move m = table.moves[0];
    Tiling<Math> tiling = summing;
    if (tile >= sums)
      take_item(table.moves + 1, batch, tile - sums, [&](Move copy, u32 at) { m = copy, tile = at, tiling = copying; });
    const Operand* operands = &table.operands[m.first];
    if (kShifted && !m.reduces()) {
      copy_shifted_half(operands, m, tile * kShiftedBytes, operands[0].flag);
    } else if (!kTyped) {
      tiling.make(table, m, tile);
    } else if (m.reduces()) {
      reduce_typed_tile(table, tile);
      m = table.moves[0], operands = table.operands, tiling = Tiling<Math>(table.arithmetic, m.sources);
    } else {
      copying.make(table, {m.bytes, m.first, 1, m.targets, 0}, tile);
    }
    // A discard is a store, so the fence of a later header must follow it.
    if (args.discards && round + args.lag < state.shared_rounds && m.bytes % kPackBytes == 0)
      discard_tile(operands, m, tile, tiling.log_rows);
  }
}

template <class Math, bool kShifted>
DEVICE void make_round(const ExchangeArgs& args, ExchangeState& state, u32 round) {
  const Moves& table = state.tables[round % 2];
  if constexpr (kCallsSpill && !Math::kInline) {
    if (has_typed_code(table.arithmetic, args.call.comm.size)) {
      const Move sum = table.moves[0];
      if (keeps_books() && sum.bytes % kPackBytes != 0) reduce_last_pack(table, sum);
      return make_tiles<Float32Sum, kShifted, true>(args, state, round);
    }
  }
  make_tiles<Math, kShifted, false>(args, state, round);
}

// False if it was aborted.
template <class Math, bool kShifted>
DEVICE bool run_exchange_rounds(const ExchangeArgs& args, ExchangeState& state, bool has_swapped) {
  const Comm& comm = args.call.comm;
  Session& s = state.session;
  // Earlier calls may have left data in the slots. Peers whose locations have come have finished those calls. A rank
  // with private buffers knows that the call is staged, and reads their first headers during its first round.
  if (!has_swapped && serves_peer(comm) && await_room(comm, s, threadIdx.x, 0))
    post_header(s.links[threadIdx.x], s.links[threadIdx.x].sent++, message_signature(args.call, s));

  // Turn i prepares round i, and makes the round that lies lag - 1 before it.
#pragma unroll 1
  for (u32 turn = 0; turn < state.rounds + args.lag - 1; turn++) {
    const u32 round = turn + 1 - args.lag;
    if (turn < state.rounds) prepare_exchange<kShifted>(args, state, turn);
    const bool signals = turn >= args.lag && turn < state.shared_rounds;
    if (signals && serves_peer(comm)) {
      publish(s.links[threadIdx.x], s.links[threadIdx.x].sent++, message_signature(args.call, s));
      await_message(comm, s, threadIdx.x, message_signature(args.call, s));
    }
    if ((args.lag == 1 || turn == 0) && sync_block_any(serves_peer(comm) && s.failed)) return false;
    if (turn + 1 < args.lag) continue;
    if (round == 0 && !has_swapped && serves_peer(comm))
      await_message(comm, s, threadIdx.x, message_signature(args.call, s), kOffersBuffers);
    if (round == state.shared_rounds - 1) admit_next_kernel();
    make_round<Math, kShifted>(args, state, round);
    if (sync_block_any(serves_peer(comm) && s.failed)) return false;  // the round is over before a header says so
  }
  if (!serves_peer(comm)) return true;
  // A peer may be reading its slots after its last header. Counting a full queue keeps any later call out of them.
  Link& link = s.links[threadIdx.x];
  link.sent += kDepth, link.received += kDepth;
  release(link, link.received);
  return true;
}

// Ranks need not agree on kShifted.
template <class Math, bool kShifted>
DEVICE void run_exchange(const ExchangeArgs& args, ExchangeState& state) {
  const Collective& call = args.call;
  Session& s = state.session;
  if (threadIdx.x == blockDim.x / 4) {
    const Exchange<kShifted> e = {args};
    state.shared_rounds = e.rounds();
    state.rounds = e.rounds() + (!e.has_chunks() && e.detours(kOutput));
  }
  if (threadIdx.x < 2) {
    state.tables[threadIdx.x].arithmetic = {call.type, call.op, call.divisor, 0, {}};
    state.counts[threadIdx.x] = {};
  }
#pragma unroll 1
  for (u32 copies = threadIdx.x ^ blockDim.x / 2; copies <= 2 * call.comm.size; copies += blockDim.x)
    state.reciprocals[copies] = batch_of(copies == 0 ? 1 : copies, 0).reciprocal;
  if (sync_block_any(!open_collective(call, s))) return;
  begin_collective(call.comm, s);

  // Of the shifted calls only copies are direct, and those never have AnyMath.
  const bool offers = (!kShifted || Math::kInline) && is_registered(args.buffers);
  const Direct direct = offers ? run_direct<Math, kShifted>(call, args.buffers, args.pattern, args.root, s,
                                                            state.tables[0], state.buffers)
                               : Direct::kStaged;
  if (direct == Direct::kFailed ||
      (direct == Direct::kStaged && !run_exchange_rounds<Math, kShifted>(args, state, offers)))
    return;
  record_end(call.comm, s.number);
  close_links(call.comm, s);
}
