// Sends and receives that progress together. A thread for each peer and direction polls without blocking. While the
// other warps copy the slices that it found ready in one round, it posts those of the round before and looks for the
// next, so neither a fence nor a poll holds up the copying.
//
// A call of several blocks is launched more than once. In every launch but the last, a block that has long had nothing
// to do notes where it paused, and ends. Only the first block stays, until any of them could go on. So a call that
// waits holds one block, and the next launch goes wide.
//
// A short message on a fabric is flagged: it has one slice, in a slot of the LL protocol, and needs no fence.
#pragma once
#include "doorbell.cuh"
#include "flagged_copies.cuh"
#include "shifted_moves.cuh"

// This bit of a signature says that the slice is in the sender's registered buffer, at the header's note.
constexpr u64 kInSource = 1ull << 55;
// Later launches are more patient, so that a peer that falters does not use them up.
constexpr u32 kIdleRounds = SHOAL_EAGER_SPINS / 8, kLaterIdleRounds = 16 * kIdleRounds;
// A long slice takes several polls to copy, and a poll that comes too early would leave the next round without work.
constexpr u32 kPollsBesideCopies = 2;
// A call of few rounds lets the next kernel start during its last. In a longer one, asking would cost more than it
// saves.
constexpr u32 kFewRounds = 4;
constexpr u64 kPaused = 1ull << 32;

struct Copy {
  Operand ends[2];  // from and to
  u32 bytes;
};

// A slice that has been reserved, and whose link must be told once it has been copied.
struct Reserved {
  u64 signature;
  u32 sequence;
  bool present, flagged;
};

// Where a thread stands with its peer and direction. In registers it would be spilled around the copies, and every poll
// would then have to fetch it again.
struct Standing {
  u64 offset, owed;
  u32 index, peer;
  bool failed;
  Reserved slices[2];  // as TransferState::copies
};

struct TransferState {
  Session session;
  Standing standings[2 * kMaxMembers];
  Copy copies[2][2 * kMaxMembers + 1];  // those being made, and the next; the last is the rank's to itself
  // Threads search it at different places, which in the argument they would do one after another.
  decltype(ManyTransfers::list) list;
};

DEVICE u64 length_of(const Transfer& transfer) { return transfer.signature << 8 >> 8; }

DEVICE bool is_flagged(const Transfer& transfer) { return transfer.slice_grains == 0; }

// Takes the link's next flagged slot.
DEVICE Copy flagged_copy(const Comm& comm, Link& link, const Transfer& transfer) {
  const u32 bytes = length_of(transfer);
  if (transfer.activity == kSending) return {{{transfer.data, kInput}, LL::outbound(comm, link, 0, bytes)}, bytes};
  return {{LL::inbound(comm, link, 0), {transfer.data, kOutput}}, bytes};
}

// One thread's way through the transfers of its peer and direction, in order.
struct Queue {
  const Transfers& all;
  const Transfer* list;
  Link& link;
  u32 peer;
  bool sends;
  u32& index;
  u64 &offset, &owed;
  bool& failed;
  Backoff& backoff;
  bool in_source = false;

  DEVICE u32 activity() const { return sends ? kSending : kReceiving; }
  DEVICE u32 slice_bytes() const {
    return is_flagged(list[index]) ? all.comm.slot_bytes / 2 : list[index].slice_grains * kSliceGrain;
  }
  DEVICE bool has_long_slices() const { return index < all.count && 2 * slice_bytes() > link.slot_bytes; }
  DEVICE bool unfinished() const { return index < all.count || owed != 0; }
  DEVICE u64 call() const { return index < all.count ? list[index].signature : owed; }
  DEVICE u32 progress() const { return sends ? link.sent : link.received; }

  // Moves on to a transfer with a slice for this block.
  DEVICE void seek() {
    while (index < all.count &&
           (list[index].peer != peer || list[index].activity != activity() || list[index].blocks <= blockIdx.x))
      index++;
    if (index < all.count) offset = u64(blockIdx.x) * slice_bytes();
  }

