// The stages that send and receive tokens and rows, and the Ways on which they meet. experts.cu has the protocol.
#pragma once
#include "expert_rows.cuh"

struct Peer {
  char* share;  // this block's, of the peer's region
  u64 shift;    // from this rank's addresses of its rows to the peer's, or kPrivate
  u32 sent;     // tokens or rows
};

// A block takes `length` tokens of each rank at once, from `skipped` into its share.
struct Stretch {
  u32 skipped, length;

  DEVICE Range of(const ExpertArgs& a, u32 rank, u32 tokens) const {
    const Range share = share_of(a, rank, tokens);
    return {share.first + skipped, within(skipped, length, share.count)};
  }
};

// A Way gives the address of an entry's token or row, or null. `peer` is the other rank, and `nth` counts the tokens
// of the stretch.
struct ThroughSlots : Stretch {
  u64 slot;  // its offset in a share
  Peer* peers;

  DEVICE ThroughSlots(const ExpertArgs& a, u32 round, Peer* peers)
      : Stretch{round * a.round_tokens, a.round_tokens},
        slot(a.flagged_bytes + round % kExpertSlots * a.round_bytes),
        peers(peers) {}

  DEVICE char* token(const ExpertArgs& a, u32 receiver, u32 sender, u32 nth) const {
    return peers[receiver].share + slot + u64(sender * length + nth) * a.wire_bytes;
  }
  DEVICE char* token_out(const ExpertArgs& a, u32 peer, u32 nth, u32 entry) const {
    bool repeats = false;
    for (u32 earlier = entry - entry % a.top_k; earlier < entry; earlier++) {
      repeats |= a.own[earlier] - peer * a.local < a.local;
    }
    if (repeats) return nullptr;
    add_shared(&peers[peer].sent, 1);
    return token(a, peer, a.rank, nth);
  }
  DEVICE char* token_in(const ExpertArgs& a, u32 peer, u32 nth, u32) const { return token(a, a.rank, peer, nth); }
  DEVICE char* row(const ExpertArgs& a, u32 receiver, u32 index) const {
    return peers[receiver].share + slot + u64(index) * a.row_bytes;
  }
  // The addresses are at the end of the slot. Zero stands for a copy.
  DEVICE u64* address(const ExpertArgs& a, u32 receiver, u32 index) const {
    return (u64*)(peers[receiver].share + slot + a.round_bytes) - 1 - index;
  }
  DEVICE char* row_out(const ExpertArgs& a, u32 peer, u32 nth, u32 entry, const char* own) const {
    const u32 index = nth * a.top_k + entry % a.top_k;
    const u64 shift = peers[peer].shift;
    add_shared(&peers[peer].sent, 1);
    store_relaxed(address(a, peer, index), shift == kPrivate ? 0 : u64(own) + shift);
    return shift == kPrivate ? row(a, peer, index) : nullptr;
  }
  DEVICE char* row_in(const ExpertArgs& a, u32 nth, u32 entry) const {
    const u32 index = nth * a.top_k + entry % a.top_k;
    const u64 given = load_unit<u64>(address(a, a.rank, index));
    return given != 0 ? (char*)given : row(a, a.rank, index);
  }
};

struct ThroughWorkspace : Stretch {
  DEVICE explicit ThroughWorkspace(const TokenCounts& tokens) : Stretch{0, ceil_div(tokens.most, gridDim.x)} {}

  static DEVICE char* own_side(const ExpertArgs& a, u32 order, u32 entry) {
    const u32 place = a.places[order][entry];
    return place < max_entries(a) ? a.token_side + u64(place) * a.wire_bytes : nullptr;
  }
  static DEVICE char* expert_side(const ExpertArgs& a, u32 order, u32 peer, u32 entry) {
    const u32 place = a.places[order][peer * max_entries(a) + entry];
    return place < a.max_rows ? a.expert_side + u64(place) * a.wire_bytes : nullptr;
  }
  DEVICE char* token_out(const ExpertArgs& a, u32 peer, u32, u32 entry) const {
    return peer == a.rank ? expert_side(a, kTokensIn, peer, entry) : own_side(a, kTokensOut, entry);
  }
  // Only the token's first entry for this rank has a place, and only that one's address is used.
  DEVICE char* token_in(const ExpertArgs& a, u32 peer, u32, u32 entry) const {
    char* token = expert_side(a, kTokensIn, peer, entry);
    return token ? token : a.expert_side;
  }
  DEVICE char* row_out(const ExpertArgs& a, u32 peer, u32, u32 entry, const char*) const {
    return expert_side(a, kRowsOut, peer, entry);
  }
  DEVICE char* row_in(const ExpertArgs& a, u32, u32 entry) const { return own_side(a, kRowsIn, entry); }
};

