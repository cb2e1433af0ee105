// The fused forms of the direct collectives under the ll protocol, for short messages. Float sums have
// flagless.cuh, and this file has all else.
//
// A thread exchanges its bytes with the same thread of each peer, in slots that nothing else uses, and
// clears what it has read. So no header, credit or barrier stands between the input and the result. Calls alternate
// between two slots, because a peer may start its next call while this rank still reads; it cannot get further without
// hearing from this rank.
#pragma once
#include "arithmetic.cuh"
#include "link.cuh"

enum InlineForm { kOneShot, kTwoShot, kExchange };
constexpr u32 kResultSlot = 2;
// In place of the rank that a poll has missed.
constexpr u32 kOnTime = ~0u;

// Only one thread claims a block, and the others send without waiting for it. So it adds this, and any thread can tell
// that from the odd claim that another kernel has left behind.
constexpr u64 kInlineClaim = 2;

// After an aborted call nothing is sent: a late peer would take it for that call's data, or for what came of them.
// Every lane of the warp must call it, since a kernel that runs beside this one can make them see different claims.
DEVICE bool may_send(const BlockState& block) { return !warp_any(block.busy % kInlineClaim != 0); }

// One thread's view of a call among kFewest to kRanks ranks.
template <u32 kRanks, u32 kFewest = kRanks / 2 + 1>
struct InlineBase {
  const InlineArgs& args;
  BlockState& block;

  DEVICE u64 number() const { return block.calls + 1; }

  template <class Visit>
  DEVICE void for_each_rank(Visit visit) const {
#pragma unroll
    for (u32 r = 0; r < kRanks; r++) {
      if (r < kFewest || r < args.call.comm.size) visit(r);
    }
  }

  DEVICE u32 slot_at(u32 slot) const { return slot * args.call.comm.slot_bytes; }
  DEVICE u32 place(u32 slot) const {
    return pinned(slot_at(slot) + (blockIdx.x * blockDim.x + threadIdx.x) * kPackBytes);
  }

  // Follows the call's first stores, so that they wait for none of this. It leaves the claim that it found in `block`.
  DEVICE void announce(bool serves) const {
    // The offset is zero. For an address that it knows all lanes to share, the assembler would await the result here.
    if (keeps_books())
      block.busy = add_local(&args.call.comm.blocks[blockIdx.x].busy + (threadIdx.x + 1 - blockDim.x), kInlineClaim);
    if (threadIdx.x == 0) record_call(args.call, number());
    if (blockIdx.x == 0 && serves) store_relaxed(&((Fifo*)args.to[threadIdx.x])[-1].arrived, number());
  }

  // Polls until no rank is late. False if the wait was aborted.
  template <class Poll>
  DEVICE bool await(Poll poll) const {
    Backoff backoff;
    for (u32 late; (late = poll()) != kOnTime;) {
      if (backoff.aborted(args.call.comm, kCollective, late, late, number(), 0)) return false;
    }
    backoff.end(args.call.comm);
    return true;
  }
};

// Moves 8 bytes of any type, each half beside a flag that is the call's signature. A rank sends to itself too: that
// takes no longer, and spares every loop a test.
template <u32 kRanks>
struct InlineThread : InlineBase<kRanks> {
  using InlineBase<kRanks>::args;
  using InlineBase<kRanks>::for_each_rank;
  static constexpr u32 kBytes = 8;
  u32 flag;

  DEVICE void send(u32 slot, const u64 (&out)[kRanks]) const {
    const u32 to = this->place(slot);
    for_each_rank([&](u32 r) { store_flagged(args.to[r] + to, {{u32(out[r]), flag, u32(out[r] >> 32), flag}}); });
  }

  // The call's first exchange. False if it was aborted.
  DEVICE bool swap(u64 (&values)[kRanks]) {
    flag = pinned(u32(signature_of(args.call, this->number()) >> 32) | 1);
    const u32 slot = this->block.inline_calls % 2;
    send(slot, values);
    this->announce(serves_peer(args.call.comm));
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
    const u32 at = this->place(slot);
    return this->await([&] {
      Pack lines[kRanks] = {};
      for_each_rank([&](u32 r) { lines[r] = load_flagged(args.from[r] + at); });
      u32 late = kOnTime;
      for_each_rank([&](u32 r) {
        in[r] = lines[r].word[0] | u64(lines[r].word[2]) << 32;
        late = ((lines[r].word[1] ^ flag) | (lines[r].word[3] ^ flag)) != 0 ? r : late;
      });
      return late;
    });
  }

  DEVICE void clear(u32 slot) const {
    const u32 at = this->place(slot);
    for_each_rank([&](u32 r) { store_flagged(args.from[r] + at, {}); });
  }
};

// Where a thread's bytes lie in a buffer.
struct InlineSpan {
  u32 offset, bytes;
};

// Without chunks, a rank's is the whole buffer.
DEVICE InlineSpan span_in_chunk(const Collective& call, u32 owner, u32 first, u32 most) {
  const u32 start = owner * u32(call.chunk_bytes), end = smaller(start + u32(call.chunk_bytes), u32(call.part_bytes));
  return {start + first, start + first < end ? smaller(most, end - start - first) : 0};
}