  // A load waits behind the block's copies, so both directions share one.
  DEVICE Arrival poll() {
    if (!sends && backoff.spins == 0) request_message(link);
    const Header* header = &link.in->headers[link.received % kDepth];
    const u64 low = load_relaxed(&header->word[0]), high = load_polled(sends ? &link.in->released : &header->word[1]);
    in_source = high << 32 & kInSource;
    if (!sends) return check_header(all.comm, link, low, high, kReceiving, call(), call(), kInSource);
    const u32 allowed = index < all.count ? kDepth - 1 : 0;
    if (link.sent - link.credited > allowed) take_credit(link, u32(high));
    return link.sent - link.credited <= allowed ? kArrived : kAbsent;
  }

  DEVICE Reserved reserve_send(Copy& copy, u32 bytes) {
    const Transfer& transfer = list[index];
    const u32 sequence = link.sent++;
    const u64 shift = transfer.row == kUnregistered ? kPrivate : all.shifts[transfer.row * all.comm.width + link.seat];
    u64* note = link.out->headers[sequence % kDepth].note;
    link.bytes_sent += bytes;
    if (is_flagged(transfer)) {
      copy = flagged_copy(all.comm, link, transfer);
      return {transfer.signature, sequence, true, true};
    }
    if (shift != kPrivate) {
      store_relaxed(note, u64(transfer.data + offset) + shift);
      return {(owed = transfer.signature) | kInSource, sequence, true};
    }
    if (link.proxied) store_relaxed(note, bytes);
    copy = {{{transfer.data + offset, kInput}, {link.out_slots + sequence % kDepth * link.slot_bytes, kWire}}, bytes};
    return {transfer.signature, sequence, true};
  }

  DEVICE Reserved reserve_receive(Copy& copy, u32 bytes) {
    const Header& header = link.in->headers[link.received % kDepth];
    char* from = link.in_slots + link.received % kDepth * link.slot_bytes;
    if (in_source) {
      from = (char*)load_relaxed(header.note);
      if (offset == 0) add_local(&all.comm.blocks[0].direct, u64(1));
    }
    copy = {{{from, in_source ? kInput : kWire}, {list[index].data + offset, kOutput}}, bytes};
    if (is_flagged(list[index])) copy = flagged_copy(all.comm, link, list[index]);
    return {0, ++link.received, true};
  }

  // A poll takes as long as a short copy. So in a hurry only sends that are known to have room go on, and a send that
  // is done keeps taking credit for the next call.
  DEVICE Reserved reserve(Copy& copy, bool hurries, bool busy) {
    const bool has_room = sends && index < all.count && link.sent - link.credited < kDepth;
    if (failed || (hurries ? !has_room : !unfinished() && (!sends || link.sent == link.credited))) return {};
    Arrival arrival = kArrived;
#pragma unroll 1
    for (u32 polls = hurries ? 0 : 1 + (busy && has_long_slices() ? kPollsBesideCopies : 0); polls > 0; polls--) {
      if ((arrival = poll()) != kAbsent) break;
    }
    if (!unfinished()) return {};
    if (arrival != kArrived) {
      failed = arrival == kRejected || backoff.aborted(all.comm, activity(), peer, link.rank, call(), progress());
      return {};
    }
    backoff.end(all.comm);
    if (index == all.count) return owed = 0, Reserved{};
    const u32 bytes = within(offset, slice_bytes(), length_of(list[index]));
    const Reserved reserved = sends ? reserve_send(copy, bytes) : reserve_receive(copy, bytes);
    offset += u64(list[index].blocks) * slice_bytes();
    if (offset >= length_of(list[index])) index++, seek();
    return reserved;
  }

  DEVICE void post(const Reserved& slice) const {
    if (!slice.present) return;
    if (sends && !slice.flagged) fence_release();
    sends ? post_header(link, slice.sequence, slice.signature) : release(link, slice.sequence);
    if (all.launch.doorbells) ring(all.launch, link.rank);
  }

