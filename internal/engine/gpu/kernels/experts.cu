// Dispatch and combine. Each has a stage that sends and one that receives, and a Way says where they meet.
//
// Where every rank reaches every other's memory, one kernel runs both, a few tokens a round:
//
//   round r   wait until each peer has released round r - kExpertSlots, or in round 0 all earlier calls
//             send round r into the peers' slots; in a dispatch, round 0 also has the rank's entries
//             publish it; wait for the peers' round r - 1, receive that, and release it
//
// All peers write to one slot, each to places of its own. That is safe because every pair exchanges a message in every
// round, with or without data, so a release says that the whole slot is free.
//
// A combine's slot also has an address for each entry. A rank whose rows are registered gives that instead of a copy,
// and then stays until its peers have released every round.
//
// In a combine with at most one token of a rank for every two blocks, the rows carry flags instead, which spares the
// fence before the header. The flag is the call's number, and those rows have a slot that holds nothing else.
//
// Elsewhere a stage is a step of its own, and an all-to-all carries the packed tokens or rows between the two.
#include "expert_stages.cuh"

struct ExpertState {
  Session session;
  TokenCounts tokens;
  Peer peers[kMaxMembers];
  union {
    Sorting sorting;
    RowJobs jobs;
  };
};

// The fused kernels.

DEVICE char* entry_lists(const ExpertArgs& a, u32 rank) {
  return a.regions[rank] + blockIdx.x * a.block_bytes + kExpertSlots * a.round_bytes;
}

DEVICE u32 rounds_for(const ExpertArgs& a, const TokenCounts& tokens) {
  return tokens.most == 0 ? 1 : ceil_div(ceil_div(tokens.most, gridDim.x), a.round_tokens);
}

// A combine of a few tokens would leave most blocks idle, and the others with many rows each.
DEVICE u32 team_bits_for(const ExpertArgs& a, const TokenCounts& tokens) {
  u32 bits = 0;
  const u32 spare = gridDim.x / (tokens.most == 0 ? 1 : tokens.most), packs = a.row_bytes / kPackBytes;
  while (bits < kMaxTeamBits && (2u << bits) <= spare && packs % (2 << bits) == 0) bits++;
  return bits;
}

// These two return false if the call cannot go on.
DEVICE bool combine_flagged(const ExpertArgs& a, u64 signature, u32 team_bits, ExpertState& state) {
  const Comm& comm = a.call.comm;
  Session& s = state.session;
  const ThroughFlags way(a, u32(s.number), team_bits, state.peers);
  if (sync_block_any(serves_peer(comm) && !await_room(comm, s, threadIdx.x, 0))) return false;
  send_rows(a, way, state.tokens, state.jobs);
  if (serves_peer(comm)) post_header(s.links[threadIdx.x], s.links[threadIdx.x].sent++, signature);
  if (sync_block_any(serves_peer(comm) && !await_message(comm, s, threadIdx.x, signature))) return false;
  admit_next_kernel();
  receive_rows(a, way, state.jobs);
  if (serves_peer(comm)) release(s.links[threadIdx.x], s.links[threadIdx.x].received);
  return true;
}

