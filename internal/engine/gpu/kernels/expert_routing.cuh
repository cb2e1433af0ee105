// Works out where the tokens and rows of a dispatch belong. Package call explains entries, orders and the routing.
//
// A block has a share of each rank's tokens, and places only those. It counts all entries itself, so no block waits
// for another.
#pragma once
#include "link.cuh"

constexpr u32 kMaxThreads = 512;
constexpr u32 kEntriesPerPack = kPackBytes / sizeof(u16);
constexpr u16 kNoKey = 0xffff;

// Each rank's number of tokens, and the largest.
struct TokenCounts {
  u32 most;
  u32 of[kMaxExperts];
};

// What a counting sort keeps in shared memory. The first two are by key.
struct Sorting {
  u32 start[kMaxExperts + 1], next[kMaxExperts];
  u32 groups[kMaxExperts / kWarp];
  // A tile is an entry for each thread. Those with a key are listed with their thread, in any order, and placed by
  // thread.
  alignas(Pack) u32 listed[kMaxThreads];
  u32 placed[kMaxThreads];
  u32 ever_listed;
};

struct Range {
  u32 first, count;
};

DEVICE u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }

// Goes through jobs of so many units each in equal steps, without dividing again.
struct Walk {
  u32 job, unit;
  DEVICE Walk(u32 index, u32 units) : job(index / units), unit(index % units) {}
  DEVICE void advance(const Walk& step, u32 units) {
    job += step.job;
    unit += step.unit;
    if (unit >= units) unit -= units, job++;
  }
};

// How many of the values lie in [from, to).
DEVICE u32 count_between(const u32* values, u32 count, u32 from, u32 to) {
  u32 between = 0;
#pragma unroll 8
  for (u32 i = 0; i < count; i++) between += values[i] - from < to - from;
  return between;
}

// This block's share of a rank's tokens. Ranks start at different blocks, which spreads short batches.
DEVICE Range share_of(const ExpertArgs& a, u32 rank, u32 tokens) {
  const u32 span = ceil_div(tokens, gridDim.x), place = (blockIdx.x + rank * gridDim.x / a.ranks) % gridDim.x;
  return {place * span, within(place * span, span, tokens)};
}

// The thread's index for loads that should not wait behind those of the first warp, which serves the peers.
DEVICE u32 counted_from_second_warp() { return (threadIdx.x < kWarp ? blockDim.x : 0) + threadIdx.x - kWarp; }

DEVICE u32 max_entries(const ExpertArgs& a) { return a.max_tokens * a.top_k; }

// Reports a problem. It then claims every block, which keeps the kernels behind this one from sending anything.
OUTLINED void refuse(const Comm& comm, u32 problem, u64 token, u64 got, u64 limit) {
  report(comm.status, comm.troubled, kBadRouting, problem, 0, token, got, limit);
  for (u32 block = 0; block < comm.max_blocks; block++) store_relaxed(&comm.blocks[block].busy, 1);
}

DEVICE i64 expert_at(const ExpertArgs& a, u32 entry) {
  return a.index_bytes == 8 ? ((const i64*)a.ids)[entry] : ((const int*)a.ids)[entry];
}

DEVICE bool is_expert(const ExpertArgs& a, i64 expert) { return u64(expert) < a.experts; }

// Has store(offset, pack) write the rank's entries as they travel, for those packs that this thread takes: from
// `first`, in steps of `stride`. It returns false if an expert is out of range.
template <bool kMarksRepeats, class Store>
DEVICE bool list_entries(const ExpertArgs& a, u32 first, u32 stride, Store store) {
  const u32 entries = a.token_count * a.top_k;
  u32 bad = kNowhere;
  if (first == 0) store(0, Pack{{a.token_count}});
  for (u32 pack = first; pack * kEntriesPerPack < entries; pack += stride) {
    Pack p = {};
#pragma unroll
    for (u32 i = 0; i < kEntriesPerPack; i++) {
      const u32 entry = pack * kEntriesPerPack + i;
      const i64 expert = entry < entries ? expert_at(a, entry) : -1;
      if (expert != -1 && !is_expert(a, expert)) bad = smaller(bad, entry);
      u32 code = is_expert(a, expert) ? u32(expert) : kDroppedEntry;
      if (kMarksRepeats && code != kDroppedEntry) {
        const u32 lowest = code / a.local * a.local;
#pragma unroll 1
        for (u32 earlier = entry - entry % a.top_k; earlier < entry; earlier++) {
          if (u64(expert_at(a, earlier) - lowest) < a.local) code |= kRepeatedRank;
        }
      }
      p.word[i / 2] |= code << (i % 2 * 16);
    }
    store(kEntriesHeaderBytes + pack * kPackBytes, p);
  }
  if (bad != kNowhere) refuse(a.call.comm, kExpertOutOfRange, bad / a.top_k, expert_at(a, bad), a.experts);
  return bad == kNowhere;
}

