// The vector unit's instructions on floats. They round to nearest even and keep denormals, as the kernels'
// descriptors ask. Reciprocals and roots are rounded correctly, where the hardware may be one unit off.
#pragma once

#include "integers.h"

namespace cdna {

// The type in which the library computes for T. A double holds any sum or product of float16s exactly.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, f16>, f64, T>;

// A NaN loses, and -0 is less than 0.
template <class T>
T minimum(T a, T b) {
  return a != a || b < a || (a == b && std::signbit(Wide<T>(b))) ? b : a;
}
template <class T>
T maximum(T a, T b) {
  return -minimum<T>(-a, -b);
}
template <class T>
T median(T a, T b, T c) {
  return a != a || b != b || c != c ? minimum(minimum(a, b), c) : maximum(minimum(a, b), minimum(maximum(a, b), c));
}

inline f32 flush(f32 value) { return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.0f, value) : value; }
inline f32 multiply_add(f32 a, f32 b, f32 c) { return flush(flush(flush(a) * flush(b)) + flush(c)); }

// The bits of v_cmp_class: the two NaNs, then from minus infinity up through normals, denormals and zeros.
template <class T>
u32 class_of(T value) {
  constexpr u32 kFractionBits = sizeof(T) == 2 ? 10 : sizeof(T) == 4 ? 23 : 52;
  const u64 bits = std::bit_cast<Bits<T>>(value), sign = 1ull << (8 * sizeof(T) - 1), magnitude = bits & ~sign;
  if (value != value) return bits >> (kFractionBits - 1) & 1 ? 2 : 1;
  const u32 size = magnitude == 0 ? 0 : magnitude >> kFractionBits == 0 ? 1 : std::isinf(Wide<T>(value)) ? 3 : 2;
  return 1u << (bits & sign ? 5 - size : 6 + size);
}

template <class T>
void add_float_family(Opcodes& op, const std::string& type) {
  using W = Wide<T>;
  add_comparisons<T>(op, type);
  const auto add = [](T a, T b) { return T(W(a) + W(b)); };
  const auto multiply = [](T a, T b) { return T(W(a) * W(b)); };
  const auto fuse = [](T a, T b, T c) { return T(std::fma(W(a), W(b), W(c))); };
  op["v_add" + type] = lanewise(add);
  op["v_mul" + type] = lanewise(multiply);
  for (const std::string name : {"v_fma", "v_fmac", "v_fmamk", "v_fmaak"}) op[name + type] = lanewise(fuse);
  if constexpr (sizeof(T) < 8) {
    op["v_pk_add" + type] = packed(add);
    op["v_pk_mul" + type] = packed(multiply);
    op["v_pk_fma" + type] = packed(fuse);
    op["v_sub" + type] = lanewise([](T a, T b) { return T(W(a) - W(b)); });
    op["v_subrev" + type] = lanewise([](T a, T b) { return T(W(b) - W(a)); });
    op["v_min3" + type] = lanewise([](T a, T b, T c) { return minimum(minimum(a, b), c); });
    op["v_max3" + type] = lanewise([](T a, T b, T c) { return maximum(maximum(a, b), c); });
    op["v_med3" + type] = lanewise([](T a, T b, T c) { return median(a, b, c); });
  }
  add_with_packed<T>(op, "min" + type, [](T a, T b) { return minimum(a, b); });
  add_with_packed<T>(op, "max" + type, [](T a, T b) { return maximum(a, b); });
  op["v_cmp_class" + type] = lanewise([](T a, u32 classes) { return (class_of(a) & classes) != 0; });
  op["v_trunc" + type] = lanewise([](T a) { return T(std::trunc(W(a))); });
  op["v_floor" + type] = lanewise([](T a) { return T(std::floor(W(a))); });
  op["v_ceil" + type] = lanewise([](T a) { return T(std::ceil(W(a))); });
  op["v_rndne" + type] = lanewise([](T a) { return T(std::nearbyint(W(a))); });
}