template <bool kDispatches>
DEVICE bool run_rounds(const ExpertArgs& a, bool routes, u64 signature, u32 team_bits, ExpertState& state) {
  const Comm& comm = a.call.comm;
  Session& s = state.session;
  auto await_round = [&] {
    return !sync_block_any(serves_peer(comm) && !await_message(comm, s, threadIdx.x, signature));
  };
  auto to_all = [&](u32 offset, Pack p) {
    for (u32 peer = 0; peer < a.ranks; peer++)
      store_pack(entry_lists(a, peer) + u64(a.rank) * a.entries_bytes + offset, p);
  };
  u32 rounds = routes ? 1 : rounds_for(a, state.tokens);
  for (u32 round = 0; round <= rounds; round++) {
    if (round < rounds) {
      if (sync_block_any(serves_peer(comm) && !await_room(comm, s, threadIdx.x, round == 0 ? 0 : kExpertSlots - 1)))
        return false;
      const bool listed =
          round > 0 || !routes || list_entries<false>(a, counted_from_second_warp(), blockDim.x, to_all);
      const ThroughSlots way(a, round, team_bits, state.peers);
      kDispatches ? send_tokens(a, way, state.jobs) : send_rows(a, way, state.tokens, state.jobs);
      if (sync_block_any(!listed)) return false;
      if (serves_peer(comm)) publish(s.links[threadIdx.x], s.links[threadIdx.x].sent++, signature);
    }
    // The entries are needed at once, because they say how many rounds there are.
    if ((round == 0 ? routes : round > 1 || !routes) && !await_round()) return false;
    if (round == 0) {
      if (routes && !place_rows(a, entry_lists(a, a.rank), u32(s.number), state.tokens, state.sorting)) return false;
      rounds = rounds_for(a, state.tokens);
      continue;
    }
    if (round == rounds) admit_next_kernel();
    const ThroughSlots way(a, round - 1, team_bits, state.peers);
    kDispatches ? receive_tokens(a, way, state.tokens, state.jobs) : receive_rows(a, way, state.jobs);
    if (serves_peer(comm)) release(s.links[threadIdx.x], s.links[threadIdx.x].received);
  }
  const bool lends = serves_peer(comm) && state.peers[threadIdx.x].shift != kPrivate;
  return kDispatches || !sync_block_any(lends && !await_room(comm, s, threadIdx.x, 0));
}

template <bool kDispatches>
DEVICE void run_fused(const ExpertArgs& a, ExpertState& state) {
  const Comm& comm = a.call.comm;
  Session& s = state.session;
  const bool routes = kDispatches && a.index_bytes != 0, registered = a.buffers.row[kInput] != kUnregistered;
  // Ranks that pass the routings of different dispatches then have different signatures.
  const u32 origin = routes ? 0 : a.routing[kRoutingCall];
  const bool opened = open_collective(a.call, s);
  if (serves_peer(comm)) {
    state.peers[threadIdx.x] = {
        registered ? a.buffers.shifts[a.buffers.row[kInput] * comm.width + threadIdx.x] : kPrivate, 0};
    in_flight_at_most(s.links[threadIdx.x], 0);  // which mostly spares the first round a wait of its own
  }
  if (routes) keep_own_entries(a);
  const bool suits = routes || open_routing(a, state.tokens);
  if (sync_block_any(!opened) || !suits) return;
  begin_collective(comm, s);

  const u32 team_bits = kDispatches ? 0 : team_bits_for(a, state.tokens);
  // Memory that was never written holds the flag zero.
  const bool flagged = !kDispatches && state.tokens.most * 2 <= gridDim.x && u32(s.number) != 0;
  const bool complete = flagged ? combine_flagged(a, s.signature + origin, team_bits, state)
                                : run_rounds<kDispatches>(a, routes, s.signature + origin, team_bits, state);
  if (serves_peer(comm)) {
    Link& link = s.links[threadIdx.x];
    link.bytes_sent += u64(state.peers[threadIdx.x].sent) * (a.wire_bytes >> team_bits);
    // The caller is about to get its rows back, so a peer that comes late must not find them offered.
    for (u32 sequence = link.credited; !complete && registered && sequence != link.sent; sequence++) {
      post_header(link, sequence + kDepth, 0);
    }
  }
  if (!complete) return;
  if (registered && !flagged && blockIdx.x == 0 && keeps_books()) add_local(&comm.blocks[0].direct, u64(1));
  record_end(comm, s.number);
  close_links(comm, s);
}

KERNEL(dispatch, ExpertArgs, a) {
  SHARED(ExpertState, state);
  run_fused<true>(a, state);
}

