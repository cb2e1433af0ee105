// Waiting, and the queue of messages between a block and the same block of a peer.
//
// A kernel that cannot do its work leaves only after the host has raised the abort word. So whoever
// sees the kernel end also finds the communicator's error.
#pragma once
#include "access.cuh"
#include "layout.cuh"

// A wait spins this often, about a millisecond, before it involves the host.
#ifndef SHOAL_EAGER_SPINS
#define SHOAL_EAGER_SPINS 2048
#endif
constexpr u32 kSleepsPerReport = 64;

// A block's connection with the same block of a peer.
struct Link : Path, Counters {};

// What a block knows for the length of a kernel.
struct Session {
  Link links[kMaxMembers];
  const Path* columns[kMaxMembers];  // where the links come from
  u64 number, signature;             // of a collective
  // Set before a barrier and read after it, once a wait has been aborted.
  u32 failed;
};

// Counts the spins of one wait, and shows the wait to the host when it grows long.
struct Backoff {
  static constexpr u32 kNothing = ~0u;
  u32 spins = 0;
  u32 shown = kNothing;

  DEVICE bool aborted(const Comm& comm, u32 activity, u32 peer, u32 rank, u64 call, u32 progress) {
    if (++spins < SHOAL_EAGER_SPINS) {
      spin_pause();
      return false;
    }
    spin_sleep();
    if (spins % kSleepsPerReport != 0) return false;
    if (shown != activity * kMaxMembers + peer) end(comm);
    spins = SHOAL_EAGER_SPINS;
    shown = activity * kMaxMembers + peer;
    Waiting* waiting = &comm.status->waiting[shown];
    store_relaxed(&waiting->call, call);
    store_relaxed(&waiting->progress, progress);
    store_relaxed(&waiting->present, rank + 1);
    return load_relaxed(&comm.status->abort) != 0;
  }

  DEVICE void end(const Comm& comm) {
    if (shown != kNothing) store_relaxed(&comm.status->waiting[shown].present, 0);
    *this = {};
  }
};

// Tells the host what is wrong, and returns when the host has failed the communicator.
OUTLINED void report(Status* status, u64* troubled, u32 trouble, u32 activity, u32 peer, u64 call, u64 got, u64 want) {
  if (exchange_local(troubled, 1) == 0) {
    store_relaxed(&status->activity, activity);
    store_relaxed(&status->peer, peer);
    store_relaxed(&status->call, call);
    store_relaxed(&status->got, got);
    store_relaxed(&status->want, want);
    fence_release();
    store_relaxed(&status->trouble, trouble);
  }
  while (load_relaxed(&status->abort) == 0) spin_sleep();
}

DEVICE char* slot(const Comm& comm, char* slots, u32 index) { return slots + comm.slots_at + index * comm.slot_bytes; }

DEVICE char* slot_of(const Comm& comm, const Link& link, char* slots, u32 sequence) {
  return slots + comm.slots_at + sequence % kDepth * (link.proxied ? link.slot_bytes : comm.slot_bytes);
}

DEVICE char* incoming_slot(const Comm& comm, const Link& link, u32 sequence) {
  return slot_of(comm, link, link.in_slots, sequence);
}

// Takes the next slot for a message of that length. There must be room.
DEVICE char* outgoing_slot(const Comm& comm, const Link& link, u32 sequence, u32 bytes) {
  if (link.proxied) store_relaxed(&link.out->headers[sequence % kDepth].note[0], bytes);
  return slot_of(comm, link, link.out_slots, sequence);
}

// The proxy connects to, and polls, only the peers that a kernel is waiting for.
DEVICE void request_message(const Link& link) {
  if (link.proxied) store_relaxed(&link.out->wanted, link.received + 1);
}

// Takes the polled count of messages that the peer has released.
DEVICE void take_credit(Link& link, u32 released) {
  if (released != link.credited) acquire_polled();
  link.credited = released;
}

// Whether no more than `allowed` of the link's messages are still with the peer.
DEVICE bool in_flight_at_most(Link& link, u32 allowed) {
  if (link.sent - link.credited > allowed) take_credit(link, u32(load_polled(&link.in->released)));
  return link.sent - link.credited <= allowed;
}

