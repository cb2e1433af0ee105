// Reductions on packs. They give the bits that package reduce gives.
//
// A Math takes the sources of one pack in order through add, then gives the result through finish.
#pragma once
#include "access.cuh"
#include "layout.cuh"

struct Arithmetic {
  u32 type, op, divisor;
  u32 premultiplied;
  Pack factor;  // the scalar of a pre-multiplied sum, in every element
};

DEVICE u32 type_bytes(u32 type) { return 0x11112842884411ull >> (4 * type) & 15; }

DEVICE u32 canonical(float value) { return value == value ? as_bits(value) : 0x7fffffffu; }
DEVICE u64 canonical(double value) { return value == value ? as_bits(value) : 0x7fffffffffffffffull; }

struct Floats {
  float value[4];
};

// Exact division is long, and in line it would crowd the loops that mostly do without it.
OUTLINED Floats divide_floats(Floats sums, u32 divisor) {
#pragma unroll
  for (u32 i = 0; i < 4; i++) sums.value[i] /= float(divisor);
  return sums;
}

// Zero stands for no divisor, and a power of two has an exact reciprocal. Any other takes a call, around which a loop
// with many packs in registers would spill.
DEVICE bool divides_simply(u32 divisor) { return (divisor & (divisor - 1)) == 0; }

// The sums that training and serving spend their time in.
template <u32 kType>
struct FloatSum {
  static constexpr bool kInline = true;
  static constexpr u32 kPerWord = kType == kFloat32 ? 1 : 2;
  float sum[4 * kPerWord];

  DEVICE explicit FloatSum(const Arithmetic&) {
#pragma unroll
    for (u32 i = 0; i < 4 * kPerWord; i++) sum[i] = -0.0f;  // unlike +0, changes no value that is added
  }

  DEVICE void add(Pack p, bool) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      const u32 word = p.word[i];
      if constexpr (kType == kFloat32) {
        sum[i] += as_float(word);
      } else {
        sum[2 * i] += kType == kFloat16 ? widen_float16(u16(word)) : as_float(word << 16);
        sum[2 * i + 1] += kType == kFloat16 ? widen_float16(u16(word >> 16)) : as_float(word & 0xffff0000u);
      }
    }
  }

  DEVICE Pack finish(u32 divisor) {
    if (!divides_simply(divisor)) {
#pragma unroll
      for (u32 i = 0; i < 4 * kPerWord; i += 4) {
        const Floats quotients = divide_floats({{sum[i], sum[i + 1], sum[i + 2], sum[i + 3]}}, divisor);
#pragma unroll
        for (u32 j = 0; j < 4; j++) sum[i + j] = quotients.value[j];
      }
      divisor = 0;
    }
    return finish_simply(divisor);
  }

  DEVICE Pack finish_simply(u32 divisor) {
    const float reciprocal = divisor == 0 ? 1.0f : as_float(2 * as_bits(1.0f) - as_bits(float(divisor)));
#pragma unroll
    for (u32 i = 0; i < 4 * kPerWord; i++) sum[i] *= reciprocal;
    Pack p;
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      if constexpr (kType == kFloat32) p.word[i] = canonical(sum[i]);
      if constexpr (kType == kFloat16) p.word[i] = narrow_float16(sum[2 * i], sum[2 * i + 1]);
      if constexpr (kType == kBFloat16) p.word[i] = narrow_bfloat16(sum[2 * i], sum[2 * i + 1]);
    }
    return p;
  }

  // Pre-multiplied sums go to AnyMath.
  static DEVICE Pack scale(Pack p, const Arithmetic&) { return p; }
};

// Everything below serves every type and operation from one copy of the code.

DEVICE float widen_float8(u32 bits, u32 type) {
  if (type == kFloat8E5M2) return widen_float16(u16(bits << 8));
  if ((bits & 0x7f) == 0x7f) return as_float(0x7fffffffu);
  return widen_float16(u16((bits & 0x80) << 8 | (bits & 0x7f) << 7)) * 256.0f;
}