KERNEL(combine, ExpertArgs, a) {
  SHARED(ExpertState, state);
  run_fused<false>(a, state);
}

// The steps.

DEVICE u32 thread_in_grid() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Writes the counts and offsets of the all-to-all that follows, in elements. Nothing goes to the rank itself.
DEVICE void write_layouts(const ExpertArgs& a, u32 out, u32 in) {
  const i64 elements = a.wire_bytes / type_bytes(a.row_type);
  for (u32 i = threadIdx.x; blockIdx.x == 0 && i < 2 * a.ranks; i += blockDim.x) {
    const u32 side = i / a.ranks, peer = i % a.ranks, *start = a.starts[side == 0 ? out : in] + peer;
    a.layouts[2 * side * a.ranks + peer] = peer == a.rank ? 0 : (start[1] - start[0]) * elements;
    a.layouts[(2 * side + 1) * a.ranks + peer] = start[0] * elements;
  }
}

DEVICE bool place_all(const ExpertArgs& a, ExpertState& state) {
  keep_own_entries(a);
  if (!place_rows(a, a.entries, 0, state.tokens, state.sorting)) return false;
#pragma unroll 1
  for (u32 order = kByExpert + 1; order < kNumOrders; order++) {
    place_entries(a, order, a.entries, state.tokens, state.sorting);
    for (u32 rank = threadIdx.x; blockIdx.x == 0 && rank <= a.ranks; rank += blockDim.x) {
      a.starts[order][rank] = state.sorting.start[rank];
    }
    sync_block();
  }
  return true;
}

// Makes the rows, which hold their tokens' gradients, those of the experts' outputs.
DEVICE void weigh_gradients(const ExpertArgs& a, const Stretch& all, ExpertState& state) {
  auto describe = [&](u32 peer, u32, u32 entry, RowPart& part) {
    part.index = peer * max_entries(a) + entry;
    part.weight = a.all_weights[part.index];
    part.one = row_at(a, row_of(a, peer, entry));
    if (part.one) part.other = a.outputs + (part.one - a.rows);
    if (!part.one) a.dots[part.index] = 0;
  };
  do_entries(a, all, state.tokens, state.jobs, describe, [&] { FOR_TYPE(a.call.type, weigh_rows, a, state.jobs); });
}

KERNEL(expert_step, ExpertArgs, a) {
  SHARED(ExpertState, state);
  // A step that has failed has left the workspace as it was.
  if (sync_block_any(threadIdx.x == 0 && load_relaxed(a.call.comm.troubled) != 0)) return;
  if (a.step == kListEntries) {
    char* own = a.entries + u64(a.rank) * a.entries_bytes;
    list_entries<true>(a, thread_in_grid(), gridDim.x * blockDim.x, [&](u32 at, Pack p) { store_pack(own + at, p); });
    return;
  }
  if (a.step == kListWeights || a.step == kTakeDots) {
    for (u32 i = thread_in_grid(); i < a.token_count * a.top_k; i += gridDim.x * blockDim.x) {
      if (a.step == kTakeDots) a.weight_gradients[i] = a.own_dots[i];
      if (a.step == kListWeights) a.all_weights[a.rank * max_entries(a) + i] = a.weights[i];
    }
    return;
  }
  if (!(a.step == kPackTokens && a.index_bytes != 0 ? place_all(a, state) : open_routing(a, state.tokens))) return;
  const ThroughWorkspace way(state.tokens);
  switch (a.step) {
    case kPackTokens:
      write_layouts(a, kTokensOut, kTokensIn);
      return send_tokens(a, way, state.jobs);
    case kUnpackTokens:
      return receive_tokens(a, way, state.tokens, state.jobs);
    case kPackRows:
      write_layouts(a, kRowsOut, kRowsIn);
      return send_rows(a, way, state.tokens, state.jobs);
    case kAddRows:
      return receive_rows(a, way, state.jobs);
    case kWeighRows:
      return weigh_gradients(a, way, state);
  }
}
