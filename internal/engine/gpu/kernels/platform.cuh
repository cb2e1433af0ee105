// Everything that differs between vendors. The other kernel files use only these names, threadIdx.x,
// blockIdx.x, blockDim.x, gridDim.x and plain C++.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

// The unit of bulk access.
struct alignas(16) Pack {
  u32 word[4];
};

#ifdef SHOAL_PLATFORM
#include SHOAL_PLATFORM
#else

#define DEVICE __device__ __forceinline__
#define OUTLINED __device__ __noinline__
// Half a multiprocessor at most, so that blocks of ranks that share a GPU always fit side by side.
#define KERNEL(name, Argument, argument) \
  extern "C" __global__ void __launch_bounds__(512, 2) name(const __grid_constant__ Argument argument)
// A kernel's one variable in block-shared memory.
#define SHARED(Type, name) __shared__ Type name

constexpr u32 kWarp = 32;
constexpr u32 kLineBytes = 128;

DEVICE void sync_block() { __syncthreads(); }
// A block barrier that also tells every thread whether any of them passed true.
DEVICE bool sync_block_any(bool vote) { return __syncthreads_or(vote); }
// Every lane of the warp must call it.
DEVICE bool warp_any(bool vote) { return __any_sync(~0u, vote); }
// Called in every turn of a loop that waits for another block.
DEVICE void spin_pause() {}
DEVICE void spin_sleep() { __nanosleep(2000); }

// The device's clock. Its origin is unspecified.
DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
  return now;
}

// Makes the compiler keep a value in a register, where it would compute it again at each use.
DEVICE u32 pinned(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Flags. They may live on another GPU or on the host, hence system scope.
DEVICE u64 load_relaxed(const u64* from) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}
DEVICE u64 load_acquire(const u64* from) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}
DEVICE void store_relaxed(u64* to, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}
// Orders earlier accesses before later stores: this thread's, and those of threads that it has met
// at a block barrier since.
DEVICE void fence_release() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
DEVICE u64 exchange_local(u64* at, u64 value) { return atomicExch(at, value); }
DEVICE void add_local(u64* at, u64 value) { atomicAdd(at, value); }

// A pack that carries its own flags. Each aligned 8-byte half arrives whole, in any order.
DEVICE Pack load_flagged(const void* from) {
  u64 low, high;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(low), "=l"(high) : "l"(from) : "memory");
  return {{u32(low), u32(low >> 32), u32(high), u32(high >> 32)}};
}
DEVICE void store_flagged(void* to, Pack p) {
  const u64 low = p.word[0] | u64(p.word[1]) << 32, high = p.word[2] | u64(p.word[3]) << 32;
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(low), "l"(high) : "memory");
}

// Every lane of the warp calls these together, on consecutive packs. Each kLineBytes move at once
// within a GPU and over NVLink, but not over PCIe.
DEVICE Pack load_lines(const void* from) {
  __syncwarp();
  return load_flagged(from);
}
DEVICE void store_lines(void* to, Pack p) {
  __syncwarp();
  store_flagged(to, p);
}

// Bulk data, ordered by the flags above. It bypasses the first-level cache, which peers' stores do
// not update.
DEVICE Pack load_pack(const void* from) {
  Pack p;
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(p.word[0]), "=r"(p.word[1]), "=r"(p.word[2]), "=r"(p.word[3])
               : "l"(from)
               : "memory");
  return p;
}
DEVICE void store_pack(void* to, Pack p) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(p.word[0]), "r"(p.word[1]), "r"(p.word[2]),
               "r"(p.word[3])
               : "memory");
}

// Arithmetic: round to nearest even, denormals kept, never fused.
DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 as_bits(float value) { return __float_as_uint(value); }
DEVICE double as_double(u64 bits) { return __longlong_as_double(bits); }
DEVICE u64 as_bits(double value) { return __double_as_longlong(value); }

// The narrowing conversions take two values, return the first in the low half, and turn any NaN
// into 0x7fff.
DEVICE float widen_float16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
DEVICE u32 narrow_float16(float low, float high) {
  u32 bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
DEVICE u32 narrow_bfloat16(float low, float high) {
  u32 bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

#endif
