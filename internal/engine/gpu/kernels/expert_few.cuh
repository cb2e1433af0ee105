// Dispatch and combine of a few tokens, whose time is all latency.
//
// A token is cut into columns of one pack for each lane of a warp. The blocks take these units in rotation, the same on
// every rank, and every block keeps all ranks' places in shared memory. Each word travels with the call's number
// beside it as a flag, in memory that holds nothing else, so no fence precedes the one header.
#pragma once
#include "expert_stages.cuh"

// A dispatch's first header has the rank's number of tokens in these bits, and all of them set if it has more than a
// few.
constexpr u32 kManyTokens = 31;
static_assert(kFewTokens < kManyTokens);
constexpr u32 kColumnBytes = kWarp * kPackBytes;

// An entry's index counts few_entries() for each rank.
struct FewEntries {
  alignas(Pack)
      u32 listed[kMaxFewEntries];  // those for this rank's experts, as the local expert and the index, in any order
  u32 rows[kMaxFewEntries];
  u32 count;
  // These three are for the rank's own entries.
  u16 experts[kFewTokens * kMaxTopK];
  u16 peers[kFewTokens * kMaxTopK];
  float weights[kFewTokens * kMaxTopK];
  // These have a bit for each choice of the rank's own tokens: its row is on this rank, or comes from a peer.
  u32 kept[kFewTokens], received[kFewTokens];
};

DEVICE u32 few_entries(const ExpertArgs& a) { return a.few_tokens * a.top_k; }

// The nth unit of this block. `pack` is the lane's own, and may lie beyond the end of the token.
struct Unit {
  u32 token, pack;

  DEVICE Unit(const ExpertArgs& a, u32 nth) {
    const u32 unit = nth * gridDim.x + blockIdx.x;
    token = unit / a.columns;
    pack = (unit - token * a.columns) * kWarp + threadIdx.x % kWarp;
  }
  DEVICE u32 offset() const { return pack * kPackBytes; }
  DEVICE bool exists(const ExpertArgs& a) const { return offset() < a.row_bytes; }
};

DEVICE bool has_unit(const ExpertArgs& a, u32 nth, u32 tokens) {
  return nth * gridDim.x + blockIdx.x < tokens * a.columns;
}

// A block's flagged memory has each rank's entries, and then the parts of its units: a part for each sender in a
// dispatch, and for each choice in a combine. A part is two columns, with half the words of each pack in each.
struct Flagged {
  const ExpertArgs& a;
  Peer* peers;
  u32 flag;

  DEVICE char* memory(u32 receiver) const { return peers[receiver].share; }
  DEVICE u64* entry(u32 receiver, u32 index) const { return (u64*)memory(receiver) + index; }
  DEVICE char* part(u32 receiver, u32 nth, u32 part) const {
    const u32 index = nth * a.unit_parts + part;
    return memory(receiver) +
           (kMaxFewEntries * u32(sizeof(u64)) + index * 2 * kColumnBytes + threadIdx.x % kWarp * kPackBytes);
  }

  DEVICE void store(char* to, Pack p, bool whole) const {
    store_flagged(to, {{p.word[0], flag, p.word[1], flag}});
    if (whole) store_flagged(to + kColumnBytes, {{p.word[2], flag, p.word[3], flag}});
  }

  // A load and its check are apart, so that several loads can be under way.
  DEVICE u32 late(Pack half) const { return (half.word[1] ^ flag) | (half.word[3] ^ flag); }
};

// Dispatch.

// Returns false if an expert is out of range. Every block writes the routing's copy, which the rounds may then need.
DEVICE bool note_own_entries(const ExpertArgs& a, FewEntries& f) {
  bool valid = true;
  if (keeps_books()) f.count = 0;
  for (u32 i = counted_from_second_warp(); i < a.token_count * a.top_k; i += blockDim.x) {
    const i64 expert = expert_at(a, i);
    valid &= expert == -1 || is_expert(a, expert);
    a.own[i] = is_expert(a, expert) ? u32(expert) : kNowhere;
    f.experts[i] = is_expert(a, expert) ? u16(expert) : kNoKey;
    f.peers[i] = is_expert(a, expert) ? u16(u32(expert) / a.local) : kNoKey;
  }
  return valid;
}

// Lanes that share a scale.
DEVICE u32 scaled_lanes(const ExpertArgs& a) { return kScaledLength * type_bytes(a.call.type) / kPackBytes; }

// Of 8-bit floats, only the first lane with each scale has anything in the upper half of its pack.
DEVICE bool is_whole(const ExpertArgs& a) { return !encodes(a) || (threadIdx.x & (scaled_lanes(a) - 1)) == 0; }

