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
#elif !defined(__HIP__)  // NVIDIA. The comments in this half say what each name means.

#define DEVICE __device__ __forceinline__
#define OUTLINED __device__ __noinline__
// For a large function that would make its caller's loops spill.
#define APART OUTLINED
// A launch may overlap the end of the kernel before it, so a kernel's first act is to wait for that one.
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
// Lets the stream's next kernel be launched, if it waits so, once every block has called this or ended. That kernel
// then holds multiprocessors, so a block calls this only when it knows that its peers are running.
DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
// Brings the start of a kernel's argument into the constant cache, while the kernel before it ends. Its lines would
// otherwise be missed one after another. There is no instruction for that, so the words decide on a harmless pause.
template <class Argument>
DEVICE void prefetch_argument(const Argument& argument) {
  constexpr u32 kMostWords = 160, kStep = 8;
  u32 mixed = 0;
#pragma unroll
  for (u32 i = 0; i < sizeof(Argument) / sizeof(u32) && i < kMostWords; i += kStep) mixed ^= ((const u32*)&argument)[i];
  if (mixed == 0x9e3779b9) __nanosleep(1);
}
// Half a multiprocessor at most, so that blocks of ranks that share a GPU always fit side by side.
#define KERNEL(name, Argument, argument) CUDA_KERNEL(name, Argument, argument)
#define CUDA_KERNEL(name, Argument, argument)                                                            \
  DEVICE void body_of_##name(const Argument& argument);                                                  \
  extern "C" __global__ void __launch_bounds__(512, 2) name(const __grid_constant__ Argument argument) { \
    prefetch_argument(argument);                                                                         \
    await_previous_kernel();                                                                             \
    body_of_##name(argument);                                                                            \
  }                                                                                                      \
  DEVICE void body_of_##name(const Argument& argument)
// A kernel's one variable in block-shared memory.
#define SHARED(Type, name) __shared__ Type name

constexpr u32 kWarp = 32;
constexpr u32 kLineBytes = 128;
// Whether each pair of GPUs has a link of its own, which is idle unless that pair uses it.
constexpr bool kMeshOfLinks = false;
// Whether a thread has too few registers to keep a tile's packs in them during a call.
constexpr bool kCallsSpill = true;

// Read afresh at each use. Otherwise the compiler works out all that depends on it up front, and spills that in the
// loops.
DEVICE uint3 thread_index() {
  u32 x;
  asm volatile("mov.u32 %0, %tid.x;" : "=r"(x));
  __builtin_assume(x < 512);
  return {x, 0, 0};
}
#define threadIdx thread_index()

DEVICE void sync_block() { __syncthreads(); }
// A block barrier that need order only block-shared memory.
DEVICE void sync_shared() { __syncthreads(); }
// A block barrier that also tells every thread whether any of them passed true.
DEVICE bool sync_block_any(bool vote) { return __syncthreads_or(vote); }
// Every lane of the warp must call it.
DEVICE bool warp_any(bool vote) { return __any_sync(~0u, vote); }
// The same. It returns the value of the lane whose number differs from this one's in the bits of the mask.
DEVICE u32 shuffle_xor(u32 value, u32 mask) { return __shfl_xor_sync(~0u, value, mask); }
// For a count in block-shared memory. It returns the old value.
DEVICE u32 add_shared(u32* at, u32 value) { return atomicAdd(at, value); }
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
// A loop that waits for a flag reads it with load_polled, and calls acquire_polled once, when it has seen what it
// waits for. Together they are a load_acquire.
DEVICE u64 load_polled(const u64* from) { return load_acquire(from); }
DEVICE void acquire_polled() {}
DEVICE void store_relaxed(u64* to, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}
// Orders earlier accesses before later stores: this thread's, and those of threads that it has met
// at a block barrier since.
DEVICE void fence_release() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
// The same for the stores of kernels that have ended. Here those are already where peers read them.
DEVICE void release_earlier_kernels() {}
DEVICE u64 exchange_local(u64* at, u64 value) { return atomicExch(at, value); }
// Returns the old value.
template <class Count>
DEVICE Count add_local(Count* at, Count value) {
  return atomicAdd(at, value);
}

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

