// The two-shot kernel across hosts, for the arithmetic that SHOAL_MATH names. It is the fused form of a ring's and a
// tree's plans, and has their chunks and their order of adding.
//
// The ranks of a host run the rounds of two_shot.cuh. Each rank's sum has the terms that came along its rail too, and
// goes on along the rail until it is complete. Results come back the same way, and are handed out as on one host. A
// message on a rail holds the slices of several rounds, so it can be long while the slots inside a host stay in the
// cache. Hosts send the same messages whether or not their buffers are registered, so each decides that for itself.
#include "two_shot.cuh"

struct HostsState {
  TwoShotState inside;
  // What each end of the rail posts after the round, if `due`.
  u32 sequence[kRailEnds], due[kRailEnds];
};

// One slice of each chunk that the host's ranks own at one hop.
struct Piece {
  u64 skipped;
  u32 first;  // the chunk of the host's first rank, or its part if the call has parts
  u32 hop, slice, taken;
};

// In a ring of H hosts, hops 0 to H-1 add a chunk up, and hops H-1 to 2H-2 spread it. A tree has the one hop for both,
// and its results lag behind its sums.
struct AcrossHosts {
  static constexpr u32 kFarTerms = 2, kOwnMoves = 2;
  const HostsArgs& args;
  const Collective& call;
  HostsState& state;
  u32 count, is_direct;

  DEVICE u32 channel() const { return blockIdx.x % args.channels; }
  DEVICE const Rail& rail() const { return args.rails[channel() % 2]; }
  DEVICE bool direct() const { return is_direct; }
  DEVICE bool sums() const { return args.pattern & kReduces; }
  DEVICE bool spreads() const { return args.pattern & kKeepsEach; }
  DEVICE bool has_parts() const { return args.pattern != kAllReducePattern; }
  DEVICE bool is_tree() const { return args.hosts == 1; }
  DEVICE u32 first_hop() const { return sums() ? 0 : args.hosts - 1; }
  DEVICE u32 hops() const { return has_parts() ? args.hosts : 2 * args.hosts - 1; }
  DEVICE u32 pieces() const { return args.passes * hops() * args.group; }

  // Two passes take turns, so that a block works on one while the other's message is under way.
  DEVICE Piece piece(u32 index) const {
    const u32 message = index / args.group, slice = index % args.group, paired = args.passes % 2 == 0;
    const u32 pass = ((message >> paired) / hops() << paired) + (message & paired);
    const u32 hop = first_hop() + (message >> paired) % hops();
    const u32 host = (args.home + 2 * args.hosts - 1 - hop) % args.hosts;
    const u32 stripe = blockIdx.x / args.channels + pass * (gridDim.x / args.channels);
    const u32 first = ((has_parts() ? 0 : channel() * args.hosts) + host) * call.comm.size;
    return {(u64(stripe) * args.group + slice) * call.slice_bytes, first, hop, slice, index < pieces()};
  }

  DEVICE Piece to_sum(u32 index) const {
    Piece p = piece(index);
    p.taken &= sums() && p.hop < args.hosts;
    return p;
  }

  DEVICE Piece to_spread(u32 index) const {
    Piece p = piece(index - rail().lag * args.group);
    p.taken &= p.hop >= args.hosts - 1;
    return p;
  }

  DEVICE u32 chunk(const Piece& p, u32 owner) const { return has_parts() ? channel() : p.first + owner; }

  DEVICE u64 offset(u32 place, const Piece& p, u32 owner) const {
    const bool in_part = has_parts() && (place == kInput ? sums() : spreads());
    return (in_part ? p.first + owner : 0) * call.part_bytes + chunk(p, owner) * call.chunk_bytes + p.skipped;
  }

  DEVICE u32 bytes(const Piece& p, u32 owner) const {
    return p.taken ? in_chunk(call, chunk(p, owner), p.skipped, call.slice_bytes) : 0;
  }

  DEVICE u32 far_terms(const Piece& summed) const {
    return summed.taken && (is_tree() || summed.hop > 0) ? rail().terms : 0;
  }
  DEVICE bool completes(const Piece& summed) const {
    return summed.taken && summed.hop == args.hosts - 1 && rail().lag == 0;
  }
  DEVICE bool arrives(const Piece& spread) const {
    return spread.taken && (rail().lag != 0 || spread.hop >= args.hosts);
  }
  DEVICE u32 near_targets() const { return !spreads() ? 1 : direct() ? call.comm.size : 2; }
  DEVICE u32 far_targets(const Piece& spread) const {
    return spread.taken && (is_tree() || spread.hop + 1 < first_hop() + hops()) ? rail().targets : 0;
  }

  // The sum's operands come first, then those of the copy that spreads a result that is not this round's sum.
  DEVICE u32 sum_targets_at() const { return kFarTerms + call.comm.size; }
  DEVICE u32 result_at() const { return sum_targets_at() + call.comm.size + 2; }
  DEVICE u32 result_targets_at(const Piece& summed) const {
    return completes(summed) ? sum_targets_at() : result_at() + 1;
  }
  DEVICE u32 copies_at() const { return result_at() + 1 + call.comm.size + 2; }
  DEVICE u32 longest_copy(u32) const { return call.slice_bytes; }