DEVICE void send_few_tokens(const Flagged& flagged, const FewEntries& f) {
  const ExpertArgs& a = flagged.a;
  for (u32 i = blockDim.x - 1 - threadIdx.x; i < a.token_count * a.top_k; i += blockDim.x) {
#pragma unroll 1
    for (u32 peer = 0; peer < a.ranks; peer++) {
      store_relaxed(flagged.entry(peer, a.rank * few_entries(a) + i), u64(flagged.flag) << 32 | f.experts[i]);
    }
  }
  for (u32 nth = counted_from_second_warp() / kWarp; has_unit(a, nth, a.token_count); nth += blockDim.x / kWarp) {
    const Unit unit(a, nth);
    Pack p = {};
    if (unit.exists(a)) p = load_pack(token_at(a, unit.token) + unit.offset());
    u64 reached = 0;
    for (u32 choice = 0; choice < a.top_k; choice++) {
      const u32 peer = f.peers[unit.token * a.top_k + choice];
      reached |= u64(peer != kNoKey) << peer % kMaxMembers;
    }
    if (encodes(a)) p = FOR_TYPE(a.call.type, encoded, a, p);
    const bool whole = is_whole(a);
#pragma unroll 1
    for (u32 peer = 0; reached != 0 && unit.exists(a); peer++, reached >>= 1) {
      if (reached % 2 == 0) continue;
      flagged.store(flagged.part(peer, nth, a.rank), p, whole);
      if (unit.pack == 0) add_shared(&flagged.peers[peer].sent, 1);
    }
  }
}

// As place_rows.
DEVICE bool place_few_rows(const Flagged& flagged, const TokenCounts& tokens, FewEntries& f) {
  const ExpertArgs& a = flagged.a;
  for (u32 i = threadIdx.x; i < a.ranks * few_entries(a); i += blockDim.x) {
    const u32 rank = i / few_entries(a), entry = i - rank * few_entries(a);
    if (entry >= tokens.of[rank] * a.top_k) continue;
    u64 word;
    await_flagged(a.call.comm, [&] { return (word = load_relaxed(flagged.entry(a.rank, i))) >> 32 == flagged.flag; });
    const u32 local = u32(word) - a.rank * a.local;
    f.rows[i] = kNowhere;
    if (local < a.local) f.listed[add_shared(&f.count, 1)] = local << 16 | i;
  }
  sync_shared();
  if (!rows_fit(a, f.count)) return false;
  for (u32 i = threadIdx.x; i < f.count; i += blockDim.x)
    f.rows[u16(f.listed[i])] = count_between(f.listed, f.count, 0, f.listed[i]);
  sync_shared();
  return true;
}

// The last block has the fewest units, and its last warps have none.
DEVICE void write_few_routing(const Flagged& flagged, const TokenCounts& tokens, const FewEntries& f) {
  const ExpertArgs& a = flagged.a;
  if (blockIdx.x != gridDim.x - 1) return;
  for (u32 i = blockDim.x - 1 - threadIdx.x; i < a.local; i += blockDim.x) {
    a.counts[i] = count_between(f.listed, f.count, i << 16, (i + 1) << 16);
  }
  for (u32 i = threadIdx.x; i < a.ranks * few_entries(a); i += blockDim.x) {
    const u32 rank = i / few_entries(a), entry = i - rank * few_entries(a);
    if (entry < tokens.of[rank] * a.top_k) a.places[kByExpert][rank * max_entries(a) + entry] = f.rows[i];
  }
  seal_routing(a, tokens, flagged.flag, f.count);
}

// Has a warp call work(rank, nth, unit, rows) for each of the block's units of each rank's tokens.
template <class Work>
DEVICE void for_all_units(const ExpertArgs& a, const TokenCounts& tokens, const FewEntries& f, Work work) {
  for (u32 job = threadIdx.x / kWarp;; job += blockDim.x / kWarp) {
    const u32 nth = job / a.ranks, rank = job - nth * a.ranks;
    if (!has_unit(a, nth, tokens.most)) return;
    const Unit unit(a, nth);
    if (unit.token < tokens.of[rank] && unit.exists(a))
      work(rank, nth, unit, &f.rows[rank * few_entries(a) + unit.token * a.top_k]);
  }
}

DEVICE void receive_few_tokens(const Flagged& flagged, const TokenCounts& tokens, const FewEntries& f) {
  const ExpertArgs& a = flagged.a;
  for_all_units(a, tokens, f, [&](u32 rank, u32 nth, const Unit& unit, const u32* rows) {
    const char* from = flagged.part(a.rank, nth, rank);
    const bool whole = is_whole(a);
    Pack low, high = {{0, flagged.flag, 0, flagged.flag}};
    auto load = [&] {
      low = load_flagged(from);
      if (whole) high = load_flagged(from + kColumnBytes);
    };
    load();  // which then overlaps the look at the rows
    u32 chosen = 0;
    for (u32 choice = 0; choice < a.top_k; choice++) chosen |= u32(rows[choice] != kNowhere) << choice;
    if (chosen == 0) return;
    await_flagged(a.call.comm, [&] { return (flagged.late(low) | flagged.late(high)) == 0 || (load(), false); });
    const Pack p = {{low.word[0], low.word[2], high.word[0], high.word[2]}};
#pragma unroll 1
    for (; chosen != 0; rows++, chosen >>= 1) {
      if (chosen % 2 == 0) continue;
      char* row = row_at(a, *rows);
      encodes(a) ? store_encoded(row, a.scales + u64(*rows) * (a.hidden / kScaledLength), unit.pack, scaled_lanes(a), p)
                 : store_pack(row + unit.offset(), p);
    }
  });
}

