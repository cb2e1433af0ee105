// Kernels that do what a GPU would not forgive.
#include "platform.cuh"

struct Job {
  u8* memory;
  u64 bytes, zero;
};

KERNEL(misaligned_pack, Job, job) { load_pack(job.memory + 8); }
KERNEL(misaligned_word, Job, job) { *reinterpret_cast<u32*>(job.memory + 1) = 1; }
KERNEL(misaligned_lines, Job, job) { load_lines(job.memory + 16 + 16 * threadIdx.x); }
KERNEL(scattered_lines, Job, job) { load_lines(job.memory + 32 * (threadIdx.x % kWarp)); }
KERNEL(long_overrun, Job, job) { store_pack(job.memory + job.bytes + 256, {}); }
KERNEL(short_overrun, Job, job) { store_pack(job.memory + job.bytes, {}); }
KERNEL(null_pointer, Job, job) { *reinterpret_cast<u32*>(job.zero) = 1; }

KERNEL(deep_stack, Job, job) {
  volatile u8 local[100000];
  local[job.zero] = 1;
}

KERNEL(divergent_barriers, Job, job) {
  if (threadIdx.x < kWarp) {
    sync_block();
  } else {
    sync_block();
  }
}

KERNEL(divergent_warp, Job, job) {
  if (threadIdx.x == 1) warp_any(true);
  sync_block();
}

KERNEL(early_exit, Job, job) {
  if (threadIdx.x != 5) sync_block();
}

KERNEL(sleeps, Job, job) {
  for (;;) spin_sleep();
}
