// Small kernels that between them use every name of platform.cuh.
#include "platform.cuh"

// Bounds every wait, so that a failed test leaves no kernel running.
constexpr u32 kPatience = 5000000;

DEVICE void await(const u64* flag, u64 value) {
  for (u32 turn = 0; turn < kPatience && load_acquire(flag) < value; turn++) {
    turn < 64 ? spin_pause() : spin_sleep();
  }
}

DEVICE u32 grid_thread() { return blockIdx.x * blockDim.x + threadIdx.x; }
DEVICE u32 grid_threads() { return gridDim.x * blockDim.x; }

struct Add {
  Pack* to;
  const Pack* from;
  u64 packs, amount;
};

KERNEL(add, Add, job) {
  for (u64 i = grid_thread(); i < job.packs; i += grid_threads()) {
    Pack pack = load_pack(job.from + i);
    for (u32& word : pack.word) word += u32(job.amount) * SCALE;
    store_pack(job.to + i, pack);
  }
}

struct Handshake {
  u64 *mine, *theirs;
  u64 rounds;
};

KERNEL(handshake, Handshake, job) {
  if (grid_thread() != 0) return;
  for (u64 round = 1; round <= job.rounds; round++) {
    store_relaxed(job.mine, round);
    await(job.theirs, round);
  }
}

struct Cooperate {
  u64* results;
};

struct Indices {
  u32 of_thread[512];
};

// Each thread reports its mirror's index, and the votes that only the last thread carries.
KERNEL(cooperate, Cooperate, job) {
  SHARED(Indices, indices);
  const u32 last = blockDim.x - 1;
  indices.of_thread[threadIdx.x] = grid_thread();
  sync_block();  // the indices are written
  const u32 mirror = indices.of_thread[last - threadIdx.x];
  const bool in_last_warp = threadIdx.x / kWarp == last / kWarp;
  const bool warp_right = warp_any(threadIdx.x == last) == in_last_warp;
  const bool carried = sync_block_any(threadIdx.x == last);
  const bool lost = sync_block_any(false);
  exchange_local(job.results + grid_thread(), warp_right && carried && !lost ? mirror : ~0u);
}

// One for each block of each rank. The slots alternate, so that a round cannot overwrite the last.
struct alignas(128) Inbox {
  Pack bulk[2][512], flagged[2][512], lines[2][512];
  u64 flag;
};

struct Exchange {
  Inbox *mine, *theirs;
  u64* mistakes;
  u64 round;
};

DEVICE u32 payload(u32 round) { return round * 1000003 + grid_thread(); }

DEVICE bool exchange_bulk(Inbox& mine, Inbox& theirs, u32 round) {
  const u32 value = payload(round);
  store_pack(&theirs.bulk[round % 2][threadIdx.x], {{value, value, value, value}});
  sync_block();  // the packs are stored
  if (threadIdx.x == 0) {
    fence_release();
    store_relaxed(&theirs.flag, round);
    await(&mine.flag, round);
  }
  sync_block();  // the flag is seen
  return load_pack(&mine.bulk[round % 2][threadIdx.x]).word[3] == value;
}

DEVICE bool exchange_flagged(Inbox& mine, Inbox& theirs, u32 round) {
  const u32 value = payload(round);
  store_flagged(&theirs.flagged[round % 2][threadIdx.x], {{value, round, value, round}});
  for (u32 turn = 0; turn < kPatience; turn++) {
    const Pack got = load_flagged(&mine.flagged[round % 2][threadIdx.x]);
    if (got.word[1] == round && got.word[3] == round) return got.word[0] == value && got.word[2] == value;
    spin_pause();
  }
  return false;
}

DEVICE bool exchange_lines(Inbox& mine, Inbox& theirs, u32 round) {
  constexpr u32 kLinePacks = kLineBytes / sizeof(Pack);
  const bool holds_flag = threadIdx.x % kLinePacks == kLinePacks - 1;
  const u32 value = payload(round);
  store_lines(&theirs.lines[round % 2][threadIdx.x], {{value, value, value, holds_flag ? round : value}});
  for (u32 turn = 0; turn < kPatience; turn++) {
    const Pack got = load_lines(&mine.lines[round % 2][threadIdx.x]);
    const bool right = got.word[0] == value && got.word[1] == value && got.word[2] == value;
    if (!warp_any(holds_flag && got.word[3] != round)) return right && (holds_flag || got.word[3] == value);
    spin_pause();
  }
  return false;
}

KERNEL(exchange, Exchange, job) {
  Inbox &mine = job.mine[blockIdx.x], &theirs = job.theirs[blockIdx.x];
  const bool bulk = exchange_bulk(mine, theirs, job.round);
  const bool flagged = exchange_flagged(mine, theirs, job.round);
  const bool lines = exchange_lines(mine, theirs, job.round);
  if (!(bulk && flagged && lines) && load_relaxed(job.mistakes) == 0) store_relaxed(job.mistakes, job.round);
}

struct Convert {
  Pack* values;
  u64 count;
};

// Takes a float and a float16. Gives the float as float16 and as bfloat16, each beside its negation,
// the float16 as a float, and the float's square minus one after a trip through double.
KERNEL(convert, Convert, job) {
  for (u64 i = grid_thread(); i < job.count; i += grid_threads()) {
    const Pack in = job.values[i];
    const float value = as_float(in.word[0]), again = float(as_double(as_bits(double(value))));
    job.values[i] = {{narrow_float16(value, -value), narrow_bfloat16(value, -value),
                      as_bits(widen_float16(u16(in.word[1]))), as_bits(value * again - 1.0f)}};
  }
}
