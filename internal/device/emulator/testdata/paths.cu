// Kernels that show what a path between devices does.
#include "platform.cuh"

struct Move {
  Pack* to;
  const Pack* from;
};

// Each takes one warp, and moves a pack or less for each lane.
KERNEL(packs, Move, m) { store_pack(m.to + threadIdx.x, load_pack(m.from + threadIdx.x)); }
KERNEL(flagged, Move, m) { store_flagged(m.to + threadIdx.x, load_flagged(m.from + threadIdx.x)); }
KERNEL(lines, Move, m) { store_lines(m.to + threadIdx.x, load_lines(m.from + threadIdx.x)); }
KERNEL(words, Move, m) {
  u64* to = (u64*)(m.to + threadIdx.x);
  const u64* from = (const u64*)(m.from + threadIdx.x);
  store_relaxed(to, load_acquire(from));
  store_relaxed(to + 1, load_unit<u64>(from + 1));
}

struct Volley {
  Pack *mine, *theirs;
  u64* torn;
  u64 serves, loads_again;
};

// Two warps send lines to and fro, and note whether one arrived in parts.
KERNEL(volley, Volley, v) {
  const bool holds_flag = (threadIdx.x + 1) % (kLineBytes / sizeof(Pack)) == 0;
  for (u32 round = 1; round <= 200; round++) {
    if (v.serves) store_lines(v.theirs + threadIdx.x, {{round}});
    Pack got;
    while (got = load_lines(v.mine + threadIdx.x), warp_any(holds_flag && got.word[0] != round)) spin_pause();
    if (v.loads_again) got = load_lines(v.mine + threadIdx.x);
    if (got.word[0] != round) store_relaxed(v.torn, 1);
    if (!v.serves) store_lines(v.theirs + threadIdx.x, {{round}});
  }
}
