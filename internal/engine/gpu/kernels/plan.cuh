// The interpreter of plans. A block runs one channel on every n-th slice, or several channels in turn when
// blocks are few. In a step each operand has a thread, which finds its address and waits for its link.
#pragma once
#include "protocols.cuh"

constexpr u32 kCachedRecords = 256;

struct Part {
  u64 start, bytes;
};

// What an operand's thread still has to do when the step's moves are made.
struct alignas(16) PendingPost {
  enum Kind : u16 { kNone, kPublish, kRelease, kSeatIn, kSeatOut };
  u64 signature;
  u32 sequence;
  u16 peer;
  Kind kind;
};

struct PlanState {
  Session session;
  Moves table;
  PendingPost pending[kMaxOperands];
  Part parts[2][kMaxMembers];  // the first ones
  u64 longest[kMaxMembers];    // of the parts that each thread has checked
  Pack program[kCachedRecords];
};

DEVICE bool has_layout(const PlanArgs& args) { return args.counts[kInput] != nullptr; }

// As Route.ChunkBytes in Go.
DEVICE u64 chunk_bytes(const PlanArgs& args, u64 part_bytes) {
  if (!has_layout(args)) return args.call.chunk_bytes;
  if (args.chunks_per_part == 1) return part_bytes;
  return ((part_bytes + args.chunks_per_part - 1) / args.chunks_per_part + kPackBytes - 1) & ~u64(kPackBytes - 1);
}

DEVICE u32 chunk_of(const PlanArgs& args, u32 index) { return index & ((1u << args.chunk_bits) - 1); }

DEVICE Part part_of(const PlanArgs& args, const PlanState& state, u32 place, u32 part) {
  if (!has_layout(args)) return {part * args.call.part_bytes, args.call.part_bytes};
  if (part < kMaxMembers) return state.parts[place][part];
  const u64 size = type_bytes(args.call.type);
  return {(place == kInput ? args.offsets[kInput] : args.offsets[kOutput])[part] * size,
          (place == kInput ? args.counts[kInput] : args.counts[kOutput])[part] * size};
}

// Counts in device memory reach no check on the host, so they are checked here.
DEVICE bool load_layout(const PlanArgs& args, PlanState& state) {
  if (threadIdx.x >= kMaxMembers) return true;
  const Comm& comm = args.call.comm;
  const u32 size = type_bytes(args.call.type);
  u64 longest = 0;
#pragma unroll
  for (u32 place = kInput; place <= kOutput; place++) {
#pragma unroll 1
    for (u32 part = threadIdx.x; part < args.parts[place]; part += kMaxMembers) {
      const u64 count = args.counts[place][part], offset = args.offsets[place][part];
      if (part < kMaxMembers) state.parts[place][part] = {offset * size, count * size};
      if (count * size > longest) longest = count * size;
      if (count == 0 || (count <= args.limit[place] && offset <= args.limit[place] - count)) continue;
      report(comm.status, comm.troubled, kBadLayout, place, part, args.limit[place], count, offset);
      return false;
    }
  }
  state.longest[threadIdx.x] = longest;
  if (threadIdx.x != comm.rank % kMaxMembers || args.parts[kInput] != args.parts[kOutput]) return true;
  const u64 sent = args.counts[kInput][comm.rank], received = args.counts[kOutput][comm.rank];
  if (sent != received) report(comm.status, comm.troubled, kUnequalOwnParts, 0, comm.rank, 0, sent, received);
  return sent == received;
}

DEVICE u32 count_slices(const PlanArgs& args, const PlanState& state) {
  if (!has_layout(args)) return args.call.slices;
  u64 longest = 0;
#pragma unroll 1
  for (u32 i = 0; i < kMaxMembers && (i < args.parts[kInput] || i < args.parts[kOutput]); i++) {
    if (state.longest[i] > longest) longest = state.longest[i];
  }
  return u32((chunk_bytes(args, longest) + args.call.slice_bytes - 1) / args.call.slice_bytes);
}

DEVICE Arithmetic load_arithmetic(const PlanArgs& args) {
  const Collective& call = args.call;
  Arithmetic a = {call.type, call.op, call.divisor, args.premultiplied, {}};
  if (!args.premultiplied) return a;
  const u32 size = type_bytes(call.type);
  u64 factor = args.device_scalar ? half_of(load_unaligned((const char*)args.device_scalar, size), 0) : args.scalar;
  for (u32 filled = size; filled < 8; filled *= 2) factor |= factor << (8 * filled);
  a.factor = from_halves(factor, factor);
  return a;
}