  DEVICE Pause& pause(u32 block) const { return all.launch.pauses[(block * all.comm.size + peer) * 2 + !sends]; }

  DEVICE void resume() {
    Pause& saved = pause(blockIdx.x);
    index = u32(saved.position), offset = saved.offset, owed = saved.owed;
    store_relaxed(&saved.wake, 0);
  }

  DEVICE void save() {
    Pause& saved = pause(blockIdx.x);
    backoff.end(all.comm);
    saved.position = index, saved.offset = offset, saved.owed = owed;
    saved.call = call(), saved.progress = progress(), saved.waits = unfinished() ? link.rank + 1 : 0;
    store_relaxed(&saved.wake, unfinished() ? kPaused | (sends ? link.credited : link.received) : 0);
  }

  // Whether the peer has done something for a block that has paused.
  DEVICE bool another_block_can_go_on(const Session& s) const {
    bool can = false;
#pragma unroll 1
    for (u32 block = 1; block < gridDim.x; block++) {
      const u64 wake = load_relaxed(&pause(block).wake);
      if (wake == 0) continue;
      const Fifo* in = s.columns[peer][block].in;
      can |= sends ? u32(load_relaxed(&in->released)) != u32(wake)
                   : u32(load_relaxed(&in->headers[u32(wake) % kDepth].word[1]) >> 32) == u32(wake) + 1;
    }
    return can;
  }
};

constexpr u32 kCopyTileBytes = kShiftedTileBytes;

APART void copy_shifted_tile(const Copy& copy, u32 bytes, u32 tile) {
  copy_shifted(copy.ends, {bytes, 0, 1, 1, 0}, tile * kCopyTileBytes, 0);
}

// A team of threads makes so many bytes of the copy, from the start on.
DEVICE void copy_flagged(const Comm& comm, const Copy& copy, u32 start, u32 bytes, u32 member, u32 team) {
  const Operand &from = copy.ends[0], &to = copy.ends[1];
  to.flag != 0 ? copy_to_flagged(to, from.at, bytes, start, member, team)
               : copy_from_flagged(comm, to.at, from, bytes, start, member, team);
}

APART void copy_flagged_tile(const Comm& comm, const Copy& copy, u32 tile) {
  const u32 start = tile * kCopyTileBytes;
  copy_flagged(comm, copy, start, within(start, kCopyTileBytes, copy.bytes), lane(), kWarp);
}

DEVICE void copy_tile(const Copy& copy, u32 bytes, u32 tile) {
  const u32 offset = tile * kCopyTileBytes + lane() * kPackBytes, whole = bytes & ~(kPackBytes - 1);
  if (offset < whole) copy_rows<kStreaming>(copy.ends, {bytes, 0, 1, 1, 0}, offset, whole - offset);
  if (whole != bytes && whole / kCopyTileBytes == tile && lane() == 0)
    store_unaligned(copy.ends[1].at + whole, load_unaligned(copy.ends[0].at + whole, bytes - whole), bytes - whole);
}

DEVICE u32 tiles_of(const Copy& copy) { return (copy.bytes + kCopyTileBytes - 1) / kCopyTileBytes; }

// The warps that poll take no part, unless they are all there are. The tiles of a peer's receive and its send
// alternate, which keeps both directions busy, and mixes loads that hit the cache with those that miss it.
DEVICE void make_copies(const Comm& comm, const Copy* copies, u32 count) {
  const u32 warps = blockDim.x / kWarp, polling = (count + kWarp - 1) / kWarp, first = polling < warps ? polling : 0;
  if (threadIdx.x / kWarp < first) return;
#pragma unroll 1
  for (u32 i = 0, item = threadIdx.x / kWarp - first; i < count;) {
    const u32 one = tiles_of(copies[i]), other = i + 1 < count ? tiles_of(copies[i + 1]) : 0;
    if (item >= one + other) {
      item -= one + other, i += 2;
      continue;
    }
    const u32 pairs = smaller(one, other), tile = item < 2 * pairs ? item / 2 : item - pairs;
    const Copy& copy = copies[i + (item < 2 * pairs ? item % 2 : other > one)];
    const bool aligned = (u64(copy.ends[0].at) | u64(copy.ends[1].at)) % kPackBytes == 0;
    const bool flagged = (copy.ends[0].flag | copy.ends[1].flag) != 0;
    item += warps - first;
    flagged   ? copy_flagged_tile(comm, copy, tile)
    : aligned ? copy_tile(copy, copy.bytes, tile)
              : copy_shifted_tile(copy, copy.bytes, tile);
  }
}