// Keeps the experts of the block's own tokens in the routing.
DEVICE void keep_own_entries(const ExpertArgs& a) {
  const Range own = share_of(a, a.rank, a.token_count);
  for (u32 i = counted_from_second_warp(); i < own.count * a.top_k; i += blockDim.x) {
    const i64 expert = expert_at(a, own.first * a.top_k + i);
    a.own[own.first * a.top_k + i] = is_expert(a, expert) ? u32(expert) : kNowhere;
  }
}

DEVICE void find_most(const ExpertArgs& a, TokenCounts& tokens) {
  u32 most = 0;
  for (u32 rank = 0; rank < a.ranks; rank++) most = tokens.of[rank] > most ? tokens.of[rank] : most;
  tokens.most = most;  // every thread stores the same
}

// Takes each rank's count from words that are `stride` bytes apart. It has a barrier.
DEVICE void load_token_counts(const ExpertArgs& a, const void* first, u64 stride, TokenCounts& tokens) {
  for (u32 rank = counted_from_second_warp(); rank < a.ranks; rank += blockDim.x) {
    tokens.of[rank] = smaller(load_unit<u32>((const char*)first + rank * stride), a.max_tokens);
  }
  sync_block();
  find_most(a, tokens);
}

// Loads the counts of a routing that exists, and returns false if it does not suit the call.
DEVICE bool open_routing(const ExpertArgs& a, TokenCounts& tokens) {
  const u32 seal = a.routing[kRoutingSeal], rows = a.routing[kRoutingRows], own = a.routing[kRoutingTokens + a.rank];
  load_token_counts(a, a.routing + kRoutingTokens, sizeof(u32), tokens);
  if (seal == a.seal && own == a.token_count && rows <= a.row_limit) return true;
  if (threadIdx.x != 0) return false;
  if (seal != a.seal) {
    refuse(a.call.comm, kNoRouting, 0, 0, 0);
  } else if (own != a.token_count) {
    refuse(a.call.comm, kOtherTokenCount, 0, a.token_count, own);
  } else {
    refuse(a.call.comm, kTooManyRows, 0, rows, a.row_limit);
  }
  return false;
}

// An order sorts entries by a key, and keeps those with the same key as they were.
DEVICE u32 key_of(const ExpertArgs& a, u32 order, u32 rank, u32 code) {
  const u32 expert = code & ~kRepeatedRank;
  if (expert >= a.experts || (expert != code && (order == kTokensIn || order == kTokensOut))) return kNoKey;
  if (order >= kTokensOut) return expert / a.local;
  const u32 local = expert - a.rank * a.local;
  return local >= a.local ? kNoKey : order == kByExpert ? local * a.ranks + rank : rank;
}

// Leaves each key's number of entries in start, and how many of those precede the block's share in next.
DEVICE void count_keys(const ExpertArgs& a, u32 order, Range ranks, const char* lists, const TokenCounts& tokens,
                       Sorting& s) {
  constexpr u32 kLoads = 4;
  const u32 packs = ceil_div(tokens.most * a.top_k, kEntriesPerPack);
  if (packs == 0) return;
  auto exists = [&](const Walk& at) {
    return at.job < ranks.count && at.unit * kEntriesPerPack < tokens.of[ranks.first + at.job] * a.top_k;
  };
  const Walk step(blockDim.x, packs);
  for (Walk reading(threadIdx.x, packs), counting = reading; counting.job < ranks.count;) {
    Pack loaded[kLoads];
#pragma unroll
    for (u32 i = 0; i < kLoads; i++, reading.advance(step, packs)) {
      const char* list = lists + u64(ranks.first + reading.job) * a.entries_bytes + kEntriesHeaderBytes;
      loaded[i] = {};
      if (exists(reading)) loaded[i] = load_pack(list + reading.unit * kPackBytes);
    }
#pragma unroll 1
    for (u32 i = 0; i < kLoads && counting.job < ranks.count; i++, counting.advance(step, packs)) {
      const Pack p = loaded[0];
#pragma unroll
      for (u32 j = 1; j < kLoads; j++) loaded[j - 1] = loaded[j];
      if (!exists(counting)) continue;
      const u32 rank = ranks.first + counting.job, first = share_of(a, rank, tokens.of[rank]).first * a.top_k;
#pragma unroll
      for (u32 j = 0; j < kEntriesPerPack; j++) {
        const u32 key = key_of(a, order, rank, u16(p.word[j / 2] >> (j % 2 * 16)));
        if (key == kNoKey) continue;
        add_shared(&s.start[key], 1);
        if (counting.unit * kEntriesPerPack + j < first) add_shared(&s.next[key], 1);
      }
    }
  }
}