// Lanes that have parted at a branch may stay apart after __syncwarp, and would move a line bit by bit.
// Then its last pack is stored after the rest, and loaded before.
DEVICE bool lanes_run_together() {
  __syncwarp();
  return __activemask() == ~0u;
}
DEVICE bool ends_line() { return (threadIdx.x + 1) % (kLineBytes / sizeof(Pack)) == 0; }
OUTLINED Pack load_lines_apart(const void* from) {
  const Pack last = load_flagged(from);
  fence_release();
  __syncwarp();
  return ends_line() ? last : load_flagged(from);
}
OUTLINED void store_lines_apart(void* to, Pack p) {
  if (!ends_line()) store_flagged(to, p);
  fence_release();
  __syncwarp();
  if (ends_line()) store_flagged(to, p);
}

// Every lane of the warp calls these, on consecutive packs. Whoever gets the last pack of a line of kLineBytes
// gets the rest of it too, within a GPU and over NVLink, but not over PCIe. A caller must use all four words, or
// the assembler may load them one by one.
DEVICE Pack load_lines(const void* from) { return lanes_run_together() ? load_flagged(from) : load_lines_apart(from); }
DEVICE void store_lines(void* to, Pack p) { lanes_run_together() ? store_flagged(to, p) : store_lines_apart(to, p); }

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
// The same for data that passes through once, and so should be the first to leave the second-level cache.
constexpr bool kCacheHints = true;
DEVICE Pack load_pack_once(const void* from) {
  Pack p;
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("ld.global.cg.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(p.word[0]), "=r"(p.word[1]), "=r"(p.word[2]), "=r"(p.word[3])
               : "l"(from), "l"(policy)
               : "memory");
  return p;
}
DEVICE void store_pack_once(void* to, Pack p) {
  asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(p.word[0]), "r"(p.word[1]), "r"(p.word[2]),
               "r"(p.word[3])
               : "memory");
}
// Counts as a store of undefined data to a line, which the second-level cache then need not write back.
DEVICE void discard_line(void* line) { asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory"); }
// As load_pack, for an aligned integer.
template <class Unit>
DEVICE Unit load_unit(const void* from) {
  return *(const volatile Unit*)from;
}

// Arithmetic: round to nearest even, denormals kept, never fused.
DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 as_bits(float value) { return __float_as_uint(value); }
DEVICE double as_double(u64 bits) { return __longlong_as_double(bits); }
DEVICE u64 as_bits(double value) { return __double_as_longlong(value); }
DEVICE float square_root(float value) { return __fsqrt_rn(value); }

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

#if __CUDA_ARCH__ >= 900
// Defined only where the hardware has it. It saturates, and turns any NaN into 0x7f.
#define SHOAL_NARROWS_E4M3
DEVICE u32 narrow_e4m3(float low, float high) {
  u16 codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  return codes;
}
DEVICE u32 narrow_e5m2(float low, float high) {
  u16 codes;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  return codes;
}
// Turns two codes into two float16.
DEVICE u32 widen_e4m3(u16 codes) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
  return halves;
}
#endif

#else  // AMD's CDNA. It needs none of HIP's headers or device libraries.

// The lanes of a warp run in lockstep here, so none may wait for something that another has yet to do.
constexpr u32 kWarp = 64;
constexpr u32 kLineBytes = 64;
constexpr bool kMeshOfLinks = true;
constexpr bool kCallsSpill = false;

