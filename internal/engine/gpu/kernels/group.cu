// Several short collectives in one launch. Thread r of each block looks after rank r.
//
// The calls' chunks lie end to end in a stream, whose slices are dealt to the blocks. In round i a block pushes the
// terms of its slice i, takes those of slice i-1, and fetches the results for slice i-2 of calls that have two shots.
// Each peer gets one message a round, with the terms in the first half of the slot and the results in the second. So a
// whole group waits for its peers as often as one call does.
//
// A short group has one shot, and uses the LL protocol, whose flags spare it the fence.
#include "arithmetic.cuh"
#include "protocols.cuh"

struct GroupState {
  Session session;
  GroupedCall calls[kGroupCapacity];
  Operand to[kMaxInlineRanks], from[kMaxInlineRanks];  // the slots of this round
};

template <u32 kEnd = kMaxInlineRanks, class Visit>
DEVICE void for_each_of(u32 ranks, Visit visit) {
#pragma unroll
  for (u32 r = 0; r < kEnd; r++) {
    if (ranks >> r & 1) visit(r);
  }
}

// The pack at one offset in each chunk of a call. With flags, it holds half as much.
template <class Wire>
struct GroupedPack {
  static constexpr u32 kBytes = Wire::kFlagged ? LL::kUnitBytes : kPackBytes;
  const Comm& comm;
  const GroupState& state;
  const GroupedCall& call;
  u32 rank, offset, in_slot;

  DEVICE u32 peers(u32 ranks) const { return ranks & ~(1u << rank); }
  DEVICE u32 bytes(u32 chunk) const {
    const u32 start = chunk * call.chunk_bytes, end = smaller(start + call.chunk_bytes, call.bytes);
    return start + offset < end ? smaller(kBytes, end - start - offset) : 0;
  }
  DEVICE Pack load_term(u32 target) const {
    const u32 chunk = call.pattern & kSendsEach ? target : 0;
    return load_some<kBytes>(call.buffer[kInput] + (chunk * call.chunk_bytes + offset), bytes(chunk));
  }
  DEVICE void store(u32 chunk, Pack p) const {
    store_some<kBytes>(call.buffer[kOutput] + (chunk * call.chunk_bytes + offset), p, bytes(chunk));
  }

  DEVICE void send(u32 peer, u32 at, Pack p) const {
    const Operand& to = state.to[peer];
    Wire::kFlagged ? LL::put(to.at + at, p, to.flag, 0) : store_pack(to.at + at, p);
  }
  // Loads the pack of rank first + i to packs[i], for each bit i of the senders.
  template <u32 kCount>
  DEVICE void receive(Pack (&packs)[kCount], u32 senders, u32 first, u32 at) const {
    const Operand* from = state.from + first;
    if (!Wire::kFlagged) return for_each_of<kCount>(senders, [&](u32 i) { packs[i] = load_pack(from[i].at + at); });
    await_flagged(comm, [&] {  // once it is aborted, outputs are undefined
      bool arrived = true;
      for_each_of<kCount>(senders, [&](u32 i) { packs[i] = LL::fetch(from[i].at + at); });
      for_each_of<kCount>(senders, [&](u32 i) { arrived &= LL::arrived(packs[i], from[i].flag, 0); });
      return arrived;
    });
    for_each_of<kCount>(senders, [&](u32 i) { packs[i] = LL::data(packs[i]); });
  }

  DEVICE void push() const {
    const u32 targets = peers(call.roles.targets);
    if (targets == 0) return;
    if (!(call.pattern & kSendsEach)) {
      const Pack term = load_term(0);
      return for_each_of(targets, [&](u32 r) { send(r, in_slot, term); });
    }
    Pack terms[kMaxInlineRanks] = {};
    for_each_of(targets, [&](u32 r) { terms[r] = load_term(r); });
    for_each_of(targets, [&](u32 r) { send(r, in_slot, terms[r]); });
  }

  DEVICE Pack own_term() const { return call.roles.sources >> rank & 1 ? load_term(rank) : Pack{}; }

  // Adds in rank order, with as many loads in flight as the registers allow.
  template <class Math>
  DEVICE Pack reduce(u32 size) const {
    constexpr u32 kBatch = Math::kInline ? kMaxInlineRanks : kMaxInlineRanks / 2;
    const Pack own = own_term();
    Math math(Arithmetic{call.type, call.op});
#pragma unroll 1
    for (u32 first = 0; first < size; first += kBatch) {
      Pack terms[kBatch];
      for_each_of<kBatch>(~0u, [&](u32 i) { terms[i] = own; });
      const u32 batch = call.roles.sources >> first;
      receive(terms, peers(call.roles.sources) >> first, first, in_slot);
      for_each_of<kBatch>(batch, [&](u32 i) { math.add(terms[i], first + i == 0); });
    }
    return math.finish(call.divisor);
  }

  DEVICE Pack result(u32 size) const {
    if (!(call.pattern & kReduces)) {
      Pack term[] = {own_term()};
      receive(term, call.root != rank, call.root, in_slot);
      return term[0];
    }
    const bool sums = call.op == kSum || call.op == kAvg;
    return sums && call.type == kFloat32    ? reduce<Float32Sum>(size)
           : sums && call.type == kBFloat16 ? reduce<BFloat16Sum>(size)
           : sums && call.type == kFloat16  ? reduce<Float16Sum>(size)
                                            : reduce<AnyMath>(size);
  }

  // Copies what some peers have sent to their chunks of the output.
  DEVICE void keep(u32 ranks, u32 at) const {
    Pack packs[kMaxInlineRanks] = {};
    receive(packs, peers(ranks), 0, at);
    for_each_of(peers(ranks), [&](u32 r) { store(r, packs[r]); });
  }