template <class Math, bool kChunked, u32 kRanks>
DEVICE bool reduce_flagged(const InlineArgs& args, BlockState& block) {
  constexpr u32 kInlineBytes = InlineThread<kRanks>::kBytes;
  const Collective& call = args.call;
  const u32 first = pinned((blockIdx.x * blockDim.x + threadIdx.x) * kInlineBytes);
  auto span = [&](u32 owner) { return span_in_chunk(call, owner, first, kInlineBytes); };

  InlineThread<kRanks> thread = {{args, block}};
  u64 values[kRanks] = {};
  thread.for_each_rank([&](u32 r) {
    const char* from = call.buffer[kInput] + span(r).offset;
    values[r] = kChunked || r == 0 ? half_of(load_some<kInlineBytes>(from, span(r).bytes), 0) : values[0];
  });
  if (!may_send(block) || !thread.swap(values)) return false;
  admit_next_kernel();

  const u64 sum = thread.template reduce<Math>(values);
  thread.for_each_rank([&](u32 r) { values[r] = sum; });
  if constexpr (kChunked) thread.send(kResultSlot, values);
  thread.clear(block.inline_calls % 2);  // only now, since others wait for what was just sent
  if constexpr (kChunked) {
    if (!thread.receive(kResultSlot, values)) return false;
    thread.clear(kResultSlot);
  }
  thread.for_each_rank([&](u32 r) {
    if (kChunked || r == 0)
      store_some<kInlineBytes>(call.buffer[kOutput] + span(r).offset, from_halves(values[r], 0), span(r).bytes);
  });
  return true;
}

// Any collective but an all-reduce. Every rank sends to every other, if only its flags.
template <class Math, u32 kRanks>
DEVICE bool exchange_inline(const InlineArgs& args, BlockState& block) {
  constexpr u32 kInlineBytes = InlineThread<kRanks>::kBytes;
  const Collective& call = args.call;
  const u32 first = (blockIdx.x * blockDim.x + threadIdx.x) * kInlineBytes, part = u32(call.part_bytes);
  const u32 bytes = within(first, kInlineBytes, part);
  const bool has_input = !(args.pattern & kFromRoot) || call.comm.rank == args.root;
  auto store = [&](u32 index, u64 value) {
    store_some<kInlineBytes>(call.buffer[kOutput] + (index * part + first), from_halves(value, 0), bytes);
  };

  InlineThread<kRanks> thread = {{args, block}};
  u64 values[kRanks] = {};
  thread.for_each_rank([&](u32 r) {
    const char* from = call.buffer[kInput] + (r * part + first);
    values[r] = r == 0 || args.pattern & kSendsEach ? half_of(load_some<kInlineBytes>(from, has_input ? bytes : 0), 0)
                                                    : values[0];
  });
  if (!may_send(block) || !thread.swap(values)) return false;
  admit_next_kernel();
  thread.clear(block.inline_calls % 2);

  if (args.pattern & kToRoot && call.comm.rank != args.root) return true;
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

// Keeps the books around the exchange, which returns false if it was aborted. The exchange reads the block's state,
// since it knows when that delays it least.
template <InlineForm kForm, class Exchange>
DEVICE void run_inline_call(const InlineArgs& args, Exchange exchange) {
  const Collective& call = args.call;
  const Comm& comm = call.comm;
  BlockState block;
  const bool complete = exchange(block);
  if (sync_block_any(!check_claim(comm, keeps_books() ? block.busy : 0) || !complete)) {
    if (!keeps_books()) return;
    // Any block may write any part of a slot, so those that this call does not use must stay out of later ones too.
#pragma unroll 1
    for (u32 b = blockIdx.x; b < comm.max_blocks; b += gridDim.x) exchange_local(&comm.blocks[b].busy, 1);
    check_claim(comm, load_relaxed(&comm.status->abort) == 0);  // the claim that stopped a thread may have gone since
    return;
  }

  record_end(comm, block.calls + 1);
  // Blocks that the call does not use must count it too.
#pragma unroll 1
  for (u32 b = blockIdx.x + threadIdx.x * gridDim.x; b < comm.max_blocks; b += blockDim.x * gridDim.x)
    comm.blocks[b].calls = block.calls + 1, comm.blocks[b].inline_calls = block.inline_calls + 1;
  if (keeps_books()) comm.blocks[blockIdx.x].busy = 0;
  if (kForm == kExchange && args.pattern & kFromRoot && comm.rank != args.root) return;
  if (kForm == kExchange && args.pattern & kToRoot && threadIdx.x != args.root) return;
  if (blockIdx.x == 0 && serves_peer(comm)) {
    const u32 chunks = span_in_chunk(call, comm.rank, 0, ~0u).bytes + span_in_chunk(call, threadIdx.x, 0, ~0u).bytes;
    add_local(&counters_in(comm, column_at(comm, threadIdx.x), 0).bytes_sent,
              kForm == kTwoShot ? chunks : call.part_bytes);
  }
}

template <class Math, InlineForm kForm, u32 kRanks>
DEVICE bool run_form(const InlineArgs& args, BlockState& block) {
  if constexpr (kForm == kExchange) {
    return exchange_inline<Math, kRanks>(args, block);
  } else {
    return reduce_flagged<Math, kForm == kTwoShot, kRanks>(args, block);
  }
}

template <class Math, InlineForm kForm>
DEVICE void run_inline(const InlineArgs& args) {
  run_inline_call<kForm>(args, [&](BlockState& block) {
    block = args.call.comm.blocks[blockIdx.x];
    const u32 size = args.call.comm.size;
    return size <= 2   ? run_form<Math, kForm, 2>(args, block)
           : size <= 4 ? run_form<Math, kForm, 4>(args, block)
                       : run_form<Math, kForm, 8>(args, block);
  });
}