DEVICE void post_header(const Link& link, u32 sequence, u64 signature) {
  Header* header = &link.out->headers[sequence % kDepth];
  const u64 stamp = u64(sequence + 1) << 32;
  store_relaxed(&header->word[0], stamp | u32(signature));
  store_relaxed(&header->word[1], stamp | signature >> 32);
}

// For data without flags of its own. The block's threads must have met since they wrote it.
DEVICE void publish(const Link& link, u32 sequence, u64 signature) {
  fence_release();
  post_header(link, sequence, signature);
}

// Needs no fence: the block has met since it used the values that it loaded from the slots.
DEVICE void release(const Link& link, u32 count) { store_relaxed(&link.out->released, count); }

enum Arrival : u32 { kAbsent, kArrived, kRejected };

// Takes the two polled words of the link's next header. The signature must be `want`, apart from the `free` bits.
DEVICE Arrival check_header(const Comm& comm, const Link& link, u64 low, u64 high, u32 activity, u64 call, u64 want,
                            u64 free) {
  const u32 stamp = link.received + 1;
  if (low >> 32 != stamp || high >> 32 != stamp) return kAbsent;
  acquire_polled();
  const u64 got = high << 32 | u32(low);
  if (((got ^ want) & ~free) == 0) return kArrived;
  report(comm.status, comm.troubled, kWrongSignature, activity, link.rank, call, got ^ ((got ^ want) & free), want);
  return kRejected;
}

// The two waits of a collective. Each sets s.failed, and returns false, if it is aborted.

DEVICE bool await_room(const Comm& comm, Session& s, u32 peer, u32 allowed) {
  Link& link = s.links[peer];
  Backoff backoff;
  while (!in_flight_at_most(link, allowed)) {
    if (backoff.aborted(comm, kCollective, peer, link.rank, s.number, 0)) {
      s.failed = 1;
      return false;
    }
  }
  backoff.end(comm);
  return true;
}

// Takes the next message of a link. `told` gets the signature's `free` bits, which must be among the lower 32.
DEVICE bool await_message(const Comm& comm, Session& s, u32 peer, u64 signature, u64 free = 0, u32* told = nullptr) {
  Link& link = s.links[peer];
  request_message(link);
  Backoff backoff;
  for (;;) {
    const Header* header = &link.in->headers[link.received % kDepth];
    const u64 low = load_relaxed(&header->word[0]), high = load_polled(&header->word[1]);
    const Arrival arrival = check_header(comm, link, low, high, kCollective, s.number, signature, free);
    if (told) *told = u32(low & free);
    if (arrival == kArrived) break;
    if (arrival == kRejected || backoff.aborted(comm, kCollective, peer, link.rank, s.number, 0)) {
      s.failed = 1;
      return false;
    }
  }
  backoff.end(comm);
  link.received++;
  return true;
}

// Repeats one thread's loads until their flags are there. The header has come, so only a sender that died can be late.
// False if it was aborted.
template <class Fetch>
DEVICE bool await_flagged(const Comm& comm, Fetch fetch) {
  for (u32 spins = 1; !fetch(); spins++) {
    spin_pause();
    if (spins % SHOAL_EAGER_SPINS == 0 && load_relaxed(&comm.status->abort) != 0) return false;
  }
  return true;
}

// One thread claims its block for the length of a kernel. A block that was aborted stays claimed, which
// keeps replayed graphs from going on.
DEVICE u64 claim_block(const Comm& comm) { return exchange_local(&comm.blocks[blockIdx.x].busy, 1); }

DEVICE bool check_claim(const Comm& comm, u64 was_busy) {
  if (was_busy) report(comm.status, comm.troubled, kOverlappingCalls, 0, 0, 0, 0, 0);
  return !was_busy;
}

// For an aborted kernel whose work any block of a later one could take up.
DEVICE void claim_all_blocks(const Comm& comm) {
#pragma unroll 1
  for (u32 block = threadIdx.x; block < comm.max_blocks; block += blockDim.x)
    exchange_local(&comm.blocks[block].busy, 1);
}

DEVICE bool serves_peer(const Comm& comm) { return threadIdx.x < comm.size && threadIdx.x != comm.rank; }

DEVICE bool keeps_books() { return threadIdx.x == blockDim.x - 1; }

