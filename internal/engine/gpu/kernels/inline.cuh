// The fused forms of the direct collectives under the ll protocol, for messages of 8 bytes a thread.
//
// A thread exchanges its bytes with the same thread of each peer, in slots that nothing else uses, and
// clears what it has read. So a flag can be the call's signature, and no header, credit or barrier
// stands between the input and the result. Calls alternate between two slots, because a peer may start
// its next call while this rank still reads; it cannot get further without hearing from this rank.
#pragma once
#include "arithmetic.cuh"
#include "link.cuh"

constexpr u32 kInlineBytes = 8;
enum InlineForm { kOneShot, kTwoShot, kExchange };
constexpr u32 kResultSlot = 2;
constexpr u32 kBlockSlotsBytes = kInlineSlots * kInlineSlotBytes;

// One thread's view of a call among more than kRanks/2 ranks, and at most kRanks. A rank sends to itself
// too: that takes no longer, and spares every loop a test.
template <u32 kRanks>
struct InlineThread {
  const InlineArgs& args;
  u64 number;
  u32 flag;

  template <class Visit>
  DEVICE void for_each_rank(Visit visit) const {
#pragma unroll
    for (u32 r = 0; r < kRanks; r++) {
      if (r <= kRanks / 2 || r < args.call.comm.size) visit(r);
    }
  }

  DEVICE u32 place(u32 slot) const {
    return pinned(blockIdx.x * kBlockSlotsBytes + slot * kInlineSlotBytes + threadIdx.x * kPackBytes);
  }

  DEVICE void send(u32 slot, const u64 (&out)[kRanks]) const {
    const u32 to = place(slot);
    for_each_rank([&](u32 r) { store_flagged(args.to[r] + to, {{u32(out[r]), flag, u32(out[r] >> 32), flag}}); });
  }

  // The call's first exchange. False if it was aborted.
  DEVICE bool swap(const BlockState& block, u64 (&values)[kRanks]) {
    flag = pinned(u32(signature_of(args.call, number) >> 32) | 1);
    const u32 slot = block.inline_calls % 2;
    send(slot, values);
    if (threadIdx.x == 0) record_call(args.call, number);
    if (blockIdx.x == 0 && serves_peer(args.call.comm))
      store_relaxed(&((Fifo*)args.to[threadIdx.x])[-1].arrived, number);
    return receive(slot, values);
  }

  template <class Math>
  DEVICE u64 reduce(const u64 (&values)[kRanks]) const {
    Math math(Arithmetic{args.call.type, args.call.op});
    for_each_rank([&](u32 r) { math.add(from_halves(values[r], 0), r == 0); });
    return half_of(math.finish(args.call.divisor), 0);
  }

  // False if the wait was aborted.
  DEVICE bool receive(u32 slot, u64 (&in)[kRanks]) const {
    const Comm& comm = args.call.comm;
    const u32 at = place(slot);
    Backoff backoff;
    for (;;) {
      Pack lines[kRanks] = {};
      u32 late = kRanks;
      for_each_rank([&](u32 r) { lines[r] = load_flagged(args.from[r] + at); });
      for_each_rank([&](u32 r) {
        in[r] = lines[r].word[0] | u64(lines[r].word[2]) << 32;
        late = ((lines[r].word[1] ^ flag) | (lines[r].word[3] ^ flag)) != 0 ? r : late;
      });
      if (late == kRanks) break;
      if (backoff.aborted(comm, kCollective, late, late, number, 0)) return false;
    }
    backoff.end(comm);
    for_each_rank([&](u32 r) { store_flagged(args.from[r] + at, {}); });
    return true;
  }
};

// Where a thread's bytes lie in a rank's chunk. Without chunks, that is the whole buffer.
struct InlineSpan {
  u32 offset, bytes;

  DEVICE InlineSpan(const Collective& call, u32 owner, u32 first, u32 most) {
    const u32 start = owner * u32(call.chunk_bytes), end = smaller(start + u32(call.chunk_bytes), u32(call.part_bytes));
    offset = start + first;
    bytes = offset < end ? smaller(most, end - offset) : 0;
  }
};

