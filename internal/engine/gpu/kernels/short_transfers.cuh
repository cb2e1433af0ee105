// A launch whose sends and receives are all flagged, with at most one for each peer and direction. Each has a block of
// its own, which takes less than half as long as the rounds of transfer.cuh. The messages are the same, so the peer may
// use either kernel. A last block copies what the rank sends to itself.
#pragma once
#include "transfer.cuh"

struct ShortState {
  Link link;
  Copy copy;
};

// Waits for room, or for the header. False if it was aborted.
DEVICE bool start_short(const Comm& comm, const Transfer& transfer, Link& link, Copy& copy) {
  const bool sends = transfer.activity == kSending;
  Backoff backoff;
  for (;;) {
    Arrival arrival = kAbsent;
    if (sends) {
      if (in_flight_at_most(link, kDepth - 1)) break;
    } else {
      const Header* header = &link.in->headers[link.received % kDepth];
      const u64 low = load_relaxed(&header->word[0]), high = load_polled(&header->word[1]);
      arrival = check_header(comm, link, low, high, kReceiving, transfer.signature, transfer.signature, kInSource);
    }
    if (arrival == kArrived) break;
    if (arrival == kRejected || backoff.aborted(comm, transfer.activity, transfer.peer, link.rank, transfer.signature,
                                                sends ? link.sent : link.received))
      return false;
  }
  backoff.end(comm);
  copy = flagged_copy(comm, link, transfer);
  if (sends) post_header(link, link.sent, transfer.signature);
  return true;
}

// Another block may have the other direction of the path, so each stores only its own counters.
DEVICE void end_short(const Transfer& transfer, Link& link, Counters& kept) {
  if (transfer.activity == kSending) {
    in_flight_at_most(link, 0);  // takes credit, so that the next send need not
    kept.sent = link.sent + 1, kept.ll_sent = link.ll_sent, kept.credited = link.credited;
    kept.bytes_sent = link.bytes_sent + length_of(transfer);
  } else {
    release(link, link.received + 1);
    kept.received = link.received + 1, kept.ll_received = link.ll_received;
  }
}

DEVICE void run_short_transfers(const FewTransfers& args, ShortState& state) {
  const Transfers& all = args.all;
  const Comm& comm = all.comm;
  if (blockIdx.x == all.count) {
    if (threadIdx.x == 0) state.copy = {{{all.own_from, kInput}, {all.own_to, kOutput}}, all.own_bytes};
    sync_shared();
    admit_next_kernel();
#pragma unroll 1
    for (u32 tile = threadIdx.x / kWarp; tile * kCopyTileBytes < all.own_bytes; tile += blockDim.x / kWarp)
      copy_shifted_tile(state.copy, all.own_bytes, tile);
    return;
  }
  const Transfer& transfer = args.list[blockIdx.x];
  const Path* column = column_of(comm, args.ranks[transfer.peer]);
  bool failed = false;
  if (threadIdx.x == 0) {
    const u64 was_busy = claim_block(comm);
    static_cast<Path&>(state.link) = column[0];
    static_cast<Counters&>(state.link) = counters_in(comm, column, 0);
    failed = !check_claim(comm, was_busy) || !start_short(comm, transfer, state.link, state.copy);
  }
  if (sync_block_any(failed)) return claim_all_blocks(comm);
  admit_next_kernel();
  copy_flagged(comm, state.copy, 0, state.copy.bytes, threadIdx.x, blockDim.x);
  if (transfer.activity == kReceiving) sync_block();
  if (threadIdx.x == 0) end_short(transfer, state.link, counters_in(comm, column, 0));
  if (keeps_books()) comm.blocks[blockIdx.x].busy = 0;
}