// The block's threads copy whole words of the argument to block-shared memory. A barrier must follow.
DEVICE void share_words(void* to, const void* from, u32 bytes) {
  for (u32 i = threadIdx.x; i < bytes / u32(sizeof(u64)); i += blockDim.x) ((u64*)to)[i] = ((const u64*)from)[i];
}

DEVICE const Path* column_at(const Comm& comm, u32 seat) {
  return (const Path*)((const char*)comm.columns + seat * comm.max_blocks * u32(sizeof(Link)));
}

DEVICE const Path* column_of(const Comm& comm, u32 index) {
  return comm.roster ? comm.roster[index] : column_at(comm, index);
}

DEVICE Counters& counters_in(const Comm& comm, const Path* column, u32 block) {
  return ((Counters*)(column + comm.max_blocks))[block];
}

DEVICE void load_link(const Comm& comm, const Path* column, Session& s) {
  // A whole Link as a temporary would go on AMD's stack.
  static_cast<Path&>(s.links[threadIdx.x]) = column[blockIdx.x];
  static_cast<Counters&>(s.links[threadIdx.x]) = counters_in(comm, column, blockIdx.x);
  s.columns[threadIdx.x] = column;
}

// Calls are numbered on the device, so that each replay of a graph is a new call.
DEVICE u64 signature_of(const Collective& call, u64 number) { return call.hash + number * kNumberStride; }

DEVICE Entry* entry_of(const Comm& comm, u64 number) { return &comm.status->recorder[number % kRecorderLength]; }

DEVICE void record_start(const Comm& comm, u64 number, const Packed& shape, u64 hash) {
  Entry* entry = entry_of(comm, number);
  store_flagged(entry, from_halves(number, shape.kind));
  store_flagged(&entry->shape.count, from_halves(shape.count, hash + number * kNumberStride));
  store_flagged(&entry->started, from_halves(nanoseconds(), 0));
}

DEVICE void record_call(const Collective& call, u64 number) {
  if (blockIdx.x == 0 && !call.recorded) record_start(call.comm, number, call.shape, call.hash);
}

// Block 0 speaks for the kernel.
DEVICE void record_end(const Comm& comm, u64 number) {
  if (blockIdx.x == 0 && threadIdx.x == 0) store_relaxed(&entry_of(comm, number)->finished, nanoseconds());
}

// Blocks that the call does not use must count it too. The block must have met since it read its count.
DEVICE void count_call(const Comm& comm, u64 number) {
#pragma unroll 1
  for (u32 block = blockIdx.x + threadIdx.x * gridDim.x; block < comm.max_blocks; block += blockDim.x * gridDim.x) {
    comm.blocks[block].calls = number;
  }
}

// Follows the barrier after open_collective. A peer may be holding its kernel back until it hears of this one.
DEVICE void begin_collective(const Comm& comm, const Session& s) {
  if (blockIdx.x == 0 && threadIdx.x < comm.width)
    store_relaxed(&(comm.roster ? column_at(comm, threadIdx.x)->out : s.links[threadIdx.x].out)->arrived, s.number);
  count_call(comm, s.number);
}

// Returns false on one thread if the block may not run. A barrier must follow.
DEVICE bool open_collective(const Collective& call, Session& s, bool starts = true) {
  const Comm& comm = call.comm;
  if (threadIdx.x < comm.members) load_link(comm, column_of(comm, threadIdx.x), s);
  if (!keeps_books()) return true;
  const u64 number = comm.blocks[blockIdx.x].calls + 1, was_busy = claim_block(comm);
  s.number = number;
  s.signature = signature_of(call, number);
  s.failed = 0;
  if (starts) record_call(call, number);
  return check_claim(comm, was_busy);
}

// The block must have met since its links last changed.
DEVICE void store_counters(const Comm& comm, const Session& s) {
  if (threadIdx.x < comm.members) counters_in(comm, s.columns[threadIdx.x], blockIdx.x) = s.links[threadIdx.x];
}

// Gives the block other peers, some of which may be the same.
DEVICE void switch_links(const Comm& comm, const Path* const* roster, Session& s) {
  store_counters(comm, s);
  sync_block();
  if (threadIdx.x < comm.members) load_link(comm, roster[threadIdx.x], s);
  sync_block();
}

DEVICE void close_links(const Comm& comm, const Session& s) {
  store_counters(comm, s);
  if (keeps_books()) comm.blocks[blockIdx.x].busy = 0;
}