DEVICE bool encodes(const ExpertArgs& a) { return a.row_type != a.call.type; }

DEVICE char* token_at(const ExpertArgs& a, u32 token) { return a.tokens + u64(token) * a.row_bytes; }

DEVICE u32 row_of(const ExpertArgs& a, u32 rank, u32 entry) {
  return a.places[kByExpert][rank * max_entries(a) + entry];
}

DEVICE char* row_at(const ExpertArgs& a, u32 row) {
  return row < a.row_limit ? a.rows + u64(row) * (encodes(a) ? a.hidden : a.row_bytes) : nullptr;
}

// Unless they are encoded, the rank's tokens for its own experts stay where they are.
template <class Way>
DEVICE void send_tokens(const ExpertArgs& a, const Way& way, RowJobs& t) {
  const Range own = way.of(a, a.rank, a.token_count);
  auto describe = [&](u32 nth, u32 choice, RowPart& part) {
    const u32 entry = (own.first + nth) * a.top_k + choice, peer = a.own[entry] / a.local;
    part.one = token_at(a, own.first + nth);
    part.other = peer < a.ranks && (peer != a.rank || encodes(a)) ? way.token_out(a, peer, nth, entry) : nullptr;
  };
  do_jobs<false>(t, own.count, a.top_k, describe,
                 [&] { encodes(a) ? FOR_TYPE(a.call.type, encode_rows, a, t) : spread_rows<false>(t, a.row_bytes); });
}

template <class Way>
DEVICE void receive_tokens(const ExpertArgs& a, const Way& way, const TokenCounts& tokens, RowJobs& t) {
  auto describe = [&](u32 job, u32 choice, RowPart& part) {
    const u32 peer = job / way.length, nth = job % way.length;
    const Range theirs = way.of(a, peer, tokens.of[peer]);
    if (nth >= theirs.count) return;
    const u32 entry = (theirs.first + nth) * a.top_k + choice;
    part.index = row_of(a, peer, entry);
    part.other = row_at(a, part.index);
    part.one = peer == a.rank && !encodes(a) ? token_at(a, theirs.first + nth) : way.token_in(a, peer, nth, entry);
  };
  do_jobs<false>(t, a.ranks * way.length, a.top_k, describe, [&] {
    spread_rows<true>(t, encodes(a) ? a.hidden : a.row_bytes);
    if (encodes(a)) spread_scales(a, t);
  });
}

// Has describe(peer, nth, entry, part) give a job for each entry of a stretch. Neighbouring jobs are different ranks'.
template <class Describe, class Work>
DEVICE void do_entries(const ExpertArgs& a, const Stretch& stretch, const TokenCounts& tokens, RowJobs& t,
                       Describe describe, Work work) {
  auto describe_job = [&](u32 job, u32, RowPart& part) {
    const u32 peer = (job + a.rank) % a.ranks, index = job / a.ranks;
    const Range theirs = stretch.of(a, peer, tokens.of[peer]);
    if (index < theirs.count * a.top_k) describe(peer, index / a.top_k, theirs.first * a.top_k + index, part);
  };
  do_jobs<false>(t, a.ranks * stretch.length * a.top_k, 1, describe_job, work);
}

template <class Way>
DEVICE void send_rows(const ExpertArgs& a, const Way& way, const TokenCounts& tokens, RowJobs& t) {
  auto describe = [&](u32 peer, u32 nth, u32 entry, RowPart& part) {
    part.one = peer == a.rank ? nullptr : row_at(a, row_of(a, peer, entry));
    if (!part.one) return;
    part.other = way.row_out(a, peer, nth, entry, part.one);
  };
  do_entries(a, way, tokens, t, describe, [&] { spread_rows<false>(t, a.row_bytes); });
}

template <class Way>
DEVICE void receive_rows(const ExpertArgs& a, const Way& way, RowJobs& t) {
  const Range own = way.of(a, a.rank, a.token_count);
  auto describe = [&](u32 nth, u32 choice, RowPart& part) {
    const u32 entry = (own.first + nth) * a.top_k + choice, peer = a.own[entry] / a.local;
    char *kept = row_at(a, row_of(a, a.rank, entry)), *received = way.row_in(a, nth, entry);
    part.one = token_at(a, own.first + nth);
    part.weight = a.weights ? a.weights[entry] : 1.0f;
    part.other = peer >= a.ranks ? nullptr : peer == a.rank ? kept : received;
  };
  do_jobs<true>(t, own.count, a.top_k, describe, [&] { FOR_TYPE(a.call.type, add_rows, t, a.row_bytes); });
}
