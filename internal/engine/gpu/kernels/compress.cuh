// The compressed collectives. Thread r of each block looks after rank r. The messages, and their order on a
// link, are those of the host engine's compressed.go.
//
// A collective has up to three stages: offer each peer its share, sum this rank's share and keep or spread it, and
// collect the peers' shares. Each works one slice behind the stage before it, and all run between two barriers.
#pragma once
#include "compress_blocks.cuh"
#include "link.cuh"

// What do_block takes.
struct Job {
  const Source* sources;
  char* const* slots;
  char* kept;
  u32 source_count, slot_count, count, divisor;

  DEVICE Source source(u32 i) const { return sources[i]; }
  DEVICE char* slot(u32 i) const { return slots[i]; }
};

struct CompressState {
  Session session;
  // The sum comes first. Each rank's offer, then each peer's share to collect, follow.
  Job jobs[2 * kMaxMembers];
  Source terms[kMaxMembers], offered[kMaxMembers], collected[kMaxMembers];
  char *spread_slots[kMaxMembers], *offer_slots[kMaxMembers];
  u32 published[kMaxMembers];  // each link's messages before this round's
};

// What one stage works on in a round.
struct Stage {
  bool taken;
  u64 skipped;

  DEVICE Stage(const CompressArgs& args, bool has_stage, u32 index, u32 slices)
      : taken(has_stage && index < slices), skipped(u64(blockIdx.x + index * gridDim.x) * args.length) {}

  DEVICE u32 count(const CompressArgs& args, u32 owner) const {
    const u64 start = owner * args.share;
    return taken ? within(start + skipped, args.length, smaller(start + args.share, args.total)) : 0;
  }

  // The input has a share for each rank if there are offers, and the output if there is something to collect.
  DEVICE char* in(const CompressArgs& args, u32 place, u32 owner) const {
    const bool all_shares = place == kInput ? args.offers : args.collects;
    char* buffer = place == kInput ? args.call.buffer[kInput] : args.call.buffer[kOutput];
    return buffer + ((all_shares ? owner * args.share : 0) + skipped) * type_bytes(args.call.type);
  }
};

DEVICE const char* take_message(const Collective& call, Session& s, u32 peer) {
  const char* data = incoming_slot(call.comm, s.links[peer], s.links[peer].received);
  await_message(call.comm, s, peer, s.signature + call.part_bytes);
  return data;
}

DEVICE char* take_slot(const Comm& comm, Session& s, u32 peer, u32 bytes) {
  Link& link = s.links[peer];
  if (!await_room(comm, s, peer, kDepth - 1)) return nullptr;
  link.bytes_sent += bytes;
  return outgoing_slot(comm, link, link.sent++, bytes);
}

// Fills in rank r's part of the jobs, and waits for its link. Before its first slice, an index wraps to a huge number.
DEVICE void prepare_jobs(const CompressArgs& args, CompressState& state, u32 round, u32 slices) {
  const Collective& call = args.call;
  const Comm& comm = call.comm;
  Session& s = state.session;
  const u32 r = pinned(threadIdx.x);  // or what follows from it would be kept, and spilled, all round the loop
  const Stage offer(args, args.offers, round, slices),
      own(args, args.sums || args.spreads, round - args.offers, slices),
      collect(args, args.collects, round - 1 - args.sums, slices);
  // Each rank starts with another peer, which spreads the load over the links.
  const u32 order = r >= comm.rank ? r - comm.rank : r + comm.size - comm.rank;
  state.offered[r] = {offer.in(args, kInput, r), false};
  if (order == 0) {
    state.terms[r] = {own.in(args, kInput, r), false};
    state.jobs[0] = {args.sums ? state.terms : &state.terms[r],
                     state.spread_slots,
                     own.in(args, kOutput, r),
                     args.sums ? comm.size : 1,
                     args.spreads ? comm.size - 1 : 0,
                     own.count(args, r),
                     call.divisor};
    // In an all-to-all, a rank's offer to itself goes straight to the output.
    state.jobs[1] = {
        &state.offered[r], nullptr, offer.in(args, kOutput, r), 1, 0, args.sums ? 0 : offer.count(args, r), 0};
    return;
  }
  state.jobs[1 + order] = {&state.offered[r], &state.offer_slots[r], nullptr, 1, 1, offer.count(args, r), 0};
  state.jobs[comm.size + order] = {&state.collected[r],    nullptr, collect.in(args, kOutput, r), 1, 0,
                                   collect.count(args, r), 0};
  state.published[r] = s.links[r].sent;
  if (offer.taken) state.offer_slots[r] = take_slot(comm, s, r, wire_bytes(offer.count(args, r), args.format));
  if (own.taken && args.spreads)
    state.spread_slots[order - 1] = take_slot(comm, s, r, wire_bytes(own.count(args, comm.rank), args.format));
  if (own.taken && args.sums) state.terms[r] = {take_message(call, s, r), true};
  if (collect.taken) state.collected[r] = {take_message(call, s, r), true};
}

DEVICE void run_compressed(const CompressArgs& args, CompressState& state) {
  const Collective& call = args.call;
  const Comm& comm = call.comm;
  Session& s = state.session;
  if (sync_block_any(!open_collective(call, s))) return;
  begin_collective(comm, s);

  const u32 r = threadIdx.x, slices = (call.slices - blockIdx.x + gridDim.x - 1) / gridDim.x;
  const u32 blocks = args.length / kBlockLength;
#pragma unroll 1
  for (u32 round = 0; round < slices + 1 + (args.sums && args.spreads); round++) {
    if (r < comm.size) prepare_jobs(args, state, round, slices);
    sync_block();
    if (s.failed) return;
#pragma unroll 1
    for (u32 item = threadIdx.x; item < 2 * comm.size * blocks; item += blockDim.x) {
      const Job& job = state.jobs[item / blocks];
      if (item % blocks * kBlockLength < job.count) do_block(job, item % blocks, call.type, args.format);
    }
    sync_block();  // the round's data is complete before the headers say so
    if (!serves_peer(comm)) continue;
    const Link& link = s.links[r];
    u32 published = state.published[r];
    if (published != link.sent) fence_release();
    for (; published != link.sent; published++) post_header(link, published, s.signature + call.part_bytes);
    if (round > 0) release(link, link.received);
  }
  record_end(comm, s.number);
  close_links(comm, s);
}
