// How the blocks of a call find out whether all ranks' buffers can be reached, and where. Thread r looks after rank r.
#pragma once
#include "link.cuh"
#include "moves.cuh"

DEVICE bool serves_peer(const Comm& comm) { return threadIdx.x < comm.size && threadIdx.x != comm.rank; }

DEVICE u64 message_signature(const Collective& call, const Session& s) { return s.signature + call.part_bytes; }

// A block's first header says whether its rank's buffers are in windows, by flipping this bit of the
// signature. So ranks need not know what the others have registered, or had when they captured a graph.
constexpr u64 kInWindows = 1;

// A move's length has 31 bits, so a direct round covers this much.
constexpr u32 kDirectSpan = 1u << 30;

// All blocks share a direct move. Were each to take a range of its own, they would together keep more
// pages open than the GPU can translate.
DEVICE Team grid_team() {
  const Team team = block_team();
  return {blockIdx.x * team.size + team.index, gridDim.x * team.size};
}

struct Buffers {
  char* at[2][kMaxRanks];  // by place, then rank
  bool reachable[2];       // this rank's

  DEVICE bool in_windows() const { return reachable[kInput] && reachable[kOutput]; }
};

// Comes before the call is counted, and a barrier must follow.
//
// The host may grant a loan while a kernel runs, and all blocks must see the same. So block 0 only marks the grant
// with its call's number, and later calls use it.
DEVICE void check_reach(const Comm& comm, const Reach& reach, Buffers& buffers) {
  const u32 place = threadIdx.x;
  if (place > kOutput) return;
  const u64 location = place == kInput ? reach.location[kInput] : reach.location[kOutput];
  const u32 row = u32(location >> kOffsetBits);
  buffers.reachable[place] = location != kPrivate;
  if (location == kPrivate || row < kMaxWindows) return;
  u64* grant = &reach.grants[row - kMaxWindows];
  const u64 mark = (comm.blocks[blockIdx.x].calls + 1) | 1ull << 63, seen = load_relaxed(grant);
  if (seen == kGranted && blockIdx.x == 0) store_relaxed(grant, mark);
  buffers.reachable[place] = seen > kGranted && seen != mark;
}

// Swaps locations with every peer, whose links must have room. Returns whether all buffers can be reached; each
// thread then has its rank's addresses. It may set s.failed.
DEVICE bool meet_in_windows(const Collective& call, const Reach& reach, Session& s, Buffers& buffers) {
  const Comm& comm = call.comm;
  const u32 r = threadIdx.x;
  u64 location[2] = {buffers.in_windows() ? reach.location[kInput] : kPrivate, reach.location[kOutput]};
  if (serves_peer(comm)) {
    Link& link = s.links[r];
    const u64 signature = message_signature(call, s);
    store_flagged(link.out->headers[link.sent % kDepth].note, from_halves(location[kInput], location[kOutput]));
    publish(link, link.sent++, signature ^ kInWindows);
    const Header* in = &link.in->headers[link.received % kDepth];
    await_message(comm, s, r, signature, kInWindows);
    const Pack theirs = load_flagged(in->note);
    location[kInput] = (load_relaxed(&in->word[0]) ^ signature) & kInWindows ? half_of(theirs, 0) : kPrivate;
    location[kOutput] = half_of(theirs, 1);
  }
  const bool direct = !sync_block_any(r < comm.size && location[kInput] == kPrivate), failed = s.failed;
  if (failed && serves_peer(comm)) {
    // The caller is about to get its buffers back, so a peer that comes late must not find them offered.
    post_header(s.links[r], s.links[r].sent + kDepth - 1, 0);
  }
  if (direct && !failed && r < comm.size) {
#pragma unroll
    for (u32 place = kInput; place <= kOutput; place++) {
      char* base = reach.windows[(location[place] >> kOffsetBits) * comm.size + r];
      buffers.at[place][r] = base + (location[place] & ((1ull << kOffsetBits) - 1));
    }
  }
  return direct;
}
