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

template <class Float, class Bits>
DEVICE Bits fold_floats(Float a, Float b, Bits a_bits, Bits b_bits, u32 op) {
  if (op == kSum || op == kAvg) return as_bits(a + b);
  if (op == kProd) return as_bits(a * b);
  if (a == b) return op == kMax ? a_bits & b_bits : a_bits | b_bits;  // puts -0 below +0
  return a != a || (op == kMax ? b > a : b < a) ? b_bits : a_bits;
}

template <class Bits>
DEVICE Bits fold_integers(Bits a, Bits b, Bits sign, u32 op) {
  switch (op) {
    case kProd:
      return a * b;
    case kMax:
      return (a ^ sign) > (b ^ sign) ? a : b;
    case kMin:
      return (a ^ sign) < (b ^ sign) ? a : b;
    case kAnd:
      return a & b;
    case kOr:
      return a | b;
    case kXor:
      return a ^ b;
    default:
      return a + b;
  }
}

// Spreads the first four elements of a narrow type over the four words.
DEVICE Pack widen(Pack p, u32 type) {
  Pack wide;
  if (type >= kFloat8E4M3FNUZ) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) wide.word[i] = as_bits(widen_fnuz(p.word[0] >> (8 * i) & 0xff, type));
    return wide;
  }
#pragma unroll
  for (u32 i = 0; i < 4; i++) {
    const u32 byte = p.word[0] >> (8 * i) & 0xff, half = p.word[i / 2] >> (i % 2 * 16) & 0xffff;
    wide.word[i] = type == kInt8       ? u32(int((signed char)byte))
                   : type == kUint8    ? byte
                   : type == kBFloat16 ? half << 16
                   : type == kFloat16  ? as_bits(widen_float16(u16(half)))
                                       : as_bits(widen_float8(byte, type));
  }
  return wide;
}

// Folds the first four elements of p, or both of a 64-bit type, into their accumulators.
OUTLINED Pack accumulate(Pack wide, Pack p, u32 type, u32 op, bool first) {
  const u32 bytes = type_bytes(type);
  if (bytes < 4) p = widen(p, type);
  if (first) return p;
  if (bytes == 8) {
    u64 result[2];
#pragma unroll
    for (u32 i = 0; i < 2; i++) {
      const u64 a = half_of(wide, i), b = half_of(p, i);
      result[i] = type == kFloat64 ? fold_floats(as_double(a), as_double(b), a, b, op)
                                   : fold_integers(a, b, u64(type == kInt64) << 63, op);
    }
    return from_halves(result[0], result[1]);
  }
  if (type >= kFloat16) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      wide.word[i] = fold_floats(as_float(wide.word[i]), as_float(p.word[i]), wide.word[i], p.word[i], op);
    }
    return wide;
  }
  const u32 sign = u32(type == kInt8 || type == kInt32) << 31;
#pragma unroll
  for (u32 i = 0; i < 4; i++) wide.word[i] = fold_integers(wide.word[i], p.word[i], sign, op);
  return wide;
}

// An integer sum wraps at its type's width before it is divided.
OUTLINED u64 divide(u64 bits, u32 type, u32 divisor) {
  if (type == kFloat64) return as_bits(as_double(bits) / double(divisor));
  if (type >= kFloat16) return as_bits(as_float(u32(bits)) / float(divisor));
  const u32 unused = 64 - 8 * type_bytes(type);
  const bool is_signed = type == kInt8 || type == kInt32 || type == kInt64;
  const bool negative = is_signed && i64(bits << unused) < 0;
  const u64 quotient = ((negative ? 0 - bits : bits) << unused >> unused) / divisor;
  return negative ? 0 - quotient : quotient;
}

// Turns accumulators back into elements, which a narrow type leaves at the start of the pack.
OUTLINED Pack conclude(Pack wide, u32 type, u32 divisor) {
  if (type_bytes(type) == 8) {
    u64 result[2];
#pragma unroll
    for (u32 i = 0; i < 2; i++) {
      result[i] = divisor != 0 ? divide(half_of(wide, i), type, divisor) : half_of(wide, i);
      if (type == kFloat64) result[i] = canonical(as_double(result[i]));
    }
    return from_halves(result[0], result[1]);
  }
  float value[4];
  u32 bytes = 0;
#pragma unroll
  for (u32 i = 0; i < 4; i++) {
    if (divisor != 0) wide.word[i] = u32(divide(wide.word[i], type, divisor));
    value[i] = as_float(wide.word[i]);
    if (type == kFloat32) wide.word[i] = canonical(value[i]);
    bytes |= (type >= kFloat8E4M3 ? narrow_float8(value[i], type) : wide.word[i] & 0xff) << (8 * i);
  }
  if (type == kFloat16) return {{narrow_float16(value[0], value[1]), narrow_float16(value[2], value[3])}};
  if (type == kBFloat16) return {{narrow_bfloat16(value[0], value[1]), narrow_bfloat16(value[2], value[3])}};
  return type_bytes(type) == 1 ? Pack{{bytes}} : wide;
}

struct AnyMath {
  static constexpr bool kInline = false;
  u32 type, op;
  Pack wide[4];  // four elements each

  DEVICE AnyMath(u32 type, u32 op) : type(type), op(op), wide{} {}
  DEVICE explicit AnyMath(const Arithmetic& a) : AnyMath(a.type, a.op) {}

  DEVICE void add(Pack p, bool first) {
    const u32 bytes = type_bytes(type);
    wide[0] = accumulate(wide[0], p, type, op, first);
    if (bytes > 2) return;
    wide[1] = accumulate(wide[1], {{bytes == 2 ? p.word[2] : p.word[1], p.word[3]}}, type, op, first);
    if (bytes > 1) return;
    wide[2] = accumulate(wide[2], {{p.word[2]}}, type, op, first);
    wide[3] = accumulate(wide[3], {{p.word[3]}}, type, op, first);
  }

  DEVICE Pack finish(u32 divisor) {
    const u32 bytes = type_bytes(type);
    const Pack low = conclude(wide[0], type, divisor);
    if (bytes > 2) return low;
    const Pack next = conclude(wide[1], type, divisor);
    if (bytes > 1) return {{low.word[0], low.word[1], next.word[0], next.word[1]}};
    return {{low.word[0], next.word[0], conclude(wide[2], type, divisor).word[0],
             conclude(wide[3], type, divisor).word[0]}};
  }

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