// Where a slice of an operand lies. The part that gives its move a length is the extent.
struct Slice {
  u64 skipped, extent_bytes, chunk;
  u32 bytes;

  DEVICE Slice(const PlanArgs& args, const PlanState& state, OperandRecord r, u32 slice) {
    skipped = u64(slice) * args.call.slice_bytes;
    extent_bytes = part_of(args, state, r.extent_place, r.extent_index >> args.chunk_bits).bytes;
    chunk = chunk_bytes(args, extent_bytes);
    const u64 chunk_start = chunk_of(args, r.extent_index) * chunk;
    bytes = within(chunk_start + skipped, args.call.slice_bytes, smaller(chunk_start + chunk, extent_bytes));
  }
};

DEVICE u8 peer_of(OperandRecord wire) { return u8(wire.index); }

// Fills in one operand of a step, waiting for it if it is a wire. Returns whether it is misaligned.
template <class Wire>
DEVICE bool prepare_operand(const PlanArgs& args, PlanState& state, OperandRecord r, u32 index, u32 slice,
                            bool first_slice) {
  const Collective& call = args.call;
  const Comm& comm = call.comm;
  Session& s = state.session;
  const auto [skipped, extent_bytes, chunk, bytes] = Slice(args, state, r, slice);
  if (r.position == 0)
    state.table.moves[r.move] = {Wire::plain_bytes(r, bytes), u16(index), r.sources, r.targets, r.final};

  Operand& operand = state.table.operands[index];
  PendingPost& post = state.pending[index];
  post.kind = PendingPost::kNone;
  // A block's first slice is exchanged even when it is empty, which compares the ranks' signatures.
  if (bytes == 0 && !first_slice) return false;
  if (r.place == kScratch) {
    operand = {args.own_column[blockIdx.x].in_slots + r.index * call.slice_bytes, kScratch, 0};
    return false;
  }
  if (r.place != kWire) {
    const Part part = part_of(args, state, r.place, r.index >> args.chunk_bits);
    char* buffer = r.place == kInput ? call.buffer[kInput] : r.place == kOutput ? call.buffer[kOutput] : args.residual;
    operand = {buffer + part.start + chunk_of(args, r.index) * chunk + skipped, r.place, 0};
    return bytes != 0 && u64(operand.at) % kPackBytes != 0;
  }

  const u8 peer = peer_of(r), seat = u8(r.index >> 8), last_seat = u8(r.index >> 16);
  Link& link = s.links[peer];
  const u64 signature = s.signature + extent_bytes;
  // The first operand of a bundle waits for its link. The others note their offsets, for seat_bundles.
  const u32 stride = (bytes + kPackBytes - 1) & ~(kPackBytes - 1);
  if (!Wire::kFlagged && seat != 0) {
    post = {0, seat * stride, peer, r.position < r.sources ? PendingPost::kSeatIn : PendingPost::kSeatOut};
  } else if (r.position < r.sources) {
    operand = Wire::inbound(comm, link, link.received);
    await_message(comm, s, peer, signature);
    post = {signature, link.received, peer, PendingPost::kRelease};
  } else if (await_room(comm, s, peer, kDepth - 1)) {
    const u32 sequence = link.sent++, sent = Wire::message_bytes(args, r, last_seat * stride + bytes);
    link.bytes_sent += sent;
    operand = Wire::outbound(comm, link, sequence, sent);
    if (Wire::kFlagged) post_header(link, sequence, signature);
    post = {signature, sequence, peer, Wire::kFlagged ? PendingPost::kNone : PendingPost::kPublish};
  }
  return false;
}

// Finds the later operands of each bundle, in the slot that its first has taken.
DEVICE void seat_bundles(const Comm& comm, PlanState& state, u32 operands) {
#pragma unroll 1
  for (u32 i = threadIdx.x; i < operands; i += blockDim.x) {
    const PendingPost post = state.pending[i];
    if (post.kind != PendingPost::kSeatIn && post.kind != PendingPost::kSeatOut) continue;
    const Link& link = state.session.links[post.peer];
    char* message = post.kind == PendingPost::kSeatIn ? incoming_slot(comm, link, link.received - 1)
                                                      : slot_of(comm, link, link.out_slots, link.sent - 1);
    state.table.operands[i] = {message + post.sequence, kWire, 0};
  }
  sync_block();
}