// The FNUZ formats have a bias one higher, no infinity, and their one NaN in the place of negative zero.
DEVICE float widen_fnuz(u32 bits, u32 type) {
  const bool e5m2 = type == kFloat8E5M2FNUZ;
  if (bits == 0x80) return as_float(0x7fffffffu);
  return as_float((bits & 0x80) << 24 | (bits & 0x7f) << (e5m2 ? 21 : 20)) * (e5m2 ? 0x1p111f : 0x1p119f);
}

DEVICE u32 narrow_float8(float value, u32 type) {
  const bool e5m2 = type % 2 == kFloat8E5M2 % 2, fnuz = type >= kFloat8E4M3FNUZ;
  if (value != value) return 0x7f + fnuz;
  const u32 bias = (e5m2 ? 15 : 7) + fnuz, dropped = e5m2 ? 21 : 20, sign = as_bits(value) >> 24 & 0x80;
  const u32 magnitude = smaller(as_bits(value) & 0x7fffffffu, as_bits(e5m2 ? 57344.0f : fnuz ? 240.0f : 448.0f));
  if (magnitude < (128 - bias) << 23) {
    // Adding a number whose last place is the smallest denormal makes the hardware round.
    const u32 magic = (128 - bias + dropped) << 23, code = as_bits(as_float(magnitude) + as_float(magic)) - magic;
    return fnuz && code == 0 ? 0 : sign | code;
  }
  const u32 rounded = magnitude + (1 << (dropped - 1)) - 1 + (magnitude >> dropped & 1);
  return sign | (rounded - ((127 - bias) << 23)) >> dropped;
}

template <u32 kOp, class Float, class Bits>
DEVICE Bits fold_floats(Float a, Float b, Bits a_bits, Bits b_bits) {
  if (kOp == kSum) return as_bits(a + b);
  if (kOp == kProd) return as_bits(a * b);
  const Bits both = kOp == kMax ? a_bits & b_bits : a_bits | b_bits;  // puts -0 below +0
  return a == b ? both : (a != a) | (kOp == kMax ? b > a : b < a) ? b_bits : a_bits;
}

// Flipping the sign bit gives signed numbers the order of unsigned ones.
template <u32 kOp, class Bits>
DEVICE Bits fold_integers(Bits a, Bits b, Bits sign) {
  if (kOp == kSum) return a + b;
  if (kOp == kProd) return a * b;
  return ((a ^ sign) > (b ^ sign)) == (kOp == kMax) ? a : b;
}

// Folds the four bytes of two words.
template <u32 kOp>
DEVICE u32 fold_bytes(u32 a, u32 b, u32 signs) {
  constexpr u32 kTops = 0x80808080u;
  if (kOp == kSum) return ((a & ~kTops) + (b & ~kTops)) ^ ((a ^ b) & kTops);
  if (kOp == kProd) {
    u32 products = 0;
#pragma unroll
    for (u32 shift = 0; shift < 32; shift += 8) products |= (a & 0xffu << shift) * (b >> shift) & 0xffu << shift;
    return products;
  }
  // The top bits decide where they differ, and elsewhere the difference of the other seven does.
  const u32 differ = a ^ b, at_least = ((differ & (a ^ signs)) | (~differ & ((a | kTops) - (b & ~kTops)))) & kTops;
  const u32 keeps_a = (at_least >> 7) * 0xff ^ (kOp == kMax ? 0 : ~0u);
  return (a & keeps_a) | (b & ~keeps_a);
}

template <class Change>
DEVICE Pack each_word(Change change) {
  return {{change(0), change(1), change(2), change(3)}};
}

template <class Change>
DEVICE Pack each_half(Change change) {
  return from_halves(change(0), change(1));
}

