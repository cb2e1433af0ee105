// The inline all-reduce of a float sum, whose data are their own flags.
//
// Packs travel inverted, so a word is zero only if it held nothing but NaN, and another NaN does as well. A block sends
// its signature once, and no warp uses data before it has seen that.
//
// A whole chunk fits a slot, so a thread pushes all its terms, then sums all its packs, then collects all its results.
// A call thus takes one crossing of the links for each shot however long it is, and needs no fence.
#pragma once
#include "inline.cuh"

// A layout says where the pack at some position of a call lies in a buffer. With kAligned, all addresses and lengths
// are multiples of a pack. epilogue_inline.cuh has the other layout.
template <bool kAligned>
struct Contiguous {
  u32 bytes;

  DEVICE Pack load(const char* buffer, u32 at) const {
    return kAligned ? load_pack(buffer + at) : load_some<kPackBytes>(buffer + at, smaller(kPackBytes, bytes - at));
  }
  DEVICE void store(char* buffer, u32 at, Pack p) const {
    kAligned ? store_pack(buffer + at, p) : store_some<kPackBytes>(buffer + at, p, smaller(kPackBytes, bytes - at));
  }
};

// The positions in a chunk that a thread takes together. Those from `end` on do not exist.
struct Stride {
  u32 first, step, end;

  DEVICE u32 at(u32 i) const { return first + i * step; }
  DEVICE bool has(u32 i) const { return at(i) < end; }

  template <u32 kPacks, class Visit>
  DEVICE void for_each(Visit visit) const {
#pragma unroll
    for (u32 i = 0; i < kPacks; i++) {
      if (has(i)) visit(i);
    }
  }
};

DEVICE Pack inverted(Pack p) { return {{~p.word[0], ~p.word[1], ~p.word[2], ~p.word[3]}}; }
DEVICE bool is_missing(Pack line) { return smaller(line.word[0], line.word[2]) == 0; }
DEVICE Pack line_of(Pack p) {
  Pack line = inverted(p);
  line.word[0] += line.word[0] == 0, line.word[2] += line.word[2] == 0;
  return line;
}

// The argument lists the peers in rank order and this rank last, so that the code can name a peer's place in the list.
constexpr u32 kSelf = kMaxInlineRanks - 1;

// With kChunked, each rank sums a chunk. Otherwise every rank's chunk is the whole call.
template <class Math, bool kChunked, class Layout, u32 kRanks, u32 kFewest = kRanks / 2 + 1>
struct FlaglessThread : InlineBase<kRanks, kFewest> {
  using InlineBase<kRanks, kFewest>::args;
  using InlineBase<kRanks, kFewest>::block;
  using InlineBase<kRanks, kFewest>::slot_at;
  static constexpr u32 kPeers = kRanks - 1;
  Layout layout;

  DEVICE u32 rank() const { return args.call.comm.rank; }
  DEVICE bool exists(u32 r) const { return r < kFewest || r < args.call.comm.size; }
  DEVICE u32 start_of(u32 place) const { return kChunked ? args.chunk_starts[place] : 0; }
  DEVICE u32 terms_at() const { return slot_at(block.inline_calls % 2); }
  DEVICE u32 signature_at() const {
    return slot_at(kInlineSlots) + (2 * blockIdx.x + block.inline_calls % 2) * u32(sizeof(u64));
  }

  // Narrows positions to those that a rank's chunk has.
  DEVICE Stride in_chunk_of(u32 place, Stride s) const {
    if (kChunked) s.end = args.chunk_lengths[place];
    return s;
  }

  // Visits each position of a stride for each peer, with the peer's place. If the positions
  // are `theirs`, it leaves out those that the peer's chunk lacks.
  template <u32 kPacks, class Visit>
  DEVICE void for_each_line(Stride s, bool theirs, Visit visit) const {
    s.first = pinned(s.first);  // or every line's address would be worked out once, and spilled
#pragma unroll
    for (u32 i = 0; i < kPacks; i++) {
#pragma unroll
      for (u32 p = 0; p < kPeers; p++) {
        if (exists(p + 1) && (theirs ? in_chunk_of(p, s) : s).has(i)) visit(i, p, s.at(i));
      }
    }
  }

