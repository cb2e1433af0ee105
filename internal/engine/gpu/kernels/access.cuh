// Packs, and access to the parts of a caller's buffer that are not whole aligned packs.
#pragma once
#include "platform.cuh"

constexpr u32 kPackBytes = sizeof(Pack);

DEVICE u64 half_of(const Pack& p, u32 i) { return p.word[2 * i] | u64(p.word[2 * i + 1]) << 32; }
DEVICE Pack from_halves(u64 low, u64 high) { return {{u32(low), u32(low >> 32), u32(high), u32(high >> 32)}}; }

// Choosing between the words of packs, or between whole ones, would take their addresses, and so put them on the stack.
DEVICE u32 choose(bool first, u32 a, u32 b) { return first ? a : b; }
DEVICE Pack choose(bool first, Pack a, Pack b) {
#pragma unroll
  for (u32 i = 0; i < 4; i++) a.word[i] = choose(first, a.word[i], b.word[i]);
  return a;
}

template <class T>
DEVICE T smaller(T a, T b) {
  return a < b ? a : b;
}

// How much of [from, from + most) lies below end.
DEVICE u32 within(u64 from, u32 most, u64 end) { return from < end ? u32(smaller<u64>(most, end - from)) : 0; }

template <class Unit>
DEVICE Pack load_units(const char* from, u32 bytes) {
  Pack p = {};
#pragma unroll
  for (u32 at = 0; at < kPackBytes; at += sizeof(Unit)) {
    if (at < bytes) p.word[at / 4] |= u32(load_unit<Unit>(from + at)) << (at % 4 * 8);
  }
  return p;
}

template <class Unit>
DEVICE void store_units(char* to, Pack p, u32 bytes) {
#pragma unroll
  for (u32 at = 0; at < kPackBytes; at += sizeof(Unit)) {
    if (at < bytes) *(Unit*)(to + at) = Unit(p.word[at / 4] >> (at % 4 * 8));
  }
}

// Up to 16 bytes at any address, in the widest units that fit. The rest of the pack is zero.
OUTLINED Pack load_unaligned(const char* from, u32 bytes) {
  const u32 low_bits = u32(u64(from)) | bytes;
  if (low_bits % 4 == 0) return load_units<u32>(from, bytes);
  return low_bits % 2 == 0 ? load_units<u16>(from, bytes) : load_units<u8>(from, bytes);
}

OUTLINED void store_unaligned(char* to, Pack p, u32 bytes) {
  const u32 low_bits = u32(u64(to)) | bytes;
  if (low_bits % 4 == 0) return store_units<u32>(to, p, bytes);
  return low_bits % 2 == 0 ? store_units<u16>(to, p, bytes) : store_units<u8>(to, p, bytes);
}

// As the unaligned forms, with the common case of kBytes aligned bytes in line.
template <u32 kBytes>
DEVICE Pack load_some(const char* from, u32 bytes) {
  if (bytes == 0) return {};
  if (bytes != kBytes || u64(from) % kBytes != 0) return load_unaligned(from, bytes);
  return kBytes == kPackBytes ? load_pack(from) : from_halves(load_unit<u64>(from), 0);
}

template <u32 kBytes>
DEVICE void store_some(char* to, Pack p, u32 bytes) {
  if (bytes == 0) return;
  if (bytes != kBytes || u64(to) % kBytes != 0) return store_unaligned(to, p, bytes);
  if (kBytes == kPackBytes) return store_pack(to, p);
  *(u64*)to = half_of(p, 0);
}