  DEVICE void describe_own_moves(Moves& table, const Piece& summed, const Piece& spread) const {
    const u32 rank = call.comm.rank, far = far_terms(summed), targets = near_targets() + far_targets(spread);
    const bool complete = completes(summed);
    table.moves[0] = {bytes(summed, rank), u16(kFarTerms - far), u8(far + call.comm.size), u8(complete ? targets : 1),
                      complete};
    table.moves[1] = {complete ? 0 : bytes(spread, rank), u16(result_at()), 1, u8(targets), 0};
    if (!arrives(spread)) table.operands[result_at()] = {call.buffer[kInput] + offset(kInput, spread, rank), kInput};
  }

  // Each end has a thread, after those of the ranks.
  DEVICE u32 end() const { return threadIdx.x - call.comm.size; }
  DEVICE bool serves_rail() const { return end() < kRailEnds; }
  DEVICE bool sends() const { return end() == kSumTo || end() >= kResultTo; }

  // Returns the operand that the thread's end fills in this round, or kMaxOperands if it is idle.
  DEVICE u32 operand_of_end(const Piece& summed, const Piece& spread) const {
    if (end() < kSumTo) return end() < far_terms(summed) ? kFarTerms - far_terms(summed) + end() : kMaxOperands;
    if (end() == kSumTo) return summed.taken && !completes(summed) ? sum_targets_at() : kMaxOperands;
    if (end() == kResultFrom) return arrives(spread) ? result_at() : kMaxOperands;
    const u32 target = end() - kResultTo;
    return target < far_targets(spread) ? result_targets_at(summed) + near_targets() + target : kMaxOperands;
  }

  DEVICE void prepare_rail(u32 round) const {
    const Comm& comm = call.comm;
    Session& s = state.inside.session;
    const Piece summed = to_sum(round - 1), spread = to_spread(round - 1);
    const u32 operand = operand_of_end(summed, spread), peer = rail().places[end()];
    const Piece p = end() <= kSumTo ? summed : spread;
    state.due[end()] = operand != kMaxOperands && p.slice == args.group - 1;
    if (operand == kMaxOperands) return;
    Link& link = s.links[peer];
    if (p.slice == 0 && !sends()) {
      await_message(comm, s, peer, message_signature(call, s));
    } else if (p.slice == 0 && await_room(comm, s, peer, kDepth - 1)) {
      const u32 length = in_chunk(call, chunk(p, comm.rank), p.skipped, args.group * call.slice_bytes);
      outgoing_slot(comm, link, link.sent++, length);
      link.bytes_sent += length;
    }
    const u32 sequence = state.sequence[end()] = (sends() ? link.sent : link.received) - 1;
    char* message = slot_of(comm, link, sends() ? link.out_slots : link.in_slots, sequence);
    state.inside.table.operands[operand] = {message + p.slice * call.slice_bytes, kWire};
  }

  DEVICE void post_rail() const {
    if (!state.due[end()]) return;
    const Session& s = state.inside.session;
    const Link& link = s.links[rail().places[end()]];
    const u32 sequence = state.sequence[end()];
    sends() ? publish(link, sequence, message_signature(call, s)) : release(link, sequence + 1);
  }
};

KERNEL(two_shot_hosts, HostsArgs, args) {
  SHARED(HostsState, state);
  const Collective& call = args.inside.call;
  const Comm& comm = call.comm;
  TwoShotState& inside = state.inside;
  Session& s = inside.session;
  if (sync_block_any(!open_collective(call, s))) return;
  begin_collective(comm, s);

  const u32 seat = threadIdx.x < comm.size ? s.links[threadIdx.x].seat : 0;
  const bool offers = is_registered(args.inside.buffers);
  const Direct outcome = offers ? swap_locations(call, args.inside.buffers, seat, s, inside.buffers) : Direct::kStaged;
  if (outcome == Direct::kFailed) return;
  AcrossHosts route = {args, call, state, 0, outcome == Direct::kPossible};
  route.count = route.pieces() + route.rail().lag * args.group;
  if (threadIdx.x == 0) {
    inside.table.arithmetic = {call.type, call.op, call.divisor, 0, {}};
    inside.batches[0] = batch_of(1, comm.size + route.rail().terms);
    inside.batches[1] = batch_of(route.direct() ? 1 : 2 * comm.size - 1, 0);
  }
  u64 bits = u64(call.buffer[kInput]) | u64(call.buffer[kOutput]) | (route.has_parts() ? call.part_bytes : 0);
  if (route.direct() && threadIdx.x < comm.size)
    bits |= u64(inside.buffers.at[kInput][threadIdx.x]) | u64(inside.buffers.at[kOutput][threadIdx.x]);
  if (!run_rounds<SHOAL_MATH>(call, route, inside, offers, sync_block_any(bits % kPackBytes != 0))) return;
  if (route.direct() && finish_direct(call, s) == Direct::kFailed) return;
  record_end(comm, s.number);
  close_links(comm, s);
}