// Combine.

// It does not know the ranks' counts yet, and so loads whatever a few tokens could have.
DEVICE void load_few_routing(const ExpertArgs& a, FewEntries& f) {
  for (u32 i = counted_from_second_warp(); i < a.ranks * few_entries(a); i += blockDim.x) {
    const u32 rank = i / few_entries(a), entry = i - rank * few_entries(a), row = row_of(a, rank, entry);
    if (rank == a.rank && entry < a.token_count * a.top_k) {
      const u32 expert = a.own[entry];
      f.weights[entry] = a.weights ? a.weights[entry] : 1.0f;
      f.peers[entry] = expert < a.experts ? u16(expert / a.local) : kNoKey;
    }
    f.rows[i] = row;
  }
}

// The last warp does this while the first ones send.
DEVICE void find_sources(const ExpertArgs& a, FewEntries& f) {
  const u32 token = blockDim.x - 1 - threadIdx.x;
  if (token >= a.token_count) return;
  u32 kept = 0, received = 0;
  for (u32 choice = 0, entry = token * a.top_k; choice < a.top_k; choice++, entry++) {
    const u32 peer = f.peers[entry], row = f.rows[a.rank * few_entries(a) + entry];
    kept |= u32(peer == a.rank && row < a.row_limit) << choice;
    received |= u32(peer != a.rank && peer != kNoKey) << choice;
  }
  f.kept[token] = kept, f.received[token] = received;
}

DEVICE void send_few_rows(const Flagged& flagged, const TokenCounts& tokens, const FewEntries& f) {
  constexpr u32 kLoads = 8;
  const ExpertArgs& a = flagged.a;
  for_all_units(a, tokens, f, [&](u32 peer, u32 nth, const Unit& unit, const u32* rows) {
    const char* column = a.rows + unit.offset();
    char* parts = flagged.part(peer, nth, 0);
#pragma unroll 1
    for (u32 done = 0; done < a.top_k && peer != a.rank; done += kLoads) {
      Pack loaded[kLoads];
      u32 present = 0, sent = 0;
#pragma unroll
      for (u32 i = 0; i < kLoads; i++) {
        const u32 row = done + i < a.top_k ? rows[done + i] : kNowhere;
        loaded[i] = {};
        if (row < a.row_limit) loaded[i] = load_pack(column + u64(row) * a.row_bytes), present |= 1 << i, sent++;
      }
#pragma unroll
      for (u32 i = 0; i < kLoads; i++) {
        if (present >> i & 1) flagged.store(parts + (done + i) * 2 * kColumnBytes, loaded[i], true);
      }
      if (unit.pack == 0) add_shared(&flagged.peers[peer].sent, sent);
    }
  });
}

// Two warps share a unit, and each adds one half of its packs. That leaves a thread registers for eight rows at once.
template <class Math>
DEVICE void add_few_rows(const Flagged& flagged, const FewEntries& f) {
  constexpr u32 kLoads = 8;
  const ExpertArgs& a = flagged.a;
  for (u32 job = threadIdx.x / kWarp; has_unit(a, job / 2, a.token_count); job += blockDim.x / kWarp) {
    const Unit unit(a, job / 2);
    if (!unit.exists(a)) continue;
    const u32 half = job % 2, first = unit.token * a.top_k;
    const char* parts = flagged.part(a.rank, job / 2, 0) + half * kColumnBytes;
    const char* column = a.rows + unit.offset();
    const u32* rows = &f.rows[a.rank * few_entries(a) + first];
    Math total = widened<Math>({});
#pragma unroll 1
    for (u32 done = 0; done < a.top_k; done += kLoads) {
      const u32 kept = f.kept[unit.token] >> done, received = f.received[unit.token] >> done;
      Pack loaded[kLoads];
      await_flagged(a.call.comm, [&] {
#pragma unroll
        for (u32 i = 0; i < kLoads; i++) {
          const char* from =
              kept >> i & 1 ? column + u64(rows[done + i]) * a.row_bytes : parts + (done + i) * 2 * kColumnBytes;
          loaded[i] = {};
          if ((kept | received) >> i & 1) loaded[i] = load_flagged(from);
        }
        u32 late = 0;
#pragma unroll
        for (u32 i = 0; i < kLoads; i++) late |= received >> i & 1 ? flagged.late(loaded[i]) : 0;
        return late == 0;
      });
#pragma unroll
      for (u32 i = 0; i < kLoads; i++) {
        const Pack& p = loaded[i];
        const Pack term =
            received >> i & 1 ? Pack{{p.word[0], p.word[2]}} : from_halves(half ? half_of(p, 1) : half_of(p, 0), 0);
        if ((kept | received) >> i & 1) add_weighted(total, term, f.weights[first + done + i]);
      }
    }
    ((u64*)(token_at(a, unit.token) + unit.offset()))[half] = half_of(total.finish_simply(0), 0);
  }
}
