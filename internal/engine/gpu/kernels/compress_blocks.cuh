// Blocks of the compressed formats, one to a thread. They have the bits that package quant gives.
#pragma once
#include "arithmetic.cuh"

enum Format : u32 { kFormatFp8, kFormatInt8, kFormatInt6, kFormatInt4 };

constexpr u32 kBlockLength = 32, kScaleBytes = 2, kTopBytes = 8;
constexpr u32 kSignBit = 0x80000000u, kInfinity = 0x7f800000u;

DEVICE u32 blocks_of(u32 count) { return (count + kBlockLength - 1) / kBlockLength; }

// A block's, without its scale.
DEVICE u32 code_bytes(u32 format) { return format == kFormatInt4 ? 16 : format == kFormatInt6 ? 24 : 32; }

DEVICE u32 wire_bytes(u32 count, u32 format) { return blocks_of(count) * (code_bytes(format) + kScaleBytes); }

DEVICE u32 larger(u32 a, u32 b) { return a > b ? a : b; }

// A block's codes and scale. A short code has a whole byte here, except between narrowed and store_coded.
struct Coded {
  Pack codes[2];
  u32 scale;  // a bfloat16
};

constexpr u32 kEachByte = 0x01010101;

// A message holds the codes of all its blocks, then their scales. Package quant describes the planes of short codes.
DEVICE Coded load_coded(const char* message, u32 blocks, u32 block, u32 format) {
  const u32 scale = *(const volatile u16*)(message + blocks * code_bytes(format) + block * kScaleBytes);
  if (format <= kFormatInt8) {
    const char* codes = message + block * kBlockLength;
    return {{load_pack(codes), load_pack(codes + kPackBytes)}, scale};
  }
  const bool six = format == kFormatInt6;
  const Pack nibbles = load_pack(message + block * kPackBytes);
  const u64 tops = six ? load_unit<u64>(message + blocks * kPackBytes + block * kTopBytes) : 0;
  Coded coded = {{}, scale};
#pragma unroll
  for (u32 i = 0; i < 8; i++) {
    const u32 codes = (nibbles.word[i % 4] >> (i / 4 * 4) & 0x0f * kEachByte) |
                      (u32(tops >> (i % 2 * 32)) >> (i / 2 * 2) & 0x03 * kEachByte) << 4;
    // The product repeats each sign up to the top of its byte.
    coded.codes[i / 4].word[i % 4] = codes | (codes & (six ? 0x20 : 0x08) * kEachByte) * (six ? 0x06 : 0x1e);
  }
  return coded;
}

// Puts short codes in their planes, one in each pack.
DEVICE Coded narrowed(const Coded& coded, u32 format) {
  if (format <= kFormatInt8) return coded;
  Coded planes = {{}, coded.scale};
#pragma unroll
  for (u32 i = 0; i < 8; i++) {
    const u32 codes = coded.codes[i / 4].word[i % 4];
    planes.codes[0].word[i % 4] |= (codes & 0x0f * kEachByte) << (i / 4 * 4);
    planes.codes[1].word[i % 2] |= (codes >> 4 & 0x03 * kEachByte) << (i / 2 * 2);
  }
  return planes;
}

DEVICE void store_coded(char* message, u32 blocks, u32 block, const Coded& coded, u32 format) {
  if (format <= kFormatInt8) {
    store_pack(message + block * kBlockLength, coded.codes[0]);
    store_pack(message + block * kBlockLength + kPackBytes, coded.codes[1]);
  } else {
    store_pack(message + block * kPackBytes, coded.codes[0]);
    if (format == kFormatInt6) *(u64*)(message + blocks * kPackBytes + block * kTopBytes) = half_of(coded.codes[1], 0);
  }
  *(u16*)(message + blocks * code_bytes(format) + block * kScaleBytes) = u16(coded.scale);
}