// The blocks share a rank's send to itself equally.
DEVICE Copy own_share(const Transfers& all, bool due) {
  const u32 most = (all.own_bytes / gridDim.x / kRowBytes + 1) * kRowBytes, start = blockIdx.x * most;
  return {{{all.own_from + start, kInput}, {all.own_to + start, kOutput}},
          due ? within(start, most, all.own_bytes) : 0};
}

DEVICE void run_transfers(const Transfers& all, const u16* ranks, const Transfer* list, TransferState& state) {
  const Comm& comm = all.comm;
  const Launch& launch = all.launch;
  if (!open_launch(launch, comm, false)) return;
  if (threadIdx.x < comm.members) load_link(comm, column_of(comm, ranks[threadIdx.x]), state.session);
  share_words(state.list, list, all.count * u32(sizeof(Transfer)));
  if (sync_block_any(keeps_books() && !check_claim(comm, claim_block(comm)))) return;

  const u32 queues = 2 * comm.size;
  Backoff backoff;
  auto serves = [&] { return threadIdx.x < queues; };
  auto queue = [&] {
    Standing& at = state.standings[threadIdx.x];
    Link& link = state.session.links[at.peer];
    return Queue{all,      state.list, link,    at.peer,   threadIdx.x % 2 == 1,
                 at.index, at.offset,  at.owed, at.failed, backoff};
  };
  auto any_unfinished = [&] { return sync_block_any(serves() && queue().unfinished()); };
  if (serves()) {
    // A block copies for one peer after another. Each rank starts with another peer, which spreads the load over a
    // switch. In a mesh each block must too, or a rank would use one of its links at a time.
    state.standings[threadIdx.x] = {0, 0, 0,
                                    (comm.rank + (kMeshOfLinks ? blockIdx.x : 0) + threadIdx.x / 2) % comm.size};
    launch.first ? queue().seek() : queue().resume();
  }

  bool busy = false, leaving = false, starts = launch.first;
  for (u32 side = 0, idle = 0, rounds = 0;; side ^= 1) {
    Reserved next = {};
    if (serves()) {
      Copy& copy = state.copies[side][threadIdx.x];
      copy.bytes = 0;
      if (!leaving) next = queue().reserve(copy, starts && !launch.doorbells, busy);
      state.standings[threadIdx.x].slices[side] = next;
    }
    if (keeps_books()) state.copies[side][queues] = own_share(all, starts);
    const bool goes_on = next.present || (starts && all.own_bytes != 0);
    if (busy) make_copies(comm, state.copies[side ^ 1], queues + 1);
    busy = sync_block_any(goes_on), starts = false;
    if (busy && ++rounds <= kFewRounds && !any_unfinished()) admit_next_kernel();
    if (serves()) queue().post(state.standings[threadIdx.x].slices[side ^ 1]);
    const bool waited = idle >= (launch.first ? kIdleRounds : kLaterIdleRounds) && !launch.last;
    if (busy) {
      leaving = waited, idle = 0;
      continue;
    }
    if (!any_unfinished()) break;
    if (sync_block_any(serves() && queue().failed)) return claim_all_blocks(comm);
    if (leaving || (launch.doorbells && !launch.last)) break;
    if (waited && (blockIdx.x != 0 || sync_block_any(serves() && queue().another_block_can_go_on(state.session))))
      break;
    idle += !waited;
  }
  if (serves() && !(launch.first && launch.last)) queue().save();
  close_links(comm, state.session);
}