// Narrow floats have been widened to float32.
template <u32 kOp>
DEVICE Pack fold(Pack a, Pack b, u32 type) {
  if (type == kFloat64) {
    return each_half([&](u32 i) {
      return fold_floats<kOp>(as_double(half_of(a, i)), as_double(half_of(b, i)), half_of(a, i), half_of(b, i));
    });
  }
  if (type >= kFloat16) {
    return each_word(
        [&](u32 i) { return fold_floats<kOp>(as_float(a.word[i]), as_float(b.word[i]), a.word[i], b.word[i]); });
  }
  if (type >= kInt64)
    return each_half(
        [&](u32 i) { return fold_integers<kOp>(half_of(a, i), half_of(b, i), u64(type == kInt64) << 63); });
  if (type >= kInt32)
    return each_word([&](u32 i) { return fold_integers<kOp>(a.word[i], b.word[i], u32(type == kInt32) << 31); });
  return each_word([&](u32 i) { return fold_bytes<kOp>(a.word[i], b.word[i], type == kInt8 ? ~0u : 0); });
}

// Whether elements accumulate in their own type. The others, the narrow floats, do so in float32, four to a pack.
DEVICE bool folds_in_place(u32 type) { return type != kFloat16 && type <= kFloat64; }

// Takes the four elements at the start of the pack.
DEVICE Pack widen(Pack p, u32 type) {
  auto half = [&](u32 i) { return u16(p.word[i / 2] >> (i % 2 * 16)); };
  auto byte = [&](u32 i) { return p.word[0] >> (8 * i) & 0xff; };
  if (type == kBFloat16) return each_word([&](u32 i) { return u32(half(i)) << 16; });
  if (type == kFloat16) return each_word([&](u32 i) { return as_bits(widen_float16(half(i))); });
  if (type == kFloat8E5M2) return each_word([&](u32 i) { return as_bits(widen_float8(byte(i), kFloat8E5M2)); });
  if (type != kFloat8E4M3) return each_word([&](u32 i) { return as_bits(widen_fnuz(byte(i), type)); });
#ifdef SHOAL_NARROWS_E4M3
  p = {{widen_e4m3(half(0)), widen_e4m3(half(1))}};
  return each_word([&](u32 i) { return as_bits(widen_float16(half(i))); });
#else
  return each_word([&](u32 i) { return as_bits(widen_float8(byte(i), kFloat8E4M3)); });
#endif
}

// Folds a pack, or the first four elements of a narrow float, into the accumulators.
OUTLINED Pack accumulate(Pack wide, Pack p, u32 type, u32 op, bool first) {
  if (!folds_in_place(type)) p = widen(p, type);
  if (first) return p;
  if (op == kSum || op == kAvg) return fold<kSum>(wide, p, type);
  if (op == kMax) return fold<kMax>(wide, p, type);
  if (op == kMin) return fold<kMin>(wide, p, type);
  if (op == kProd) return fold<kProd>(wide, p, type);
  return each_word([&](u32 i) {
    const u32 both = wide.word[i] & p.word[i], one = wide.word[i] ^ p.word[i];
    return op == kAnd ? both : op == kXor ? one : both | one;
  });
}

// Rounds towards zero.
template <class Bits>
DEVICE Bits divide_integer(Bits bits, bool negative, u32 divisor) {
  const Bits quotient = (negative ? 0 - bits : bits) / divisor;
  return negative ? 0 - quotient : quotient;
}

// An integer sum has wrapped at its type's width before it is divided.
OUTLINED Pack divide(Pack p, u32 type, u32 divisor) {
  if (type == kFloat64) return each_half([&](u32 i) { return as_bits(as_double(half_of(p, i)) / double(divisor)); });
  if (type >= kFloat16) return each_word([&](u32 i) { return as_bits(as_float(p.word[i]) / float(divisor)); });
  if (type >= kInt64)
    return each_half(
        [&](u32 i) { return divide_integer(half_of(p, i), type == kInt64 && i64(half_of(p, i)) < 0, divisor); });
  if (type >= kInt32)
    return each_word([&](u32 i) { return divide_integer(p.word[i], type == kInt32 && int(p.word[i]) < 0, divisor); });
  const u32 reciprocal = 0x10000 / divisor + 1;  // exact enough for numbers below 256
  return each_word([&](u32 i) {
    const u32 negatives = type == kInt8 ? p.word[i] >> 7 & 0x01010101u : 0, flips = negatives * 0xff;
    const u32 magnitudes = (p.word[i] ^ flips) + negatives;
    u32 quotients = 0;
#pragma unroll
    for (u32 shift = 0; shift < 32; shift += 8) quotients |= (magnitudes >> shift & 0xff) * reciprocal >> 16 << shift;
    return fold_bytes<kSum>(quotients ^ flips, negatives, 0);
  });
}