#define DEVICE __attribute__((device, always_inline)) inline
#define OUTLINED __attribute__((device, noinline))
#define APART DEVICE  // there are registers enough, and a call would need a stack
// Four warps to each of a compute unit's four parts make two blocks. The argument is read where the
// launch left it: a copy would live on the stack.
#define KERNEL(name, Argument, argument) CDNA_KERNEL(name, Argument, argument)
#define CDNA_KERNEL(name, Argument, argument)                                                                \
  DEVICE void body_of_##name(const Argument& argument);                                                      \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, 512), amdgpu_waves_per_eu(4))) void name( \
      Argument) {                                                                                            \
    body_of_##name(*(const Argument*)__builtin_amdgcn_kernarg_segment_ptr());                                \
  }                                                                                                          \
  DEVICE void body_of_##name(const Argument& argument)
#define SHARED(Type, name) __attribute__((shared)) Type name

#define threadIdx (cdna::Index{__builtin_amdgcn_workitem_id_x()})
#define blockIdx (cdna::Index{__builtin_amdgcn_workgroup_id_x()})
#define blockDim (cdna::Index{__builtin_amdgcn_workgroup_size_x()})
#define gridDim (cdna::Index{__builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x()})

namespace cdna {

struct Index {
  u32 x;
};

typedef u32 Words __attribute__((ext_vector_type(4)));
DEVICE Pack to_pack(Words w) { return {{w.x, w.y, w.z, w.w}}; }
DEVICE Words to_words(Pack p) { return Words{p.word[0], p.word[1], p.word[2], p.word[3]}; }

// An access that might be to shared memory is slower, and is waited for together with those that are.
template <class T>
DEVICE __attribute__((address_space(1))) T* global(const void* address) {
  return (__attribute__((address_space(1))) T*)address;
}

// The compiler leaves out waits that it sees no need for, and it does not see store_flagged's stores.
DEVICE void finish_accesses() { asm volatile("s_waitcnt vmcnt(0)" ::: "memory"); }

DEVICE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

}  // namespace cdna

// A fence waits only for its own warp's accesses, so the other warps finish theirs here.
DEVICE void sync_block() {
  cdna::finish_accesses();
  cdna::barrier();
}
DEVICE void sync_shared() { cdna::barrier(); }
DEVICE bool warp_any(bool vote) { return __builtin_amdgcn_ballot_w64(vote) != 0; }
DEVICE u32 shuffle_xor(u32 value, u32 mask) {
  return __builtin_amdgcn_ds_bpermute((threadIdx.x % kWarp ^ mask) * 4, value);
}
DEVICE u32 add_shared(u32* at, u32 value) {
  return __atomic_fetch_add((__attribute__((address_space(3))) u32*)at, value, __ATOMIC_RELAXED);
}
DEVICE bool sync_block_any(bool vote) {
  alignas(u64) __attribute__((shared)) u8 by_warp[512 / kWarp];
  by_warp[threadIdx.x / kWarp] = warp_any(vote);
  sync_block();
  u64 votes;
  __builtin_memcpy(&votes, by_warp, sizeof votes);
  cdna::barrier();  // all have read the votes before any casts the next
  return votes << (64 - (blockDim.x + kWarp - 1) / kWarp * 8) != 0;
}
DEVICE void spin_pause() {}
DEVICE void admit_next_kernel() {}
DEVICE void spin_sleep() { __builtin_amdgcn_s_sleep(64); }  // in units of 64 cycles

#ifdef __gfx90a__
#define CDNA_TICK_NANOSECONDS 40
#define CDNA_SYSTEM_SCOPE ""  // stores to scratch and to the host are never held back
#else
#define CDNA_TICK_NANOSECONDS 10
#define CDNA_SYSTEM_SCOPE " sc0 sc1"
#endif

DEVICE u64 nanoseconds() { return __builtin_amdgcn_s_memrealtime() * CDNA_TICK_NANOSECONDS; }

DEVICE u32 pinned(u32 value) {
  asm volatile("" : "+v"(value));
  return value;
}