// Turns the counts into places: start then says where each key begins, and next where the block's share of it does.
DEVICE void add_up_keys(u32 keys, Sorting& s) {
  for (u32 done = 0; done + threadIdx.x / kWarp * kWarp < keys; done += blockDim.x) {
    const u32 key = done + threadIdx.x;
    u32 sum = key < keys ? s.start[key] : 0, before = 0;
#pragma unroll
    for (u32 mask = 1; mask < kWarp; mask *= 2) {
      const u32 others = shuffle_xor(sum, mask);
      sum += others;
      before += key & mask ? others : 0;
    }
    s.start[key] = before;
    s.groups[key / kWarp] = sum;
  }
  sync_shared();
  for (u32 key = threadIdx.x; key <= keys; key += blockDim.x) {
    u32 start = key < keys ? s.start[key] : 0;
    for (u32 group = 0; group < (key < keys ? key / kWarp : ceil_div(keys, kWarp)); group++) {
      start += s.groups[group];
    }
    s.start[key] = start;
    if (key < keys) s.next[key] += start;
  }
  sync_shared();
}

// Writes the places of the block's entries in one order, and leaves where each key starts in s.start.
DEVICE void place_entries(const ExpertArgs& a, u32 order, const char* lists, const TokenCounts& tokens, Sorting& s) {
  const Range ranks = order < kTokensOut ? Range{0, a.ranks} : Range{a.rank, 1};
  const u32 keys = order == kByExpert ? a.experts : a.ranks;
  for (u32 key = threadIdx.x; key < keys; key += blockDim.x) s.start[key] = s.next[key] = 0;
  if (keeps_books()) s.ever_listed = 0;
  sync_shared();
  count_keys(a, order, ranks, lists, tokens, s);
  sync_shared();
  add_up_keys(keys, s);

  const u32 span = ceil_div(tokens.most, gridDim.x) * a.top_k;
  for (u32 done = 0, earlier = 0; done < ranks.count * span; done += blockDim.x) {
    const u32 nth = (done + threadIdx.x) / span, index = (done + threadIdx.x) % span, rank = ranks.first + nth;
    const Range share = nth < ranks.count ? share_of(a, rank, tokens.of[rank]) : Range{};
    const u32 entry = share.first * a.top_k + index;
    const bool exists = index < share.count * a.top_k;
    const char* code = lists + u64(rank) * a.entries_bytes + kEntriesHeaderBytes + entry * sizeof(u16);
    const u32 key = exists ? key_of(a, order, rank, load_unit<u16>(code)) : kNoKey;
    if (key != kNoKey) s.listed[add_shared(&s.ever_listed, 1) - earlier] = key << 16 | threadIdx.x;
    sync_shared();
    const u32 count = s.ever_listed - earlier;
    if (earlier += count; threadIdx.x < count) {
      const u32 own = s.listed[threadIdx.x];
      s.placed[u16(own)] = s.next[own >> 16] + count_between(s.listed, count, own >> 16 << 16, own);
    }
    sync_shared();
    if (exists) a.places[order][nth * max_entries(a) + entry] = key == kNoKey ? kNowhere : s.placed[threadIdx.x];
    if (key != kNoKey) add_shared(&s.next[key], 1);
  }
}

DEVICE bool rows_fit(const ExpertArgs& a, u32 rows) {
  if (rows > a.row_limit && threadIdx.x == 0) refuse(a.call.comm, kTooManyRows, 0, rows, a.row_limit);
  return rows <= a.row_limit;
}

// One block writes the words that start a routing.
DEVICE void seal_routing(const ExpertArgs& a, const TokenCounts& tokens, u32 number, u32 rows) {
  for (u32 rank = threadIdx.x; rank < a.ranks; rank += blockDim.x) a.routing[kRoutingTokens + rank] = tokens.of[rank];
  if (!keeps_books()) return;
  a.routing[kRoutingSeal] = a.seal;
  a.routing[kRoutingCall] = number;
  a.routing[kRoutingRows] = rows;
}

// Places the rows, and completes the routing and the counts. It returns false if the rows do not fit.
DEVICE bool place_rows(const ExpertArgs& a, const char* lists, u32 number, TokenCounts& tokens, Sorting& s) {
  load_token_counts(a, lists, a.entries_bytes, tokens);
  place_entries(a, kByExpert, lists, tokens, s);
  const u32 rows = s.start[a.experts];
  if (!rows_fit(a, rows)) return false;
  if (blockIdx.x == 0) {
    for (u32 i = threadIdx.x; i < a.local; i += blockDim.x) {
      a.counts[i] = s.start[(i + 1) * a.ranks] - s.start[i * a.ranks];
    }
    seal_routing(a, tokens, number, rows);
  }
  sync_block();
  return true;
}
