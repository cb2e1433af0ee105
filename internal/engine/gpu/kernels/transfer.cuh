// Sends and receives that progress together. Block b carries pieces b, b + max_blocks, ... of each.
// A thread for each peer and direction polls without blocking, and the block moves whatever is ready.
#pragma once
#include "link.cuh"
#include "moves.cuh"

struct TransferState {
  Session session;
  Moves table;
};

DEVICE u64 length_of(const Transfer& transfer) { return transfer.signature << 8 >> 8; }

// One thread's way through the transfers of its peer and direction, in order.
struct Queue {
  const Transfer* transfer;
  const Transfer* end;
  u32 peer, activity;
  u64 offset;

  // Moves on to a transfer with a piece for this block. Block 0 also carries the empty ones.
  DEVICE void seek(const Comm& comm) {
    offset = u64(blockIdx.x) * comm.slot_bytes;
    while (transfer != end && (transfer->peer != peer || transfer->activity != activity ||
                               (blockIdx.x != 0 && offset >= length_of(*transfer)))) {
      transfer++;
    }
  }

  DEVICE void advance(const Comm& comm) {
    offset += u64(comm.max_blocks) * comm.slot_bytes;
    if (offset < length_of(*transfer)) return;
    transfer++;
    seek(comm);
  }

  DEVICE Arrival poll(const Comm& comm, Link& link) const {
    if (activity == kSending) return in_flight_at_most(link, kDepth - 1) ? kArrived : kAbsent;
    return poll_header(comm, link, activity, peer, transfer->signature, transfer->signature);
  }
};

// A kernel that runs its transfers to their end. One that takes turns has other hooks.
struct Unbroken {
  DEVICE void resume(Queue&, const Transfer*) const {}
  DEVICE bool pauses() const { return false; }
  DEVICE void tell(u32) const {}
  DEVICE void save(const Queue&, const Transfer*, const Link&) const {}
};

template <class Pace = Unbroken>
DEVICE void run_transfers(const Comm& comm, const Transfer* transfers, u32 count, bool ragged, TransferState& state,
                          const Pace& pace = {}) {
  Session& s = state.session;
  load_links(comm, s);
  if (keeps_books()) {
    state.table.arithmetic = {};
    s.failed = 0;
  }
  if (sync_block_any(keeps_books() && !check_claim(comm, claim_block(comm)))) return;

  const u32 t = threadIdx.x;
  const bool serves = t < 2 * comm.size, sends = t % 2 == 0;
  Queue queue = {transfers, transfers + (serves ? count : 0), t / 2, sends ? kSending : kReceiving, 0};
  queue.seek(comm);
  if (serves) pace.resume(queue, transfers);
  Link& link = s.links[serves ? queue.peer : 0];
  Patience patience;
  while (sync_block_any(queue.transfer != queue.end)) {
    Arrival arrival = kAbsent;
    u32 bytes = 0;
    if (queue.transfer != queue.end) {
      if (!sends && patience.turns == 0) request_message(link);
      arrival = queue.poll(comm, link);
      const u32 progress = sends ? link.sent : link.received;
      if (arrival == kArrived) {
        patience.end(comm);
        bytes = within(queue.offset, comm.slot_bytes, length_of(*queue.transfer));
        state.table.operands[2 * t + !sends].at = queue.transfer->data + queue.offset;
        state.table.operands[2 * t + sends].at =
            sends ? outgoing_slot(comm, link, progress, bytes) : incoming_slot(comm, link, progress);
      } else if (arrival == kRejected ||
                 patience.aborted(comm, queue.activity, queue.peer, queue.transfer->signature, progress)) {
        s.failed = 1;
      }
    }
    if (serves) state.table.moves[t] = {bytes, u16(2 * t), 1, 1, 0};
    const bool any_ready = sync_block_any(arrival == kArrived);
    if (s.failed) return;
    if (!any_ready && pace.pauses()) break;
    if (!any_ready) continue;

    make_moves<FloatSum<kFloat32>>(state.table, 0, batch_of(2 * comm.size, 0), comm.slot_bytes, ragged);
    sync_block();
    if (arrival != kArrived) continue;
    if (sends) {
      link.bytes_sent += bytes;
      publish(link, link.sent++, queue.transfer->signature);
    } else {
      release(link, ++link.received);
    }
    pace.tell(queue.peer);
    queue.advance(comm);
  }
  if (serves) pace.save(queue, transfers, link);
  close_links(comm, s);
}