template <class Math, class Wire>
DEVICE bool run_step(const PlanArgs& args, PlanState& state, const Pack* program, StepRecord step, u32 slice,
                     bool first_slice) {
  Session& s = state.session;
  bool misaligned = false;
#pragma unroll 1
  for (u32 i = threadIdx.x; i < step.operands; i += blockDim.x) {
    const OperandRecord record = ((const OperandRecord*)program)[step.first_operand + i];
    misaligned |= prepare_operand<Wire>(args, state, record, i, slice, first_slice);
  }
  const bool unaligned = sync_block_any(misaligned) || args.premultiplied;
  if (s.failed) return false;

  if constexpr (Wire::kFlagged) {
    if (sync_block_any(
            !make_flagged_moves<Math, Wire>(args.call.comm, s, state.table, step.batch, args.call.slice_bytes)))
      return false;
  } else {
    if (args.bundled) seat_bundles(args.call.comm, state, step.operands);
    if constexpr (Wire::kCoded)
      Wire::make_coded_moves(args, state, (const OperandRecord*)program + step.first_operand, step, slice);
    make_moves<Math>(state.table, 0, step.batch, args.call.slice_bytes, unaligned);
    sync_block();  // every move is made before any link is told
  }

#pragma unroll 1
  for (u32 i = threadIdx.x; i < step.operands; i += blockDim.x) {
    const PendingPost post = state.pending[i];
    if (post.kind == PendingPost::kRelease) release(s.links[post.peer], post.sequence);
    if (post.kind == PendingPost::kPublish) publish(s.links[post.peer], post.sequence, post.signature);
  }
  return true;
}

// Returns the program, or null if the block may not run.
DEVICE const Pack* open_plan(const PlanArgs& args, PlanState& state, bool starts = true) {
  // Different warps make these loads, so a short program costs no round trip of its own.
  const bool cached = args.records <= kCachedRecords;
  if (cached) {
    const u32 first = (threadIdx.x + blockDim.x / 2) & (blockDim.x - 1);
#pragma unroll 1
    for (u32 i = first; i < args.records; i += blockDim.x) state.program[i] = args.program[i];
  }
  const bool claimed = open_collective(args.call, state.session, starts);
  if (threadIdx.x == kWarp) state.table.arithmetic = load_arithmetic(args);
  const bool invalid = has_layout(args) && !load_layout(args, state);
  if (sync_block_any(invalid || !claimed)) return nullptr;
  return cached ? state.program : args.program;
}

// Visits the block's steps in order, each with its slice, until a visit returns false.
template <class Wire, class Visit>
DEVICE bool for_each_step(const PlanArgs& args, PlanState& state, const Pack* program, Visit visit) {
  const u32 stripe = blockIdx.x / args.channels, stripes = gridDim.x > args.channels ? gridDim.x / args.channels : 1;
  const u32 slices = count_slices(args, state);
  const u32 own_slices = slices > stripe ? (slices - stripe + stripes - 1) / stripes : 1;
  for (u32 index = blockIdx.x % args.channels; index < args.channels; index += gridDim.x) {
    const ChannelRecord channel = ((const ChannelRecord*)program)[index];
    if (!Wire::kFlagged && args.roster_per_channel && channel.steps != 0) {
      const Comm& comm = args.call.comm;
      switch_links(comm, comm.roster + index * comm.members, state.session);
    }
    for (u32 pass = 0; pass < own_slices + channel.max_lag; pass++) {
      for (u32 i = 0; i < channel.steps; i++) {
        const StepRecord step = ((const StepRecord*)program)[channel.first_step + i];
        const u32 own = pass - step.lag;  // wraps to a huge number while the step has not started
        if (own < own_slices && !visit(step, stripe + own * stripes, own == 0)) return false;
      }
    }
  }
  return true;
}

template <class Math, class Wire>
DEVICE void run_plan(const PlanArgs& args, PlanState& state) {
  const Pack* program = open_plan(args, state);
  if (!program) return;
  begin_collective(args.call.comm, state.session);
  auto run = [&](StepRecord step, u32 slice, bool first_slice) {
    return run_step<Math, Wire>(args, state, program, step, slice, first_slice);
  };
  if (!for_each_step<Wire>(args, state, program, run)) return;
  record_end(args.call.comm, state.session.number);
  close_links(args.call.comm, state.session);
}
