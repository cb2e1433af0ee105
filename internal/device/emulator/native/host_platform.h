// The twin of every name in platform.cuh, for a host compiler.
#pragma once
#include <time.h>

#include "thread.h"

constexpr u32 kWarp = SHOAL_WARP;
constexpr u32 kLineBytes = SHOAL_LINE_BYTES;
constexpr bool kMeshOfLinks = kWarp == 64;

#define threadIdx (emulator::self().thread_index)
#define blockIdx (emulator::self().block_index)
#define blockDim (emulator::self().block_size)
#define gridDim (emulator::self().grid_size)

#define DEVICE inline
#define APART inline
#define OUTLINED inline __attribute__((noinline))

// The second macro lets the name be a macro itself.
#define KERNEL(name, Argument, argument) EMULATED_KERNEL(name, Argument, argument)
#define EMULATED_KERNEL(name, Argument, argument)                                                       \
  static void body_of_##name(const Argument& argument);                                                 \
  static void enter_##name(const void* bytes) { body_of_##name(*static_cast<const Argument*>(bytes)); } \
  extern "C" __attribute__((visibility("default")))                                                     \
  const emulator::Kernel emulated_##name = {sizeof(Argument), #name, kWarp, kLineBytes, enter_##name};  \
  static void body_of_##name(const Argument& argument)

#define SHARED(Type, name)                                                        \
  static_assert(sizeof(Type) <= 48 << 10, "a block has 48 KiB of shared memory"); \
  Type& name = *static_cast<Type*>(emulator::self().shared(sizeof(Type)))

namespace emulator {
inline Pack to_pack(Halves halves) { return __builtin_bit_cast(Pack, halves); }
inline Halves to_halves(Pack pack) { return __builtin_bit_cast(Halves, pack); }
}  // namespace emulator

// The compiler calls this for a plain access that is misaligned, which a GPU would not forgive.
extern "C" void __ubsan_handle_type_mismatch_v1(void* site, void* address) {
  const auto* at = static_cast<const emulator::Site*>(site);
  emulator::self().fail("misaligned access to %p at %s:%u", address, at->file, at->line);
}

DEVICE void sync_block(emulator::Site site = {}) { emulator::self().sync_block(false, site); }
DEVICE void sync_shared(emulator::Site site = {}) { sync_block(site); }
DEVICE bool sync_block_any(bool vote, emulator::Site site = {}) { return emulator::self().sync_block(vote, site); }
DEVICE bool warp_any(bool vote, emulator::Site site = {}) { return emulator::self().sync_warp(vote, site); }
DEVICE u32 shuffle_xor(u32 value, u32 mask, emulator::Site site = {}) {
  return emulator::self().shuffle_xor(value, mask, site);
}
DEVICE u32 add_shared(u32* at, u32 value) { return __atomic_fetch_add(at, value, __ATOMIC_RELAXED); }
DEVICE void spin_pause() { emulator::self().spin(false); }
DEVICE void spin_sleep() { emulator::self().spin(true); }

DEVICE u64 load_relaxed(const u64* from) { return emulator::self().load_flag(from, false); }
DEVICE u64 load_acquire(const u64* from) { return emulator::self().load_flag(from, true); }
DEVICE u64 load_polled(const u64* from) { return load_relaxed(from); }
DEVICE void acquire_polled() { emulator::self().acquire(); }
DEVICE void store_relaxed(u64* to, u64 value) { emulator::self().store_flag(to, value); }
DEVICE void fence_release() { emulator::self().fence(); }
DEVICE void release_earlier_kernels() {}
DEVICE void admit_next_kernel() {}
DEVICE u64 exchange_local(u64* at, u64 value) { return emulator::self().store_flag(at, value); }
DEVICE u64 nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  return u64(now.tv_sec) * 1000000000 + now.tv_nsec;
}
DEVICE u32 pinned(u32 value) { return value; }
template <class Count>
DEVICE Count add_local(Count* at, Count value) {
  return emulator::self().stores(at, sizeof(Count)) ? __atomic_fetch_add(at, value, __ATOMIC_RELAXED) : Count(~0ull);
}

DEVICE Pack load_flagged(const void* from) { return emulator::to_pack(emulator::self().load_flagged(from)); }
DEVICE void store_flagged(void* to, Pack p) { emulator::self().store_flagged(to, emulator::to_halves(p)); }

DEVICE Pack load_lines(const void* from, emulator::Site site = {}) {
  return emulator::to_pack(emulator::self().load_lines(from, site));
}
DEVICE void store_lines(void* to, Pack p, emulator::Site site = {}) {
  emulator::self().store_lines(to, emulator::to_halves(p), site);
}

DEVICE Pack load_pack(const void* from) { return emulator::to_pack(emulator::self().load_pack(from)); }
DEVICE void store_pack(void* to, Pack p) { emulator::self().store_pack(to, emulator::to_halves(p)); }
// Spoils the line, so that a late or misplaced discard gives wrong data.
DEVICE void discard_line(void* line) { store_pack(line, {{0xdeaddead, 0xdeaddead, 0xdeaddead, 0xdeaddead}}); }
constexpr bool kCacheHints = false, kCallsSpill = true;
DEVICE Pack load_pack_once(const void* from) { return load_pack(from); }
DEVICE void store_pack_once(void* to, Pack p) { store_pack(to, p); }
template <class Unit>
DEVICE Unit load_unit(const void* from) {
  return emulator::self().loads(from, sizeof(Unit)) ? *(const volatile Unit*)from : Unit(~0ull);
}

DEVICE float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }
DEVICE double as_double(u64 bits) { return __builtin_bit_cast(double, bits); }
DEVICE u64 as_bits(double value) { return __builtin_bit_cast(u64, value); }
DEVICE float square_root(float value) { return __builtin_sqrtf(value); }

namespace emulator {

inline u32 shift_to_nearest_even(u32 bits, u32 shift) {
  return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

inline u32 to_float16(float value) {
  if (value != value) return 0x7fff;
  const u32 sign = as_bits(value) >> 16 & 0x8000;
  const float magnitude = __builtin_fabsf(value);
  if (magnitude >= 65520.0f) return sign | 0x7c00;
  // Floats just above one half are spaced as float16's denormals are.
  if (magnitude < 0x1p-14f) return sign | (as_bits(magnitude + 0.5f) - as_bits(0.5f));
  return sign | shift_to_nearest_even(as_bits(magnitude) - ((127 - 15) << 23), 13);
}

inline u32 to_bfloat16(float value) { return value != value ? 0x7fff : shift_to_nearest_even(as_bits(value), 16); }

}  // namespace emulator

DEVICE float widen_float16(u16 bits) {
  const u32 sign = u32(bits & 0x8000) << 16, magnitude = bits & 0x7fff;
  if (magnitude > 0x7c00) return as_float(0x7fffffff);
  if (magnitude == 0x7c00) return as_float(sign | 0x7f800000);
  return as_float(sign | magnitude << 13) * 0x1p112f;
}
DEVICE u32 narrow_float16(float low, float high) {
  return emulator::to_float16(low) | emulator::to_float16(high) << 16;
}
DEVICE u32 narrow_bfloat16(float low, float high) {
  return emulator::to_bfloat16(low) | emulator::to_bfloat16(high) << 16;
}