// Turns accumulators back into elements, which a narrow float leaves at the start of the pack.
DEVICE Pack narrow(Pack wide, u32 type) {
  if (type < kFloat16) return wide;
  if (type == kFloat64) return each_half([&](u32 i) { return canonical(as_double(half_of(wide, i))); });
  auto value = [&](u32 i) { return as_float(wide.word[i]); };
  if (type == kFloat32) return each_word([&](u32 i) { return canonical(value(i)); });
  if (type == kFloat16) return {{narrow_float16(value(0), value(1)), narrow_float16(value(2), value(3))}};
  if (type == kBFloat16) return {{narrow_bfloat16(value(0), value(1)), narrow_bfloat16(value(2), value(3))}};
#ifdef SHOAL_NARROWS_E4M3
  if (type == kFloat8E4M3) return {{narrow_e4m3(value(0), value(1)) | narrow_e4m3(value(2), value(3)) << 16}};
  if (type == kFloat8E5M2) return {{narrow_e5m2(value(0), value(1)) | narrow_e5m2(value(2), value(3)) << 16}};
#endif
  const Pack codes = each_word([&](u32 i) { return narrow_float8(value(i), type) << 8 * i; });
  return {{codes.word[0] | codes.word[1] | codes.word[2] | codes.word[3]}};
}

OUTLINED Pack conclude(Pack wide, u32 type, u32 divisor) {
  return narrow(divisor == 0 ? wide : divide(wide, type, divisor), type);
}

struct AnyMath {
  static constexpr bool kInline = false;
  u32 type, op;
  Pack wide[4];  // only narrow floats need more than the first

  DEVICE AnyMath(u32 type, u32 op) : type(type), op(op), wide{} {}
  DEVICE explicit AnyMath(const Arithmetic& a) : AnyMath(a.type, a.op) {}

  DEVICE void add(Pack p, bool first) {
    const u32 bytes = type_bytes(type);
    wide[0] = accumulate(wide[0], p, type, op, first);
    if (folds_in_place(type)) return;
    wide[1] = accumulate(wide[1], {{bytes == 2 ? p.word[2] : p.word[1], p.word[3]}}, type, op, first);
    if (bytes > 1) return;
    wide[2] = accumulate(wide[2], {{p.word[2]}}, type, op, first);
    wide[3] = accumulate(wide[3], {{p.word[3]}}, type, op, first);
  }

  DEVICE Pack finish(u32 divisor) {
    const u32 bytes = type_bytes(type);
    const Pack low = conclude(wide[0], type, divisor);
    if (folds_in_place(type)) return low;
    const Pack next = conclude(wide[1], type, divisor);
    if (bytes > 1) return {{low.word[0], low.word[1], next.word[0], next.word[1]}};
    return {{low.word[0], next.word[0], conclude(wide[2], type, divisor).word[0],
             conclude(wide[3], type, divisor).word[0]}};
  }

  DEVICE Pack finish_simply(u32 divisor) { return finish(divisor); }

  static OUTLINED Pack scale(Pack p, const Arithmetic& a) {
    AnyMath product(a.type, kProd);
    product.add(p, true);
    product.add(a.factor, false);
    return product.finish(0);
  }
};

// With AnyMath, these are what SHOAL_MATH may name.
typedef FloatSum<kFloat32> Float32Sum;
typedef FloatSum<kFloat16> Float16Sum;
typedef FloatSum<kBFloat16> BFloat16Sum;