template <class Math, bool kChunked, u32 kRanks>
DEVICE bool reduce_inline(const InlineArgs& args, const BlockState& block) {
  const Collective& call = args.call;
  const u32 first = pinned((blockIdx.x * blockDim.x + threadIdx.x) * kInlineBytes);
  auto load = [&](u32 owner) {
    const InlineSpan span(call, owner, first, kInlineBytes);
    return half_of(load_some<kInlineBytes>(call.buffer[kInput] + span.offset, span.bytes), 0);
  };
  auto store = [&](u32 owner, u64 value) {
    const InlineSpan span(call, owner, first, kInlineBytes);
    store_some<kInlineBytes>(call.buffer[kOutput] + span.offset, from_halves(value, 0), span.bytes);
  };

  InlineThread<kRanks> thread = {args, block.calls + 1};
  u64 values[kRanks] = {};
  thread.for_each_rank([&](u32 r) { values[r] = kChunked || r == 0 ? load(r) : values[0]; });
  if (!thread.swap(block, values)) return false;

  const u64 result = thread.template reduce<Math>(values);
  if constexpr (kChunked) {
    thread.for_each_rank([&](u32 r) { values[r] = result; });
    thread.send(kResultSlot, values);
    if (!thread.receive(kResultSlot, values)) return false;
    thread.for_each_rank([&](u32 r) { store(r, values[r]); });
  } else {
    store(0, result);
  }
  return true;
}

// All-gather, reduce-scatter, all-to-all and broadcast. Every rank sends to every other, if only its flags.
template <class Math, u32 kRanks>
DEVICE bool exchange_inline(const InlineArgs& args, const BlockState& block) {
  const Collective& call = args.call;
  const u32 first = (blockIdx.x * blockDim.x + threadIdx.x) * kInlineBytes, part = u32(call.part_bytes);
  const u32 bytes = within(first, kInlineBytes, part);
  const bool has_input = args.pattern != kFromRoot || call.comm.rank == args.root;
  auto store = [&](u32 index, u64 value) {
    store_some<kInlineBytes>(call.buffer[kOutput] + (index * part + first), from_halves(value, 0), bytes);
  };

  InlineThread<kRanks> thread = {args, block.calls + 1};
  u64 values[kRanks] = {};
  thread.for_each_rank([&](u32 r) {
    const char* from = call.buffer[kInput] + (r * part + first);
    values[r] = r == 0 || args.pattern & kSendsEach ? half_of(load_some<kInlineBytes>(from, has_input ? bytes : 0), 0)
                                                    : values[0];
  });
  if (!thread.swap(block, values)) return false;

  if (args.pattern & kKeepsEach) {
    thread.for_each_rank([&](u32 r) { store(r, values[r]); });
    return true;
  }
  u64 result = 0;
  // Chosen by a test, the values would be indexed, and so live on the stack.
  thread.for_each_rank([&](u32 r) { result |= values[r] & u64(int(pinned(r == args.root ? ~0u : 0))); });
  store(0, args.pattern & kReduces ? thread.template reduce<Math>(values) : result);
  return true;
}

template <class Math, InlineForm kForm, u32 kRanks>
DEVICE bool run_form(const InlineArgs& args, const BlockState& block) {
  if constexpr (kForm == kExchange) return exchange_inline<Math, kRanks>(args, block);
  return reduce_inline<Math, kForm == kTwoShot, kRanks>(args, block);
}

template <class Math, InlineForm kForm>
DEVICE void run_inline(const InlineArgs& args) {
  const Collective& call = args.call;
  const Comm& comm = call.comm;
  const BlockState block = comm.blocks[blockIdx.x];
  const u64 was_busy = keeps_books() ? claim_block(comm) : 0;
  const bool complete = comm.size <= 2   ? run_form<Math, kForm, 2>(args, block)
                        : comm.size <= 4 ? run_form<Math, kForm, 4>(args, block)
                                         : run_form<Math, kForm, 8>(args, block);
  if (sync_block_any(!check_claim(comm, was_busy) || !complete)) return;

  record_end(comm, block.calls + 1);
  count_call(comm, block.calls + 1);
  if (keeps_books()) {
    comm.blocks[blockIdx.x].inline_calls = block.inline_calls + 1;
    comm.blocks[blockIdx.x].busy = 0;
  }
  if (kForm == kExchange && args.pattern == kFromRoot && comm.rank != args.root) return;
  if (blockIdx.x == 0 && serves_peer(comm)) {
    const u32 chunks = InlineSpan(call, comm.rank, 0, ~0u).bytes + InlineSpan(call, threadIdx.x, 0, ~0u).bytes;
    add_local(&counters_in(comm, column_at(comm, threadIdx.x), 0).bytes_sent,
              kForm == kTwoShot ? chunks : call.part_bytes);
  }
}