// The hardware's conversions are not used: some GPUs have none, and some have another E4M3. Both directions
// leave out NaN and overflow, which scaling rules out. The code is in the low byte.
template <u32 kFormat>
DEVICE u32 code_of(float value) {
  if constexpr (kFormat == kFormatInt8) return as_bits(value + 0x1.8p23f);
  constexpr u32 kDropped = 20, kLeastNormal = (127 - 6) << 23;
  // The large number's last place is the code's, and its low bits hold the code's exponent.
  const u32 exponent = larger(as_bits(value) & kInfinity, kLeastNormal);
  const u32 large = exponent + (exponent >> kDropped) + (kDropped << 23) - (kLeastNormal >> kDropped);
  return as_bits(as_float(as_bits(value) & ~kSignBit) + as_float(large)) | as_bits(value) >> 31 << 7;
}

template <u32 kFormat>
DEVICE float value_of(u32 word, u32 byte) {
  const int top = int(word << (24 - 8 * byte));
  if constexpr (kFormat == kFormatInt8) return float(top >> 24);
  return as_float(u32(top >> 4) & 0x87f00000u) * 0x1p120f;
}

// A block as it is summed. Every index is a constant once loops are unrolled, which keeps it in registers.
struct Values {
  float at[kBlockLength];

  DEVICE void reset() {
#pragma unroll
    for (u32 i = 0; i < kBlockLength; i++) at[i] = -0.0f;  // unlike +0, changes no value that is added
  }

  template <u32 kFormat>
  DEVICE void add_as(const Coded& coded) {
    const float scale = as_float(coded.scale << 16);
#pragma unroll
    for (u32 i = 0; i < kBlockLength; i++)
      at[i] += value_of<kFormat>(coded.codes[i / 16].word[i / 4 % 4], i % 4) * scale;
  }

  template <u32 kFormat>
  DEVICE Coded encode_as(float factor) const {
    u32 largest = 0;
#pragma unroll
    for (u32 i = 0; i < kBlockLength; i++) largest = larger(largest, as_bits(at[i]) & ~kSignBit);
    Coded coded = {{}, 0x7fff};
    if (largest >= kInfinity) return coded;
    coded.scale = larger(0x80, as_bits(as_float(largest) * factor) >> 16);
    const float reciprocal = 1 / as_float(coded.scale << 16);
#pragma unroll
    for (u32 i = 0; i < kBlockLength; i++) {
      coded.codes[i / 16].word[i / 4 % 4] |= (code_of<kFormat>(at[i] * reciprocal) & 0xff) << (i % 4 * 8);
    }
    return coded;
  }

  DEVICE void add_coded(const Coded& coded, u32 format) {
    format == kFormatFp8 ? add_as<kFormatFp8>(coded) : add_as<kFormatInt8>(coded);
  }

  DEVICE Coded encode(u32 format) const {
    if (format == kFormatFp8) return encode_as<kFormatFp8>(1 / 256.0f);
    return encode_as<kFormatInt8>(format == kFormatInt4 ? 1 / 7.0f : format == kFormatInt6 ? 1 / 31.0f : 1 / 126.5f);
  }

  DEVICE void divide(u32 divisor) {
#pragma unroll
    for (u32 i = 0; i < kBlockLength; i += 4) {
      const Floats quotients = divide_floats({{at[i], at[i + 1], at[i + 2], at[i + 3]}}, divisor);
#pragma unroll
      for (u32 j = 0; j < 4; j++) at[i + j] = quotients.value[j];
    }
  }

  template <u32 kType>
  DEVICE void add_pack(u32 pack, Pack p) {
#pragma unroll
    for (u32 word = 0, i = 4 * pack; word < 4; word++, i++) {
      const u32 bits = p.word[word];
      if constexpr (kType == kFloat32) {
        at[i] += as_float(bits);
      } else {
        at[2 * i] += kType == kFloat16 ? widen_float16(u16(bits)) : as_float(bits << 16);
        at[2 * i + 1] += kType == kFloat16 ? widen_float16(u16(bits >> 16)) : as_float(bits & 0xffff0000u);
      }
    }
  }