template <class T>
void add_division(Opcodes& op, const std::string& type) {
  op["v_ldexp" + type] = lanewise([](T a, i32 n) { return std::ldexp(a, n); });
  op["v_frexp_mant" + type] = lanewise([](T a) {
    int exponent;
    return std::frexp(a, &exponent);
  });
  op["v_frexp_exp_i32" + type] = lanewise([](T a) { return std::isfinite(a) && a != 0 ? std::ilogb(a) + 1 : 0; });
  // A division is a fixed sequence that gives the correctly rounded quotient. Its last instruction has both of the
  // original operands, and here does all the work.
  op["v_div_scale" + type] = lanewise([](T a, T, T) { return Flagged{a, false}; });
  op["v_div_fmas" + type] = op["v_fma" + type];
  op["v_div_fixup" + type] = lanewise([](T, T divisor, T dividend) { return dividend / divisor; });
}

inline void add_conversions(Opcodes& op) {
  op["v_cvt_f32_f16"] = lanewise([](f16 a) { return f32(a); });
  op["v_cvt_f32_f64"] = lanewise([](f64 a) { return f32(a); });
  op["v_cvt_f32_i32"] = lanewise([](i32 a) { return f32(a); });
  op["v_cvt_f32_u32"] = lanewise([](u32 a) { return f32(a); });
  op["v_cvt_f32_ubyte0"] = lanewise([](u32 a) { return f32(u8(a)); });
  op["v_cvt_f32_ubyte1"] = lanewise([](u32 a) { return f32(u8(a >> 8)); });
  op["v_cvt_f32_ubyte2"] = lanewise([](u32 a) { return f32(u8(a >> 16)); });
  op["v_cvt_f32_ubyte3"] = lanewise([](u32 a) { return f32(a >> 24); });
  op["v_cvt_f32_bf16"] = lanewise([](u16 a) { return u32(a) << 16; });
  op["v_cvt_f16_f32"] = lanewise([](f32 a) { return f16(a); });
  op["v_cvt_pk_f16_f32"] =
      lanewise([](f32 low, f32 high) { return std::bit_cast<u32>(std::array{f16(low), f16(high)}); });
  op["v_cvt_f64_f32"] = lanewise([](f32 a) { return f64(a); });
  op["v_cvt_f64_i32"] = lanewise([](i32 a) { return f64(a); });
  op["v_cvt_f64_u32"] = lanewise([](u32 a) { return f64(a); });
  op["v_cvt_i32_f32"] = lanewise([](f32 a) { return saturate<i32>(f64(a)); });
  op["v_cvt_u32_f32"] = lanewise([](f32 a) { return saturate<u32>(f64(a)); });
  op["v_cvt_i32_f64"] = lanewise([](f64 a) { return saturate<i32>(a); });
  op["v_cvt_u32_f64"] = lanewise([](f64 a) { return saturate<u32>(a); });
}

inline void add_float_arithmetic(Opcodes& op) {
  add_float_family<f16>(op, "_f16");
  add_float_family<f32>(op, "_f32");
  add_float_family<f64>(op, "_f64");
  add_division<f32>(op, "_f32");
  add_division<f64>(op, "_f64");
  op["v_fma_mix_f32"] = op["v_fma_f32"];
  // These flush denormals, whatever the descriptor asks.
  for (const char* name : {"v_mad_f32", "v_mac_f32", "v_madmk_f32", "v_madak_f32"})
    op[name] = lanewise([](f32 a, f32 b, f32 c) { return multiply_add(a, b, c); });
  op["v_rcp_f32"] = op["v_rcp_iflag_f32"] = lanewise([](f32 a) { return flush(1 / flush(a)); });
  op["v_sqrt_f32"] = lanewise([](f32 a) { return std::sqrt(flush(a)); });
  op["v_rsq_f32"] = lanewise([](f32 a) { return f32(1 / std::sqrt(f64(flush(a)))); });
  op["v_rcp_f64"] = lanewise([](f64 a) { return 1 / a; });
  op["v_sqrt_f64"] = lanewise([](f64 a) { return std::sqrt(a); });
  op["v_rsq_f64"] = lanewise([](f64 a) { return 1 / std::sqrt(a); });
}

}  // namespace cdna
