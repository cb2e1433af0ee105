// Dispatch and combine. Each has a stage that sends and one that receives, and a Way says where they meet.
//
// Where every rank reaches every other's memory, one kernel runs both, a few tokens a round:
//
//   round r   wait until each peer has released round r - kExpertSlots, and all earlier calls
//             send round r into the peers' slots; in a dispatch, round 0 also has the rank's entries
//             publish it; wait for the peers' round r - 1, receive that, and release it
//
// All peers write to one slot, each to places of its own. That is safe because every pair exchanges a message in every
// round, with or without data, so a release says that the whole slot is free.
//
// A combine's slot also has an address for each entry. A rank whose rows are registered gives that instead of a copy,
// and then stays until its peers have released every round.
//
// If no rank has more than a few tokens, expert_few.cuh has the call instead. In a dispatch, the ranks learn that from
// a message that precedes the rounds. One with a few tokens sends them along, and again in the rounds if need be.
//
// Elsewhere a stage is a step of its own, and an all-to-all carries the packed tokens or rows between the two.
#include "expert_few.cuh"

struct ExpertState {
  // Only a fused kernel has a session, and it has few ranks. Without the overlap, two blocks would not fit on AMD.
  union {
    TokenCounts tokens;
    struct {
      u32 counts_in_use[1 + kMaxMembers];
      Session session;
      Peer peers[kMaxMembers];
    };
  };
  union {
    Sorting sorting;
    RowJobs jobs;
    FewEntries few;
  };
};

// The fused kernels.

DEVICE char* entry_lists(const ExpertArgs& a, const Peer& peer) {
  return peer.share + a.flagged_bytes + kExpertSlots * a.round_bytes;
}

DEVICE u32 rounds_for(const ExpertArgs& a, const TokenCounts& tokens) {
  return tokens.most == 0 ? 1 : ceil_div(ceil_div(tokens.most, gridDim.x), a.round_tokens);
}

DEVICE void release_all(const Comm& comm, Session& s) {
  if (serves_peer(comm)) release(s.links[threadIdx.x], s.links[threadIdx.x].received);
}

// It returns false if the call cannot go on.
template <bool kDispatches>
DEVICE bool run_rounds(const ExpertArgs& a, bool routes, u64 signature, ExpertState& state) {
  const Comm& comm = a.call.comm;
  Session& s = state.session;
  auto await_round = [&] {
    return !sync_block_any(serves_peer(comm) && !await_message(comm, s, threadIdx.x, signature));
  };
  auto to_all = [&](u32 offset, Pack p) {
    for (u32 peer = 0; peer < a.ranks; peer++)
      store_pack(entry_lists(a, state.peers[peer]) + u64(a.rank) * a.entries_bytes + offset, p);
  };
  u32 rounds = routes ? 1 : rounds_for(a, state.tokens);
  for (u32 round = 0; round <= rounds; round++) {
    if (round < rounds) {
      if (sync_block_any(serves_peer(comm) && !await_room(comm, s, threadIdx.x, kExpertSlots - 1))) return false;
      const bool listed =
          round > 0 || !routes || list_entries<false>(a, counted_from_second_warp(), blockDim.x, to_all);
      const ThroughSlots way(a, round, state.peers);
      kDispatches ? send_tokens(a, way, state.jobs) : send_rows(a, way, state.tokens, state.jobs);
      if (sync_block_any(!listed)) return false;
      if (serves_peer(comm)) publish(s.links[threadIdx.x], s.links[threadIdx.x].sent++, signature);
    }
    // The entries are needed at once, because they say how many rounds there are.
    if ((round == 0 ? routes : round > 1 || !routes) && !await_round()) return false;
    if (round == 0) {
      if (routes && !place_rows(a, entry_lists(a, state.peers[a.rank]), u32(s.number), state.tokens, state.sorting))
        return false;
      rounds = rounds_for(a, state.tokens);
      continue;
    }
    if (round == rounds) admit_next_kernel();
    const ThroughSlots way(a, round - 1, state.peers);
    kDispatches ? receive_tokens(a, way, state.tokens, state.jobs) : receive_rows(a, way, state.jobs);
    release_all(comm, s);
  }
  const bool lends = serves_peer(comm) && state.peers[threadIdx.x].shift != kPrivate;
  return kDispatches || !sync_block_any(lends && !await_room(comm, s, threadIdx.x, 0));
}

// Memory that was never written holds the flag zero.
DEVICE bool has_flag(const Session& s) { return u32(s.number) != 0; }

DEVICE bool await_earlier_calls(const Comm& comm, Session& s) {
  return !serves_peer(comm) || await_room(comm, s, threadIdx.x, 0);
}

DEVICE void post_headers(const Comm& comm, Session& s, u64 signature) {
  if (serves_peer(comm)) post_header(s.links[threadIdx.x], s.links[threadIdx.x].sent++, signature);
}

