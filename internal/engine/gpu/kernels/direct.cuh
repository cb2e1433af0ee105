// The direct collectives in one pass between the ranks' own buffers, which all must have registered.
#pragma once
#include "grid_moves.cuh"
#include "registered.cuh"

constexpr u32 kAllReducePattern = kSendsEach | kKeepsEach | kReduces;

// Whether each rank sums one chunk of the buffers, as in dda-tree.
DEVICE bool sums_chunks(u32 pattern) { return (pattern & kAllReducePattern) == kAllReducePattern; }

// In a broadcast each rank but the root has one chunk, as in dda-tree. The root's number lies beyond the last.
DEVICE u32 broadcast_chunk(u32 owner, u32 root, u32 size) {
  return owner > root ? owner - root - 1 : owner + size - root - 1;
}

// A move's length has 31 bits, so a longer chunk is moved in spans.
constexpr u32 kDirectSpan = 1u << 30;

// The bytes of [from, from + most) in one chunk of a buffer that exist.
DEVICE u32 in_chunk(const Collective& call, u32 chunk, u64 from, u32 most) {
  const u64 start = chunk * call.chunk_bytes;
  return within(start + from, most, smaller(start + call.chunk_bytes, call.part_bytes));
}

// Fills in rank r's part of the moves for [from, from + kDirectSpan) of a chunk. Returns its addresses, or-ed.
DEVICE u64 prepare_direct_moves(const Collective& call, u32 pattern, u32 root, Session& s, Moves& table,
                                const Buffers& buffers, u64 from) {
  const u32 r = threadIdx.x, rank = call.comm.rank, size = call.comm.size;
  // Each rank starts with another peer, which spreads the load over the links.
  const u32 order = r >= rank ? r - rank : r + size - rank;
  const u64 own_part = rank * call.part_bytes + from;
  u32 bytes = within(from, kDirectSpan, call.part_bytes), sent = bytes;
  char *source, *target;
  if (sums_chunks(pattern)) {
    const bool to_root = pattern & kToRoot;
    const u64 start = rank * call.chunk_bytes + from;
    bytes = in_chunk(call, rank, from, kDirectSpan),
    sent = (to_root && r != root ? 0 : bytes) + in_chunk(call, r, from, kDirectSpan);
    table.operands[r].at = source = buffers.at[kInput][r] + start;
    table.operands[size + order].at = target = buffers.at[kOutput][to_root ? root : r] + start;
    table.moves[0] = {bytes, 0, u8(size), u8(to_root ? 1 : size), 1};
  } else if (pattern == (kReduces | kToRoot)) {
    table.operands[r].at = source = buffers.at[kInput][r] + from;
    table.operands[size].at = target = buffers.at[kOutput][root] + from;
    table.moves[0] = {rank == root ? bytes : 0, 0, u8(size), 1, 1};
    if (r != root) sent = 0;
  } else if (pattern == (kKeepsEach | kToRoot)) {
    table.operands[0].at = source = call.buffer[kInput] + from;
    table.operands[1].at = target = buffers.at[kOutput][root] + own_part;
    table.moves[0] = {bytes, 0, 1, 1, 0};
    if (r != root) sent = 0;
  } else if (pattern == (kSendsEach | kFromRoot)) {
    table.operands[0].at = source = buffers.at[kInput][root] + own_part;
    table.operands[1].at = target = call.buffer[kOutput] + from;
    table.moves[0] = {bytes, 0, 1, 1, 0};
    if (rank != root) sent = 0;
  } else if (pattern == kKeepsEach) {
    table.operands[0].at = source = call.buffer[kInput] + from;
    table.operands[1 + order].at = target = buffers.at[kOutput][r] + own_part;
    table.moves[0] = {bytes, 0, 1, u8(size), 0};
  } else if (pattern & kReduces) {
    table.operands[r].at = source = buffers.at[kInput][r] + own_part;
    table.operands[size].at = target = call.buffer[kOutput] + from;
    table.moves[0] = {bytes, 0, u8(size), 1, 1};
  } else if (pattern & kSendsEach) {
    table.operands[2 * order].at = source = call.buffer[kInput] + r * call.part_bytes + from;
    table.operands[2 * order + 1].at = target = buffers.at[kOutput][r] + own_part;
    table.moves[order] = {bytes, u16(2 * order), 1, 1, 0};
  } else {
    // Each rank but the root spreads its chunk. The root's output is the last target, if it is one.
    auto chunk_of = [&](u32 owner) { return broadcast_chunk(owner, root, size); };
    auto bytes_of = [&](u32 owner) { return in_chunk(call, chunk_of(owner), from, kDirectSpan); };
    const u64 start = chunk_of(rank) * call.chunk_bytes + from;
    const bool root_in_place = buffers.at[kInput][root] == buffers.at[kOutput][root];
    bytes = rank == root ? 0 : bytes_of(rank);
    sent = r == root ? 0 : bytes_of(rank == root ? r : rank);
    table.operands[0].at = source = buffers.at[kInput][root] + start;
    table.operands[1 + chunk_of(r)].at = target = buffers.at[kOutput][r] + start;
    table.moves[0] = {bytes, 0, 1, u8(size - root_in_place), 0};
  }
  if (r != rank && blockIdx.x == 0) s.links[r].bytes_sent += sent;
  return u64(source) | u64(target);
}

// Waits until the peers have finished with this rank's buffers. The block must have met since it used theirs.
DEVICE Direct finish_direct(const Collective& call, Session& s) {
  const Comm& comm = call.comm;
  const u32 r = threadIdx.x;
  if (serves_peer(comm)) {
    publish(s.links[r], s.links[r].sent++, message_signature(call, s));
    await_message(comm, s, r, message_signature(call, s));
    release(s.links[r], s.links[r].received);
  }
  if (blockIdx.x == 0 && keeps_books()) add_local(&comm.blocks[0].direct, u64(1));
  return sync_block_any(serves_peer(comm) && s.failed) ? Direct::kFailed : Direct::kDone;
}

// Makes the call, and waits until the peers have made their moves, unless some rank's buffers are out of reach.
// With kShifted the call must only copy.
template <class Math, bool kShifted = false>
DEVICE Direct run_direct(const Collective& call, const BufferDescriptor& own, u32 pattern, u32 root, Session& s,
                         Moves& table, Buffers& buffers) {
  const Comm& comm = call.comm;
  const Direct outcome = swap_locations(call, own, threadIdx.x, s, buffers);
  if (outcome != Direct::kPossible) return outcome;

#pragma unroll 1
  for (u32 span = 0; u64(span) * kDirectSpan < call.chunk_bytes; span++) {
    const u64 from = u64(pinned(span)) * kDirectSpan;
    const Batch batch = pinned(pattern) == (kSendsEach | kKeepsEach) ? batch_of(comm.size, 0) : batch_of(1, 0);
    const bool unaligned =
        sync_block_any(threadIdx.x < comm.size &&
                       prepare_direct_moves(call, pinned(pattern), root, s, table, buffers, from) % kPackBytes != 0);
    if constexpr (kShifted) {
      make_shifted_grid_copies(table, batch);
    } else {
      // There is one count, and blocks may be in different spans.
      make_grid_moves<Math>(table, batch, unaligned, {span == 0 ? own.drawn : nullptr, buffers.next_bundle});
    }
    sync_block();  // before the table changes, or the peers hear that the block has finished with their buffers
  }
  admit_next_kernel();
  return finish_direct(call, s);
}
