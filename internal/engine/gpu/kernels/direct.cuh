// All-gather, reduce-scatter, all-to-all and broadcast in one pass between the ranks' own buffers. The interpreter
// tries this first, and runs the plan if some rank's buffers are out of reach.
#pragma once
#include "windows.cuh"

// Fills in rank r's part of the moves for [from, from + kDirectSpan) of a chunk. Returns its addresses, or-ed.
DEVICE u64 prepare_direct_moves(const PlanArgs& args, Session& s, Moves& table, const Buffers& buffers, u64 from) {
  const Collective& call = args.call;
  const u32 r = threadIdx.x, rank = call.comm.rank, size = call.comm.size;
  // Each rank starts with another peer, which spreads the load over the links.
  const u32 order = r >= rank ? r - rank : r + size - rank;
  const u64 own_part = rank * call.part_bytes + from;
  u32 bytes = within(from, kDirectSpan, call.part_bytes), sent = bytes;
  char *source, *target;
  if (args.pattern == kKeepsEach) {
    table.operands[0].at = source = call.buffer[kInput] + from;
    table.operands[1 + order].at = target = buffers.at[kOutput][r] + own_part;
    table.moves[0] = {bytes, 0, 1, u8(size), 0};
  } else if (args.pattern & kReduces) {
    table.operands[r].at = source = buffers.at[kInput][r] + own_part;
    table.operands[size].at = target = call.buffer[kOutput] + from;
    table.moves[0] = {bytes, 0, u8(size), 1, 1};
  } else if (args.pattern & kSendsEach) {
    table.operands[2 * order].at = source = call.buffer[kInput] + r * call.part_bytes + from;
    table.operands[2 * order + 1].at = target = buffers.at[kOutput][r] + own_part;
    table.moves[order] = {bytes, u16(2 * order), 1, 1, 0};
  } else {
    // As in dda-tree, each rank but the root spreads one slice. The root's output is the last target, if it is one.
    auto slice_of = [&](u32 owner) { return owner > args.root ? owner - args.root - 1 : owner + size - args.root - 1; };
    auto bytes_of = [&](u32 owner) {
      const u64 start = slice_of(owner) * call.chunk_bytes;
      return within(start + from, kDirectSpan, smaller(start + call.chunk_bytes, call.part_bytes));
    };
    const u64 start = slice_of(rank) * call.chunk_bytes + from;
    const bool root_in_place = buffers.at[kInput][args.root] == buffers.at[kOutput][args.root];
    bytes = rank == args.root ? 0 : bytes_of(rank);
    sent = r == args.root ? 0 : bytes_of(rank == args.root ? r : rank);
    table.operands[0].at = source = buffers.at[kInput][args.root] + start;
    table.operands[1 + slice_of(r)].at = target = buffers.at[kOutput][r] + start;
    table.moves[0] = {bytes, 0, 1, u8(size - root_in_place), 0};
  }
  if (r != rank && blockIdx.x == 0) s.links[r].bytes_sent += sent;
  return u64(source) | u64(target);
}

enum class Direct { kDone, kOutOfReach, kFailed };

template <class Math>
APART Direct run_direct(const PlanArgs& args, Session& s, Moves& table, Buffers& buffers) {
  const Collective& call = args.call;
  const Comm& comm = call.comm;
  const u32 r = threadIdx.x;
  const Meeting meeting = meet_in_windows(call, args.reach, s, buffers);
  if (meeting == Meeting::kFailed) return Direct::kFailed;
  if (meeting == Meeting::kOutOfReach) {
    if (serves_peer(comm)) release(s.links[r], s.links[r].received);
    sync_block();
    return Direct::kOutOfReach;
  }

  const bool to_each = args.pattern == (kSendsEach | kKeepsEach);
  const Batch batch = batch_of(to_each ? comm.size : 1, args.pattern & kReduces ? comm.size : 0);
  auto prepare = [&](u64 from) { return prepare_direct_moves(args, s, table, buffers, from); };
  return move_in_windows<Math>(call, args.reach, s, buffers, table, batch, prepare) ? Direct::kDone : Direct::kFailed;
}
