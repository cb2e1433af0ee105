// The vector unit's instructions on integers and bits. A name that ends in _clamp stands for that modifier.
#pragma once

#include "lanes.h"

namespace cdna {

inline u32 low24(u32 value) { return value & 0xffffff; }
inline i64 signed24(u32 value) { return i32(value << 8) >> 8; }

inline u32 permute_bytes(u32 high, u32 low, u32 selectors) {
  const u64 source = u64(high) << 32 | low;
  u32 result = 0;
  for (u32 at = 0; at < 32; at += 8) {
    // After the eight bytes come the signs of the four halves, zero, and all ones.
    const u32 choice = u8(selectors >> at);
    const u8 byte = choice < 8    ? source >> 8 * choice
                    : choice < 12 ? -(source >> (16 * (choice - 8) + 15) & 1)
                                  : -(choice > 12);
    result |= u32(byte) << at;
  }
  return result;
}

// Bit 4a + 2b + c of the table is the result for the bits a, b and c.
inline u32 apply_table(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (u32 row = 0; row < 8; row++)
    result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c) & -(table >> row & 1);
  return result;
}

// Operations of 16 bits also have a packed form.
template <class T, class Function>
void add_with_packed(Opcodes& op, const std::string& name, Function function) {
  op["v_" + name] = lanewise(function);
  if constexpr (sizeof(T) == 2) op["v_pk_" + name] = packed(function);
}

template <class T>
void add_integer_family(Opcodes& op, const std::string& type) {
  add_comparisons<T>(op, type);
  add_with_packed<T>(op, "add" + type, [](T a, T b) { return T(u32(a) + b); });
  add_with_packed<T>(op, "sub" + type, [](T a, T b) { return T(u32(a) - b); });
  add_with_packed<T>(op, "add" + type + "_clamp", [](T a, T b) { return saturate<T>(i64(a) + b); });
  add_with_packed<T>(op, "sub" + type + "_clamp", [](T a, T b) { return saturate<T>(i64(a) - b); });
  add_with_packed<T>(op, "min" + type, [](T a, T b) { return std::min(a, b); });
  add_with_packed<T>(op, "max" + type, [](T a, T b) { return std::max(a, b); });
  op["v_min3" + type] = lanewise([](T a, T b, T c) { return std::min(std::min(a, b), c); });
  op["v_max3" + type] = lanewise([](T a, T b, T c) { return std::max(std::max(a, b), c); });
  op["v_med3" + type] = lanewise([](T a, T b, T c) { return std::clamp(c, std::min(a, b), std::max(a, b)); });
  if constexpr (std::is_unsigned_v<T>) {
    op["v_subrev" + type] = lanewise([](T a, T b) { return T(b - a); });
    add_with_packed<T>(op, "mul_lo" + type, [](T a, T b) { return T(u32(a) * b); });
  }
}

template <class T>
void add_shifts(Opcodes& op) {
  using Signed = std::make_signed_t<T>;
  using Distance = std::conditional_t<sizeof(T) == 2, u16, u32>;
  const std::string bits = std::to_string(8 * sizeof(T));
  add_with_packed<T>(op, "lshlrev_b" + bits, [](Distance n, T a) { return shift_left(a, n); });
  add_with_packed<T>(op, "lshrrev_b" + bits, [](Distance n, T a) { return shift_right(a, n); });
  add_with_packed<T>(op, "ashrrev_i" + bits, [](Distance n, Signed a) { return shift_right(a, n); });
}

inline void add_bit_operations(Opcodes& op) {
  add_shifts<u16>(op);
  add_shifts<u32>(op);
  add_shifts<u64>(op);
  for (const char* name : {"v_mov_b32", "v_accvgpr_read_b32", "v_accvgpr_write_b32", "v_accvgpr_mov_b32"})
    op[name] = lanewise([](u32 a) { return a; });
  op["v_mov_b64"] = lanewise([](u64 a) { return a; });
  op["v_cndmask_b32"] = lanewise([](u32 a, u32 b, bool second) { return second ? b : a; });
  op["v_not_b32"] = lanewise([](u32 a) { return ~a; });
  op["v_and_b32"] = lanewise([](u32 a, u32 b) { return a & b; });
  op["v_or_b32"] = lanewise([](u32 a, u32 b) { return a | b; });
  op["v_xor_b32"] = lanewise([](u32 a, u32 b) { return a ^ b; });
  op["v_xnor_b32"] = lanewise([](u32 a, u32 b) { return ~(a ^ b); });
  op["v_or3_b32"] = lanewise([](u32 a, u32 b, u32 c) { return a | b | c; });
  op["v_and_or_b32"] = lanewise([](u32 a, u32 b, u32 c) { return (a & b) | c; });
  op["v_lshl_or_b32"] = lanewise([](u32 a, u32 n, u32 c) { return shift_left(a, n) | c; });
  op["v_bitop3_b32"] = lanewise([](u32 a, u32 b, u32 c, u32 table) { return apply_table(a, b, c, table); });
  op["v_bitop3_b16"] = lanewise([](u16 a, u16 b, u16 c, u32 table) { return u16(apply_table(a, b, c, table)); });
  op["v_bfi_b32"] = lanewise([](u32 mask, u32 a, u32 b) { return (mask & a) | (~mask & b); });
  op["v_bfe_u32"] = lanewise([](u32 a, u32 first, u32 width) { return bit_field(a, first, width % 32); });
  op["v_bfe_i32"] = lanewise([](i32 a, u32 first, u32 width) { return bit_field(a, first, width % 32); });
  op["v_bfm_b32"] = lanewise([](u32 width, u32 n) { return shift_left(shift_left(1u, width) - 1, n); });
  op["v_bfrev_b32"] = lanewise([](u32 a) { return reverse_bits(a); });
  op["v_bcnt_u32_b32"] = lanewise([](u32 a, u32 b) { return std::popcount(a) + b; });
  op["v_ffbh_u32"] = lanewise([](u32 a) { return leading_zeros(a); });
  op["v_ffbh_i32"] = lanewise([](i32 a) { return leading_signs(a); });
  op["v_ffbl_b32"] = lanewise([](u32 a) { return trailing_zeros(a); });
  op["v_alignbit_b32"] = lanewise([](u32 high, u32 low, u32 n) { return u32((u64(high) << 32 | low) >> n % 32); });
  op["v_alignbyte_b32"] = lanewise([](u32 high, u32 low, u32 n) { return u32((u64(high) << 32 | low) >> n % 4 * 8); });
  op["v_perm_b32"] = lanewise([](u32 high, u32 low, u32 selectors) { return permute_bytes(high, low, selectors); });
  op["v_pack_b32_f16"] = lanewise([](u16 low, u16 high) { return low | u32(high) << 16; });
}

