// Puts to, and waits for, ranks that only the network reaches. docs/windows.md has the protocol.
#include "link.cuh"

// One end of every copy is in host memory, which answers slowly, so each thread keeps several loads in flight.
constexpr u32 kPacksInFlight = 8;

DEVICE void copy_slot(char* to, const char* from, u32 bytes) {
  const u32 row = blockDim.x * kPackBytes;
  const u32 whole = (u64(to) | u64(from)) % kPackBytes == 0 ? bytes / kPackBytes * kPackBytes : 0;
#pragma unroll 1
  for (u32 at = threadIdx.x * kPackBytes; at < whole; at += kPacksInFlight * row) {
    Pack packs[kPacksInFlight] = {};
#pragma unroll
    for (u32 i = 0; i < kPacksInFlight; i++) {
      if (at + i * row < whole) packs[i] = load_pack(from + at + i * row);
    }
#pragma unroll
    for (u32 i = 0; i < kPacksInFlight; i++) {
      if (at + i * row < whole) store_pack(to + at + i * row, packs[i]);
    }
  }
  // The end that is in a slot stays aligned, and crosses the bus in whole packs.
#pragma unroll 1
  for (u32 at = whole + threadIdx.x * kPackBytes; at < bytes; at += row) {
    const u32 some = smaller(bytes - at, kPackBytes);
    store_some<kPackBytes>(to + at, load_some<kPackBytes>(from + at, some), some);
  }
}

// Returns the turn once it is at least the wanted one, or kPrivate if the wait is aborted. The host sees for itself
// whom a command waits for.
DEVICE u64 await_turn(const Remote& all, const Command* command, u64 wanted) {
  for (u32 spins = 1;; spins++) {
    const u64 turn = load_polled(&command->turn);
    if (turn >= wanted) {
      acquire_polled();
      return turn;
    }
    spins < SHOAL_EAGER_SPINS ? spin_pause() : spin_sleep();
    if (spins % kSleepsPerReport == 0 && load_relaxed(&all.comm.status->abort) != 0) return kPrivate;
  }
}

// What the first thread finds out for the block.
struct Sending {
  u64 ticket, turn;
};

// Hands the host one command, and returns the phase in which that has ended, or kPhases if it was aborted.
DEVICE u32 send_piece(const Remote& all, Sending& shared, const RemotePut& piece) {
  if (threadIdx.x == 0) {
    shared.ticket = add_local(&all.state->tickets, u64(1));
    shared.turn = await_turn(all, &all.rings->commands[shared.ticket % kRingSlots], shared.ticket * kPhases);
  }
  sync_block();
  if (shared.turn == kPrivate) return kPhases;
  const u64 ticket = shared.ticket;
  if (!(piece.flags & kReadInPlace)) {
    copy_slot(all.outgoing + ticket % kRingSlots * kRingSlotBytes, piece.src, u32(piece.bytes));
  }
  sync_block();
  if (threadIdx.x == 0) {
    Command* command = &all.rings->commands[ticket % kRingSlots];
    command->put = piece;
    fence_release();
    store_relaxed(&command->turn, ticket * kPhases + kSlotPosted);
    if (piece.flags != 0) {
      shared.turn = await_turn(all, command, ticket * kPhases + kSlotAnswered);
      store_relaxed(&command->turn, (ticket + kRingSlots) * kPhases);
    }
  }
  sync_block();
  const u64 turn = shared.turn;
  sync_block();
  return turn == kPrivate ? kPhases : u32(turn % kPhases);
}

// Returns false if it was aborted.
DEVICE bool send_put(const Remote& all, Sending& shared, const RemotePut& put) {
  // A put that fits the ring takes shorter pieces, so that the copies at both ends overlap with the network.
  const u32 step = put.bytes < kRingSlots * kRingSlotBytes ? kRingSlotBytes / 4 : kRingSlotBytes;
  RemotePut piece = put;
  for (u64 sent = 0;;) {
    if (!(piece.flags & kReadInPlace)) {
      piece.src = put.src + sent, piece.offset = put.offset + sent;
      piece.bytes = within(sent, step, put.bytes);
      const bool last = sent + piece.bytes == put.bytes;
      piece.signal = last ? put.signal : 0, piece.flags = last ? put.flags & kConfirm : 0;
    }
    const u32 phase = send_piece(all, shared, piece);
    if (phase == kPhases) return false;
    if (phase != kSlotRefused && (sent += piece.bytes) == put.bytes) return true;
    piece.flags = 0;
  }
}

KERNEL(remote_puts, RemotePuts, args) {
  SHARED(Sending, shared);
#pragma unroll 1
  for (u32 i = 0; i < args.all.count; i++) {
    if (!send_put(args.all, shared, args.list[i])) return;
  }
}

// The deliveries that a block has taken on.
struct Delivering {
  u64 first, end;
};

// Takes the lock if there is work. Whoever holds it waits for nothing, so that another kernel is never in its way for
// long.
DEVICE bool claim_deliveries(const Remote& all, Delivering& shared) {
  const u64 posted = load_polled(&all.rings->posted);
  if (posted <= load_relaxed(&all.state->delivered) || load_relaxed(&all.comm.status->abort) != 0) return false;
  if (exchange_local(&all.state->delivering, 1) != 0) return false;
  acquire_polled();
  fence_release();
  shared.first = load_acquire(&all.state->delivered);
  shared.end = posted > shared.first ? posted : shared.first;
  return true;
}

// Copies what the host has received into the windows, in order. Returns whether it found any.
DEVICE bool deliver_some(const Remote& all, Delivering& shared) {
  if (!sync_block_any(threadIdx.x == 0 && claim_deliveries(all, shared))) return false;
  const u64 end = shared.end;
#pragma unroll 1
  for (u64 number = shared.first; number < end; number++) {
    const Pack delivery = load_pack(&all.rings->deliveries[number % kRingSlots]);
    copy_slot((char*)half_of(delivery, 0), all.incoming + number % kRingSlots * kRingSlotBytes,
              u32(half_of(delivery, 1)));
    sync_block();
    if (threadIdx.x == 0) {
      fence_release();
      store_relaxed(&all.rings->delivered, number + 1);
    }
  }
  sync_block();
  if (threadIdx.x == 0) {
    store_relaxed(&all.state->delivered, end);
    fence_release();
    exchange_local(&all.state->delivering, 0);
  }
  // Or AMD's compiler joins this branch to the next call's first, and sends the other lanes to its barrier alone.
  sync_shared();
  return true;
}

KERNEL(deliver, Remote, all) {
  SHARED(Delivering, shared);
  while (deliver_some(all, shared)) {
  }
}

// A wait delivers too. So it depends on no launch, which a thread that waits for it could hold up in the driver.
KERNEL(remote_waits, RemoteWaits, args) {
  SHARED(Delivering, shared);
  const Remote& all = args.all;
  const u32 index = blockDim.x - 1 - threadIdx.x;  // the first warp polls the deliveries meanwhile
  bool waits = index < all.count;
  const RemoteWait wait = args.list[waits ? index : 0];
  const u64 wanted = waits ? add_local(&all.taken[wait.cell], u64(wait.count)) + wait.count : 0;
  Backoff backoff;
  do {
    if (waits) {
      const u64 seen = load_polled(&all.arrived[wait.cell]);
      if (seen >= wanted) {
        acquire_polled();
        backoff.end(all.comm);
      }
      waits = seen < wanted && !backoff.aborted(all.comm, kAwaitingSignals, index, wait.rank, wait.count, u32(seen));
    }
    if (deliver_some(all, shared)) backoff.end(all.comm);
  } while (sync_block_any(waits));
}