// The compiler's atomics have system scope. An acquire invalidates the caches, and a release writes them back.
DEVICE u64 load_relaxed(const u64* from) { return __atomic_load_n(cdna::global<u64>(from), __ATOMIC_RELAXED); }
DEVICE u64 load_acquire(const u64* from) { return __atomic_load_n(cdna::global<u64>(from), __ATOMIC_ACQUIRE); }
// An invalidation in every turn would empty the caches under all the kernels that share them.
DEVICE u64 load_polled(const u64* from) { return load_relaxed(from); }
DEVICE void acquire_polled() { __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, ""); }
DEVICE void store_relaxed(u64* to, u64 value) { __atomic_store_n(cdna::global<u64>(to), value, __ATOMIC_RELAXED); }
DEVICE void fence_release() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
  cdna::finish_accesses();
}
DEVICE void release_earlier_kernels() { fence_release(); }
DEVICE u64 exchange_local(u64* at, u64 value) {
  return __atomic_exchange_n(cdna::global<u64>(at), value, __ATOMIC_RELAXED);
}
template <class Count>
DEVICE Count add_local(Count* at, Count value) {
  return __atomic_fetch_add(cdna::global<Count>(at), value, __ATOMIC_RELAXED);
}

// No atomic has 16 bytes, and a volatile load is waited for at once. So many flagged packs can be polled
// together only in halves.
DEVICE Pack load_flagged(const void* from) {
  const u64 low = load_relaxed((const u64*)from), high = load_relaxed((const u64*)from + 1);
  return {{u32(low), u32(low >> 32), u32(high), u32(high >> 32)}};
}
// The pause keeps the next instruction from overwriting the data before the store has read it.
DEVICE void store_flagged(void* to, Pack p) {
  asm volatile("global_store_dwordx4 %0, %1, off" CDNA_SYSTEM_SCOPE "\n\ts_nop 1" ::"v"(to), "v"(cdna::to_words(p))
               : "memory");
}

// Each is one instruction for the whole warp. Lines move at once within a GPU and over xGMI.
DEVICE Pack load_lines(const void* from) {
  __builtin_amdgcn_wave_barrier();
  return cdna::to_pack(*cdna::global<volatile cdna::Words>(from));
}
DEVICE void store_lines(void* to, Pack p) {
  __builtin_amdgcn_wave_barrier();
  store_flagged(to, p);
}

template <class Unit>
DEVICE Unit load_unit(const void* from) {
  return __builtin_nontemporal_load(cdna::global<Unit>(from));
}
DEVICE Pack load_pack(const void* from) { return cdna::to_pack(load_unit<cdna::Words>(from)); }
DEVICE void store_pack(void* to, Pack p) {
  __builtin_nontemporal_store(cdna::to_words(p), cdna::global<cdna::Words>(to));
}
DEVICE void discard_line(void*) {}
constexpr bool kCacheHints = false;
DEVICE Pack load_pack_once(const void* from) { return load_pack(from); }
DEVICE void store_pack_once(void* to, Pack p) { store_pack(to, p); }

DEVICE float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }
DEVICE double as_double(u64 bits) { return __builtin_bit_cast(double, bits); }
DEVICE u64 as_bits(double value) { return __builtin_bit_cast(u64, value); }
DEVICE float square_root(float value) { return __builtin_sqrtf(value); }

namespace cdna {

// Were the compiler to see where the value comes from, it could merge that operation with the conversion,
// and round only once.
DEVICE u32 to_float16(float value) {
  asm("" : "+v"(value));
  return value != value ? 0x7fff : __builtin_bit_cast(u16, _Float16(value));
}
DEVICE u32 to_bfloat16(float value) {
  return value != value ? 0x7fff : (as_bits(value) + 0x7fff + (as_bits(value) >> 16 & 1)) >> 16;
}

}  // namespace cdna

DEVICE float widen_float16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
DEVICE u32 narrow_float16(float low, float high) { return cdna::to_float16(low) | cdna::to_float16(high) << 16; }
DEVICE u32 narrow_bfloat16(float low, float high) { return cdna::to_bfloat16(low) | cdna::to_bfloat16(high) << 16; }

#endif
