// How a call's blocks find all ranks' buffers, and work on them in place. Thread r looks after rank r.
#pragma once
#include "grid_moves.cuh"
#include "link.cuh"

DEVICE bool serves_peer(const Comm& comm) { return threadIdx.x < comm.size && threadIdx.x != comm.rank; }

DEVICE u64 message_signature(const Collective& call, const Session& s) { return s.signature + call.part_bytes; }

// A block's first header says whether its rank's buffers are in windows, by flipping this bit of the
// signature. So ranks need not know what the others have registered, or had when they captured a graph.
constexpr u64 kInWindows = 1;

// A move's length has 31 bits, so a longer chunk is moved in spans.
constexpr u32 kDirectSpan = 1u << 30;

struct Buffers {
  char* at[2][kMaxRanks];  // by place, then rank
  bool reachable[2];       // this rank's
  u32 next_bundle[2];

  DEVICE bool in_windows() const { return reachable[kInput] && reachable[kOutput]; }
};

// Comes before the call is counted, and a barrier must follow.
//
// The host may grant a loan while a kernel runs, and all blocks must see the same. So block 0 only marks the grant
// with its call's number, and later calls use it.
DEVICE void check_reach(const Comm& comm, const Reach& reach, Buffers& buffers) {
  const u32 place = threadIdx.x - kWarp;  // the first warp has the links to load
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

// Like a header's words, those of the locations each carry a stamp; a fence in its place would cost microseconds. Few
// messages have locations, so the stamp must differ from memory that was never written.
DEVICE u32 location_stamp(u32 sequence) { return sequence | 1u << 31; }

DEVICE void post_locations(const Link& link, const u64 (&location)[2]) {
  const u32 stamp = location_stamp(link.sent);
  u64* note = link.out->headers[link.sent % kDepth].note;
#pragma unroll
  for (u32 place = kInput; place <= kOutput; place++)
    store_flagged(&note[2 * place], {{u32(location[place]), stamp, u32(location[place] >> 32), stamp}});
}

// Follows await_message. Returns false if that message offers no locations, or the wait for them was aborted.
DEVICE bool await_locations(const Comm& comm, Session& s, u32 peer, u64 signature, u64 (&location)[2]) {
  const u32 sequence = s.links[peer].received - 1, stamp = location_stamp(sequence);
  const Header* header = &s.links[peer].in->headers[sequence % kDepth];
  Patience patience;
  do {
    const bool offered = (load_relaxed(&header->word[0]) ^ signature) & kInWindows;
    u32 late = 0;
#pragma unroll
    for (u32 place = kInput; place <= kOutput; place++) {
      const Pack p = load_flagged(&header->note[2 * place]);
      location[place] = p.word[0] | u64(p.word[2]) << 32;
      late |= (p.word[1] ^ stamp) | (p.word[3] ^ stamp);
    }
    if (!offered || late == 0) {
      patience.end(comm);
      return offered;
    }
  } while (!patience.aborted(comm, kCollective, peer, s.number, 0));
  s.failed = 1;
  return false;
}

enum class Meeting { kInReach, kOutOfReach, kFailed };

// Swaps locations with every peer. If all buffers are in reach, `buffers` then has their addresses.
DEVICE Meeting meet_in_windows(const Collective& call, const Reach& reach, Session& s, Buffers& buffers) {
  const Comm& comm = call.comm;
  const u32 r = threadIdx.x;
  u64 location[2] = {buffers.in_windows() ? reach.location[kInput] : kPrivate, reach.location[kOutput]};
  const bool offers = serves_peer(comm) && await_room(comm, s, r, kDepth - 2);
  if (offers) {
    Link& link = s.links[r];
    const u64 signature = message_signature(call, s);
    release_earlier_kernels();
    post_locations(link, location);
    post_header(link, link.sent++, signature ^ kInWindows);
    if (!await_message(comm, s, r, signature, kInWindows) || !await_locations(comm, s, r, signature, location))
      location[kInput] = kPrivate;
    link.credited = link.sent - 1;  // the peer has finished all earlier calls
  }
  if (r < comm.size && location[kInput] != kPrivate) {
#pragma unroll
    for (u32 place = kInput; place <= kOutput; place++) {
      char* base = reach.windows[(location[place] >> kOffsetBits) * comm.size + r];
      buffers.at[place][r] = base + (location[place] & ((1ull << kOffsetBits) - 1));
    }
  }
  const bool out_of_reach = sync_block_any(r < comm.size && location[kInput] == kPrivate);
  if (!s.failed) return out_of_reach ? Meeting::kOutOfReach : Meeting::kInReach;
  // The caller is about to get its buffers back, so a peer that comes late must not find them offered.
  if (offers) post_header(s.links[r], s.links[r].sent + kDepth - 1, 0);
  return Meeting::kFailed;
}

// Makes a call's moves between the ranks' buffers, and waits until the peers have made theirs. False if it was aborted.
// prepare(from) fills in rank r's part of the table for a span of the chunk, and returns its addresses, or-ed.
template <class Math, class Prepare>
DEVICE bool move_in_windows(const Collective& call, const Reach& reach, Session& s, Buffers& buffers, Moves& table,
                            Batch batch, Prepare prepare) {
  const Comm& comm = call.comm;
  const u32 r = threadIdx.x;
#pragma unroll 1
  for (u64 from = 0; from < call.chunk_bytes; from += kDirectSpan) {
    const bool ragged = sync_block_any(r < comm.size && prepare(from) % kPackBytes != 0);
    // There is one count, and blocks may be in different spans.
    make_grid_moves<Math>(table, batch, ragged, {from == 0 ? reach.drawn : nullptr, buffers.next_bundle});
    sync_block();  // before the table changes, or the peers hear that the block has finished with their buffers
  }
  if (serves_peer(comm)) {
    publish(s.links[r], s.links[r].sent++, message_signature(call, s));
    await_message(comm, s, r, message_signature(call, s));
    release(s.links[r], s.links[r].received);
  }
  return !sync_block_any(serves_peer(comm) && s.failed);
}