  // Deals a chunk's packs to all threads of the kernel, and stops when a visit returns false. Every thread makes at
  // least one visit, and those of a block make equally many.
  template <u32 kPacks, class Visit>
  DEVICE bool for_each_stride(Visit visit) const {
    const u32 step = gridDim.x * blockDim.x * kPackBytes, end = u32(args.call.chunk_bytes);
    u32 first = blockIdx.x * blockDim.x * kPackBytes;
#pragma unroll 1
    do {
      if (!visit(Stride{first + threadIdx.x * kPackBytes, step, end})) return false;
    } while ((first += kPacks * step) < end);
    return true;
  }

  // A call's first step, which also reads the block's state. False if nothing may be sent. Every lane of the warp must
  // call it.
  template <u32 kPacks>
  DEVICE bool push(Stride s) const {
    Pack terms[kPacks][kChunked ? kPeers : 1] = {};
    for_each_line<kPacks>(s, kChunked, [&](u32 i, u32 p, u32 at) {
      if (kChunked || p == 0) terms[i][p] = layout.load(args.call.buffer[kInput], start_of(p) + at);
    });
    block = args.call.comm.blocks[blockIdx.x];  // any sooner, the compiler would wait for it before it loads the terms
    if (!may_send(block)) return false;
    for_each_line<kPacks>(s, kChunked, [&](u32 i, u32 p, u32 at) {
      store_flagged(args.to[p] + (terms_at() + at), line_of(terms[i][kChunked ? p : 0]));
    });
    return true;
  }

  // Follows the pushes.
  DEVICE void sign() const {
    const bool serves = threadIdx.x + 1 < args.call.comm.size;
    if (serves) store_relaxed((u64*)(args.to[threadIdx.x] + signature_at()), signature_of(args.call, this->number()));
    this->announce(serves);
  }

  // Returns the place of the lane's peer if that has not signed, or else kOnTime.
  DEVICE u32 poll_signature() const {
    const u32 peer = threadIdx.x % kWarp;
    if (peer + 1 >= args.call.comm.size) return kOnTime;
    const u64 got = load_relaxed((const u64*)(args.from[peer] + signature_at()));
    return got == signature_of(args.call, this->number()) ? kOnTime : peer;
  }

  // Loads what each peer has put in a slot, and goes on until all of that has come. False if the wait was aborted.
  // Every lane of the warp must call it.
  template <u32 kPacks, class Poll>
  DEVICE bool receive(u32 slot, Stride s, bool theirs, Pack (&lines)[kPacks][kPeers], Poll more) const {
    auto load = [&](u32 i, u32 p, u32 at) { lines[i][p] = load_flagged(args.from[p] + (slot + at)); };
    for_each_line<kPacks>(s, theirs, load);
    return !warp_any(!this->await([&] {
      u32 late = more();
      for_each_line<kPacks>(s, theirs, [&](u32 i, u32 p, u32 at) {
        if (is_missing(lines[i][p])) load(i, p, at), late = p;
      });
      return late + (late >= rank() && late != kOnTime);
    }));
  }

  template <u32 kPacks>
  DEVICE void clear(u32 slot, Stride s, bool theirs) const {
    for_each_line<kPacks>(s, theirs, [&](u32, u32 p, u32 at) { store_flagged(args.from[p] + (slot + at), {}); });
  }

  // Adds up positions of this rank's chunk, and then the residual's unless that is null. As receive otherwise.
  template <u32 kPacks, bool kDivides>
  DEVICE bool sum(Stride s, const char* residual, Pack* sums) const {
    Pack lines[kPacks][kPeers] = {}, own[kPacks] = {}, residuals[kPacks] = {};
#pragma unroll
    for (u32 i = 0; i < kPacks; i++) {
      if (s.has(i)) own[i] = layout.load(args.call.buffer[kInput], start_of(kSelf) + s.at(i));
      if (s.has(i) && residual) residuals[i] = layout.load(residual, start_of(kSelf) + s.at(i));
    }
    if (!receive(terms_at(), s, false, lines, [&] { return poll_signature(); })) return false;
    admit_next_kernel();
#pragma unroll
    for (u32 i = 0; i < kPacks; i++) {
      // The terms go in rank order, in which the first two may change places.
      Math math(Arithmetic{});
      math.add(inverted(lines[i][0]), true);
#pragma unroll
      for (u32 p = 1; p <= kPeers; p++) {
        if (p == 1 ? rank() <= 1 : rank() == p) math.add(own[i], false);
        if (p < kPeers && exists(p + 1)) math.add(inverted(lines[i][p]), false);
      }
      if (residual) math.add(residuals[i], false);
      sums[i] = !kDivides     ? math.finish_simply(0)
                : kPacks == 1 ? math.finish(args.call.divisor)
                              : math.finish_simply(args.call.divisor);
    }
    return true;
  }

