// How a call's blocks tell each other where their ranks' registered buffers are. Thread r looks after rank r.
#pragma once
#include "link.cuh"

DEVICE u64 message_signature(const Collective& call, const Session& s) { return s.signature + call.part_bytes; }

// A block's first header says whether it offers its buffers, by flipping this bit of the signature. So ranks need not
// know what the others have registered, or had when they captured a graph.
constexpr u64 kOffersBuffers = 1;

struct Buffers {
  char* at[2][kMaxMembers];  // by place, then rank
  u32 next_bundle[2];
};

DEVICE bool is_registered(const BufferDescriptor& own) {
  return own.row[kInput] != kUnregistered && own.row[kOutput] != kUnregistered;
}

// Gives the addresses at which a rank reaches this one's buffers. The first is kPrivate if it cannot reach one of them,
// as when a graph has outlived a registration.
DEVICE void locate_for(const Collective& call, const BufferDescriptor& own, u32 seat, u64 (&location)[2]) {
  bool mapped = is_registered(own);
#pragma unroll
  for (u32 place = kInput; place <= kOutput; place++) {
    const u64 shift = own.row[place] >= kUnneeded ? 0 : own.shifts[own.row[place] * call.comm.width + seat];
    location[place] = u64(call.buffer[place]) + shift;
    mapped &= shift != kPrivate;
  }
  if (!mapped) location[kInput] = kPrivate;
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
  Backoff backoff;
  do {
    const bool offered = (load_relaxed(&header->word[0]) ^ signature) & kOffersBuffers;
    u32 late = 0;
#pragma unroll
    for (u32 place = kInput; place <= kOutput; place++) {
      const Pack p = load_flagged(&header->note[2 * place]);
      location[place] = p.word[0] | u64(p.word[2]) << 32;
      late |= (p.word[1] ^ stamp) | (p.word[3] ^ stamp);
    }
    if (!offered || late == 0) {
      backoff.end(comm);
      return offered;
    }
  } while (!backoff.aborted(comm, kCollective, peer, s.links[peer].rank, s.number, 0));
  s.failed = 1;
  return false;
}

enum class Direct { kPossible, kDone, kStaged, kFailed };

// Swaps locations with every peer. If the result is kPossible, `buffers` has all ranks' addresses. The seat is
// that of the thread's rank.
DEVICE Direct swap_locations(const Collective& call, const BufferDescriptor& own, u32 seat, Session& s,
                             Buffers& buffers) {
  const Comm& comm = call.comm;
  const u32 r = threadIdx.x;
  u64 location[2] = {};
  if (r < comm.size) locate_for(call, own, seat, location);
  const bool offers = serves_peer(comm) && await_room(comm, s, r, kDepth - 2);
  if (offers) {
    Link& link = s.links[r];
    const u64 signature = message_signature(call, s);
    release_earlier_kernels();
    post_locations(link, location);
    post_header(link, link.sent++, signature ^ kOffersBuffers);
    if (!await_message(comm, s, r, signature, kOffersBuffers) || !await_locations(comm, s, r, signature, location))
      location[kInput] = kPrivate;
    link.credited = link.sent - 1;  // the peer has finished all earlier calls
  }
  if (r < comm.size) buffers.at[kInput][r] = (char*)location[kInput], buffers.at[kOutput][r] = (char*)location[kOutput];
  const bool staged = sync_block_any(location[kInput] == kPrivate);
  if (!s.failed) return staged ? Direct::kStaged : Direct::kPossible;
  // The caller is about to get its buffers back, so a peer that comes late must not find them offered.
  if (offers) post_header(s.links[r], s.links[r].sent + kDepth - 1, 0);
  return Direct::kFailed;
}