// A barrier must follow.
DEVICE bool open_fused(const ExpertArgs& a, ExpertState& state, bool registered) {
  const Comm& comm = a.call.comm;
  char* region = threadIdx.x < a.ranks ? a.regions[threadIdx.x] : nullptr;
  const bool opened = open_collective(a.call, state.session);
  if (region) state.peers[threadIdx.x].share = region + blockIdx.x * a.block_bytes;
  if (serves_peer(comm)) {
    Peer& peer = state.peers[threadIdx.x];
    peer.shift = registered ? a.buffers.shifts[a.buffers.row[kInput] * comm.width + threadIdx.x] : kPrivate;
    peer.sent = 0;
    in_flight_at_most(state.session.links[threadIdx.x],
                      0);  // which mostly spares await_earlier_calls a wait of its own
  }
  return opened;
}

// The block must have met since it counted what it sent.
DEVICE void close_fused(const ExpertArgs& a, ExpertState& state) {
  const Comm& comm = a.call.comm;
  Session& s = state.session;
  if (serves_peer(comm)) s.links[threadIdx.x].bytes_sent += u64(state.peers[threadIdx.x].sent) * a.wire_bytes;
  record_end(comm, s.number);
  close_links(comm, s);
}

// Tells the peers the rank's number of tokens, with the tokens if they are few, and learns theirs.
DEVICE bool exchange_counts(const Flagged& flagged, bool few, ExpertState& state) {
  const ExpertArgs& a = flagged.a;
  const Comm& comm = a.call.comm;
  Session& s = state.session;
  const u32 count = few ? a.token_count : kManyTokens;
  post_headers(comm, s, (s.signature & ~u64(kManyTokens)) | count);
  if (few) send_few_tokens(flagged, state.few);
  if (threadIdx.x == a.rank) state.tokens.of[a.rank] = count;
  if (sync_block_any(serves_peer(comm) &&
                     !await_message(comm, s, threadIdx.x, s.signature, kManyTokens, &state.tokens.of[threadIdx.x])))
    return false;
  find_most(a, state.tokens);
  return true;
}

KERNEL(dispatch, ExpertArgs, a) {
  SHARED(ExpertState, state);
  const Comm& comm = a.call.comm;
  Session& s = state.session;
  const bool routes = a.index_bytes != 0;
  // Ranks that pass the routings of different dispatches then have different signatures.
  const u32 origin = routes ? 0 : a.routing[kRoutingCall];
  const bool opened = open_fused(a, state, false);
  bool few = routes && a.token_count <= a.few_tokens;
  if (few) {
    few = note_own_entries(a, state.few);  // the rounds report an expert out of range
  } else if (routes) {
    keep_own_entries(a);
  }
  const bool suits = routes || open_routing(a, state.tokens);
  if (sync_block_any(!opened) || !suits) return;
  begin_collective(comm, s);
  few = !sync_block_any(!await_earlier_calls(comm, s) || !few) && has_flag(s);
  if (s.failed) return;

  if (routes) {
    const Flagged flagged{a, state.peers, u32(s.number)};
    if (!exchange_counts(flagged, few, state)) return;
    if (state.tokens.most != kManyTokens) {
      admit_next_kernel();
      if (!place_few_rows(flagged, state.tokens, state.few)) return;
      receive_few_tokens(flagged, state.tokens, state.few);
      write_few_routing(flagged, state.tokens, state.few);
      sync_block();
      release_all(comm, s);
      return close_fused(a, state);
    }
    release_all(comm, s);
  }
  if (run_rounds<true>(a, routes, s.signature + origin, state)) close_fused(a, state);
}

KERNEL(combine, ExpertArgs, a) {
  SHARED(ExpertState, state);
  const Comm& comm = a.call.comm;
  Session& s = state.session;
  const bool registered = a.buffers.row[kInput] != kUnregistered;
  const u32 origin = a.routing[kRoutingCall];
  const bool opened = open_fused(a, state, registered);
  if (a.token_count <= a.few_tokens) load_few_routing(a, state.few);
  const bool suits = open_routing(a, state.tokens);
  if (sync_block_any(!opened) || !suits) return;
  begin_collective(comm, s);
  if (sync_block_any(!await_earlier_calls(comm, s))) return;

  if (state.tokens.most <= a.few_tokens && has_flag(s)) {
    const Flagged flagged{a, state.peers, u32(s.number)};
    post_headers(comm, s, s.signature + origin);
    find_sources(a, state.few);
    send_few_rows(flagged, state.tokens, state.few);
    if (sync_block_any(serves_peer(comm) && !await_message(comm, s, threadIdx.x, s.signature + origin))) return;
    admit_next_kernel();
    FOR_TYPE(a.call.type, add_few_rows, flagged, state.few);
    sync_block();
    release_all(comm, s);
  } else if (run_rounds<false>(a, false, s.signature + origin, state)) {
    if (registered && blockIdx.x == 0 && keeps_books()) add_local(&comm.blocks[0].direct, u64(1));
  } else {
    // The caller is about to get its rows back, so a peer that comes late must not find them offered.
    if (!registered || !serves_peer(comm)) return;
    const Link& link = s.links[threadIdx.x];
    for (u32 sequence = link.credited; sequence != link.sent; sequence++) post_header(link, sequence + kDepth, 0);
    return;
  }
  close_fused(a, state);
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