inline void add_integer_arithmetic(Opcodes& op) {
  add_integer_family<u16>(op, "_u16");
  add_integer_family<i16>(op, "_i16");
  add_integer_family<u32>(op, "_u32");
  add_integer_family<i32>(op, "_i32");
  add_comparisons<u64>(op, "_u64");
  add_comparisons<i64>(op, "_i64");
  op["v_add_co_u32"] = lanewise([](u32 a, u32 b) { return add_with_carry(a, b, false); });
  op["v_addc_co_u32"] = lanewise([](u32 a, u32 b, bool carry) { return add_with_carry(a, b, carry); });
  op["v_sub_co_u32"] = lanewise([](u32 a, u32 b) { return subtract_with_borrow(a, b, false); });
  op["v_subb_co_u32"] = lanewise([](u32 a, u32 b, bool borrow) { return subtract_with_borrow(a, b, borrow); });
  op["v_subrev_co_u32"] = lanewise([](u32 a, u32 b) { return subtract_with_borrow(b, a, false); });
  op["v_subbrev_co_u32"] = lanewise([](u32 a, u32 b, bool borrow) { return subtract_with_borrow(b, a, borrow); });
  op["v_add3_u32"] = lanewise([](u32 a, u32 b, u32 c) { return a + b + c; });
  op["v_xad_u32"] = lanewise([](u32 a, u32 b, u32 c) { return (a ^ b) + c; });
  op["v_sad_u32"] = lanewise([](u32 a, u32 b, u32 c) { return (a > b ? a - b : b - a) + c; });
  op["v_add_lshl_u32"] = lanewise([](u32 a, u32 b, u32 n) { return shift_left(a + b, n); });
  op["v_lshl_add_u32"] = lanewise([](u32 a, u32 n, u32 c) { return shift_left(a, n) + c; });
  op["v_lshl_add_u64"] = lanewise([](u64 a, u32 n, u64 c) { return (a << n % 8) + c; });
  op["v_mul_hi_u32"] = lanewise([](u32 a, u32 b) { return u32(u64(a) * b >> 32); });
  op["v_mul_hi_i32"] = lanewise([](i32 a, i32 b) { return i32(i64(a) * b >> 32); });
  op["v_mul_u32_u24"] = lanewise([](u32 a, u32 b) { return low24(a) * low24(b); });
  op["v_mul_i32_i24"] = lanewise([](u32 a, u32 b) { return u32(signed24(a) * signed24(b)); });
  op["v_mul_hi_u32_u24"] = lanewise([](u32 a, u32 b) { return u32(u64(low24(a)) * low24(b) >> 32); });
  op["v_mul_hi_i32_i24"] = lanewise([](u32 a, u32 b) { return u32(signed24(a) * signed24(b) >> 32); });
  op["v_mad_u32_u24"] = lanewise([](u32 a, u32 b, u32 c) { return low24(a) * low24(b) + c; });
  op["v_mad_i32_i24"] = lanewise([](u32 a, u32 b, u32 c) { return u32(signed24(a) * signed24(b) + c); });
  op["v_mad_u32_u16"] = lanewise([](u16 a, u16 b, u32 c) { return u32(a) * b + c; });
  add_with_packed<u16>(op, "mad_u16", [](u16 a, u16 b, u16 c) { return u16(u32(a) * b + c); });
  op["v_mad_legacy_u16"] = op["v_mad_u16"];
  op["v_mad_u64_u32"] = lanewise([](u32 a, u32 b, u64 c) { return Flagged{u64(a) * b + c, u64(a) * b + c < c}; });
  op["v_mad_i64_i32"] = lanewise([](i32 a, i32 b, i64 c) {
    const __int128 sum = __int128(a) * b + c;
    return Flagged{u64(sum), sum < 0};
  });
}

}  // namespace cdna