  template <u32 kType>
  static constexpr u32 kPacks = kBlockLength * (kType == kFloat32 ? 4 : 2) / kPackBytes;

  template <u32 kType>
  DEVICE void add_typed(const char* from, u32 bytes) {
    if (bytes == kPacks<kType> * kPackBytes && u64(from) % kPackBytes == 0) {
#pragma unroll
      for (u32 i = 0; i < kPacks<kType>; i++) add_pack<kType>(i, load_pack(from + i * kPackBytes));
      return;
    }
    // One call in a loop, where a call for each pack would push the block out of its registers.
#pragma unroll 1
    for (u32 pack = 0; pack < kPacks<kType>; pack++) {
      const Pack p = load_unaligned(from + pack * kPackBytes, within(pack * kPackBytes, kPackBytes, bytes));
#pragma unroll
      for (u32 i = 0; i < kPacks<kType>; i++) {
        if (i == pack) add_pack<kType>(i, p);
      }
    }
  }

  // Elements beyond `bytes` count as zero.
  DEVICE void add_elements(const char* from, u32 bytes, u32 type) {
    if (type == kFloat16) return add_typed<kFloat16>(from, bytes);
    type == kBFloat16 ? add_typed<kBFloat16>(from, bytes) : add_typed<kFloat32>(from, bytes);
  }

  template <u32 kType>
  DEVICE void store_as(char* to, u32 bytes) const {
#pragma unroll
    for (u32 pack = 0; pack < kPacks<kType>; pack++) {
      Pack p;
#pragma unroll
      for (u32 word = 0, i = 4 * pack; word < 4; word++, i++) {
        if constexpr (kType == kFloat32) p.word[word] = canonical(at[i]);
        if constexpr (kType == kFloat16) p.word[word] = narrow_float16(at[2 * i], at[2 * i + 1]);
        if constexpr (kType == kBFloat16) p.word[word] = narrow_bfloat16(at[2 * i], at[2 * i + 1]);
      }
      store_some<kPackBytes>(to + pack * kPackBytes, p, within(pack * kPackBytes, kPackBytes, bytes));
    }
  }

  DEVICE void store_elements(char* to, u32 bytes, u32 type) const {
    if (type == kFloat16) return store_as<kFloat16>(to, bytes);
    type == kBFloat16 ? store_as<kBFloat16>(to, bytes) : store_as<kFloat32>(to, bytes);
  }
};

struct Source {
  const char* at;
  u64 coded;  // a bool would leave padding, which AMD's compiler copies from the stack
};

// Adds a job's sources. It sends the sum to the job's slots, if there are any, and keeps what their readers will get.
template <class Job>
DEVICE void do_block(const Job& job, u32 block, u32 type, u32 format) {
  const u32 blocks = blocks_of(job.count), size = type_bytes(type), offset = block * kBlockLength * size;
  const u32 bytes = within(block * kBlockLength, kBlockLength, job.count) * size;
  Values values;
  values.reset();
#pragma unroll 1
  for (u32 i = 0; i < job.source_count; i++) {
    const Source source = job.source(i);
    if (source.coded) {
      values.add_coded(load_coded(source.at, blocks, block, format), format);
    } else {
      values.add_elements(source.at + offset, bytes, type);
    }
  }
  if (job.divisor != 0) values.divide(job.divisor);
  if (job.slot_count != 0) {
    const Coded coded = values.encode(format), sent = narrowed(coded, format);
#pragma unroll 1
    for (u32 i = 0; i < job.slot_count; i++) store_coded(job.slot(i), blocks, block, sent, format);
    if (job.kept == nullptr) return;
    values.reset();
    values.add_coded(coded, format);
  }
  values.store_elements(job.kept + offset, bytes, type);
}