  DEVICE void take(u32 size, u32 results_at) const {
    const Roles roles = call.roles;
    if (roles.sources == 0) return;
    if (call.pattern & kKeepsEach) {
      const Pack own = own_term();
      keep(roles.sources, in_slot);
      return store(rank, own);
    }
    const Pack p = result(size);
    for_each_of(peers(roles.readers), [&](u32 r) { send(r, results_at + in_slot, p); });
    if (roles.readers == 0 || roles.readers >> rank & 1) store(roles.readers == 0 ? 0 : rank, p);
  }
};

// Before the block's first slice, the index wraps to a huge number.
template <class Wire, class Visit>
DEVICE void for_each_pack(const GroupArgs& args, const GroupState& state, u32 index, u32 slices, Visit visit) {
  constexpr u32 kBytes = GroupedPack<Wire>::kBytes;
  if (index >= slices) return;
  const u32 start = (blockIdx.x + index * gridDim.x) * args.call.slice_bytes;
  const u32 length = smaller(args.call.slice_bytes, args.stream_bytes - start);
#pragma unroll 1
  for (u32 at = threadIdx.x * kBytes; at < length; at += blockDim.x * kBytes) {
    u32 found = 0;
#pragma unroll
    for (u32 step = kGroupCapacity / 2; step > 0; step /= 2) {
      if (found + step < args.count && state.calls[found + step].start <= start + at) found += step;
    }
    visit(GroupedPack<Wire>{args.call.comm, state, state.calls[found], args.call.comm.rank,
                            start + at - state.calls[found].start, at * (kPackBytes / kBytes)});
  }
}

// The flight recorder gets every call. The first bears the time of all.
DEVICE void record_calls(const GroupArgs& args, const GroupState& state, bool ended) {
  const u32 index = blockDim.x - 1 - threadIdx.x;
  if (blockIdx.x != 0 || index >= args.count || (index == 0 && (ended || args.call.recorded))) return;
  const u64 number = state.session.number + index, now = nanoseconds();
  if (ended) return store_flagged(&entry_of(args.call.comm, number)->started, from_halves(now, now));
  record_start(args.call.comm, number, state.calls[index].shape, state.calls[index].hash);
}

// False if it was aborted.
template <class Wire>
DEVICE bool run_group_rounds(const GroupArgs& args, GroupState& state) {
  const Comm& comm = args.call.comm;
  Session& s = state.session;
  const u32 r = threadIdx.x, results_at = comm.slot_bytes / 2;
  const u32 slices = (args.call.slices - blockIdx.x + gridDim.x - 1) / gridDim.x, messages = slices + args.shots - 1;
  // A slot that was rewritten has this message's flag over zeros, which the peer must not see.
  auto header_leads = [](const Link& link) { return Wire::kFlagged && !LL::rewrites(link.ll_sent - 1); };
#pragma unroll 1
  for (u32 round = 0; round <= messages; round++) {
    if (serves_peer(comm)) {
      Link& link = s.links[r];
      if (round > 0) state.from[r] = Wire::inbound(comm, link, link.received);
      // The calls are recorded once the first messages have left, unless those must wait.
      if (round == 0 && !in_flight_at_most(link, kDepth - 1)) record_call(args.call, s.number);
      if (round == 0 || await_message(comm, s, r, args.group_hash + s.number * kNumberStride)) {
        // A message leaves gaps in its slot, so it counts as empty when the slot is rewritten.
        if (round < messages && await_room(comm, s, r, kDepth - 1)) {
          state.to[r] = Wire::outbound(comm, link, link.sent, 0);
          if (header_leads(link)) post_header(link, link.sent++, args.group_hash + s.number * kNumberStride);
        }
      }
    }
    if (sync_block_any(serves_peer(comm) && s.failed)) return false;
    if (round == messages) admit_next_kernel();
    for_each_pack<Wire>(args, state, round, slices, [](const GroupedPack<Wire>& pack) { pack.push(); });
    for_each_pack<Wire>(args, state, round - 1, slices,
                        [&](const GroupedPack<Wire>& pack) { pack.take(comm.size, results_at); });
    if (!Wire::kFlagged && args.shots == 2) {
      for_each_pack<Wire>(args, state, round - 2, slices, [&](const GroupedPack<Wire>& pack) {
        pack.keep(pack.call.roles.owners, results_at + pack.in_slot);
      });
    }
    sync_block();  // the round's data is complete before the header says so
    if (serves_peer(comm)) {
      Link& link = s.links[r];
      if (round < messages && !header_leads(link))
        publish(link, link.sent++, args.group_hash + s.number * kNumberStride);
      if (round > 0) release(link, link.received);
    }
    if (round != 0) continue;
    if (!Wire::kFlagged) sync_shared();  // the fence above must not wait for stores to the host
    record_calls(args, state, false);
  }
  return true;
}

template <class Wire>
DEVICE void run_group(const GroupArgs& args, GroupState& state) {
  const Comm& comm = args.call.comm;
  Session& s = state.session;
  share_words(state.calls, args.calls, args.count * u32(sizeof(GroupedCall)));
  if (sync_block_any(!open_collective(args.call, s, false))) return;
  begin_collective(comm, s);
  count_call(comm, s.number + args.count - 1);
  if (!run_group_rounds<Wire>(args, state)) return;
  if (blockIdx.x == 0 && serves_peer(comm)) s.links[threadIdx.x].bytes_sent += args.bytes_sent[threadIdx.x];
  record_end(comm, s.number);
  record_calls(args, state, true);
  close_links(comm, s);
}

KERNEL(group, GroupArgs, args) {
  SHARED(GroupState, state);
  run_group<Simple>(args, state);
}

KERNEL(flagged_group, GroupArgs, args) {
  SHARED(GroupState, state);
  run_group<LL>(args, state);
}