  // The first shot, in which `keep` gets each of this rank's sums with its position. The two-shot form sends them on.
  template <u32 kPacks, bool kDivides, class Keep>
  DEVICE bool reduce(const char* residual, Keep keep) const {
    if (!for_each_stride<kPacks>([&](Stride s) { return push<kPacks>(s); })) return false;
    sign();
    return for_each_stride<kPacks>([&](Stride all) {
      const Stride s = in_chunk_of(kSelf, all);
      Pack sums[kPacks];
      if (!sum<kPacks, kDivides>(s, residual, sums)) return false;
      for_each_line<kChunked ? kPacks : 0>(s, false, [&](u32 i, u32 p, u32 at) {
        store_flagged(args.to[p] + (slot_at(kResultSlot) + at), line_of(sums[i]));
      });
      s.for_each<kPacks>([&](u32 i) { keep(s.at(i), sums[i]); });
      clear<kPacks>(terms_at(), s, false);  // only now, since others wait for what was just sent
      return true;
    });
  }

  template <u32 kPacks>
  DEVICE bool all_reduce() const {
    char* output = args.call.buffer[kOutput];
    if (!reduce<kPacks, true>(nullptr, [&](u32 at, Pack sum) { layout.store(output, start_of(kSelf) + at, sum); }))
      return false;
    return !kChunked || for_each_stride<kPacks>([&](Stride s) {
      Pack lines[kPacks][kPeers] = {};
      if (!receive(slot_at(kResultSlot), s, true, lines, [] { return kOnTime; })) return false;
      for_each_line<kPacks>(
          s, true, [&](u32 i, u32 p, u32 at) { layout.store(output, start_of(p) + at, inverted(lines[i][p])); });
      clear<kPacks>(slot_at(kResultSlot), s, true);
      return true;
    });
  }
};

// How many packs of each rank a thread of a long call takes together, so that its loads cover the memory's latency.
template <u32 kRanks>
constexpr u32 kWidePacks = kRanks == 2   ? 4
                           : kRanks == 4 ? 2
                                         : 1;

// Starts a form of a kernel. The compiler would otherwise merge the forms' books, and one form that is short of
// registers would make all of them spill the block's state.
DEVICE void keep_apart(u32 form) { pinned(form); }

template <class Math, InlineForm kForm, u32 kRanks, bool kWide>
DEVICE void run_flagless(const InlineArgs& args) {
  keep_apart(2 * kRanks + kWide);
  run_inline_call<kForm>(args, [&](BlockState& block) {
    typedef FlaglessThread<Math, kForm == kTwoShot, Contiguous<kWide>, kRanks> Thread;
    const Thread thread = {{args, block}, {u32(args.call.part_bytes)}};
    return thread.template all_reduce<kWide ? kWidePacks<kRanks> : 1>();
  });
}

template <class Math, InlineForm kForm>
DEVICE void run_inline_all_reduce(const InlineArgs& args) {
  if constexpr (Math::kInline) {
    const u32 size = args.call.comm.size;
    if (size <= 2)
      return args.wide ? run_flagless<Math, kForm, 2, true>(args) : run_flagless<Math, kForm, 2, false>(args);
    if (size <= 4)
      return args.wide ? run_flagless<Math, kForm, 4, true>(args) : run_flagless<Math, kForm, 4, false>(args);
    args.wide ? run_flagless<Math, kForm, 8, true>(args) : run_flagless<Math, kForm, 8, false>(args);
  } else {
    run_inline<Math, kForm>(args);
  }
}
