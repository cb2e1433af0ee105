// Operations that the scalar and the vector unit have in common.
#pragma once

#include <cmath>
#include <limits>

#include "wave.h"

namespace cdna {

// A comparison is the set of outcomes for which it holds.
enum Outcome : u32 { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

template <class T>
bool holds(u32 outcomes, T a, T b) {
  return (a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered) & outcomes;
}

// Those that start with n are the opposites of the others.
inline const std::map<std::string, u32> kComparisons = {
    {"lt", kLess},
    {"eq", kEqual},
    {"le", kLess | kEqual},
    {"gt", kGreater},
    {"lg", kLess | kGreater},
    {"ge", kGreater | kEqual},
    {"o", ~kUnordered},
    {"u", kUnordered},
    {"nlt", ~kLess},
    {"ne", ~kEqual},
    {"neq", ~kEqual},
    {"nle", ~(kLess | kEqual)},
    {"ngt", ~kGreater},
    {"nlg", ~(kLess | kGreater)},
    {"nge", ~(kGreater | kEqual)},
};

inline Flagged<u32> add_with_carry(u32 a, u32 b, bool carry) { return {a + b + carry, u64(a) + b + carry > ~0u}; }
inline Flagged<u32> subtract_with_borrow(u32 a, u32 b, bool borrow) { return {a - b - borrow, u64(b) + borrow > a}; }

// Shifts take only as many bits of the distance as they can use.
template <class T>
T shift_left(T value, u32 distance) {
  return value << distance % (8 * sizeof(T));
}
template <class T>
T shift_right(T value, u32 distance) {
  return value >> distance % (8 * sizeof(T));
}

// A signed field is extended with its sign.
template <class T>
T bit_field(T value, u32 first, u32 width) {
  constexpr u32 kBits = 8 * sizeof(T);
  const u32 spare = kBits - std::min(width, kBits);
  return width == 0 ? 0 : T(Bits<T>(shift_right(value, first)) << spare) >> spare;
}

template <class T>
T reverse_bits(T value) {
  T reversed = 0;
  for (u32 bit = 0; bit < 8 * sizeof(T); bit++) reversed = reversed << 1 | (value >> bit & 1);
  return reversed;
}

// These two give -1 for zero.
template <class T>
i32 leading_zeros(T value) {
  return value == 0 ? -1 : std::countl_zero(value);
}
template <class T>
i32 trailing_zeros(T value) {
  return value == 0 ? -1 : std::countr_zero(value);
}
inline i32 leading_signs(i32 value) { return leading_zeros(u32(value ^ value >> 31)); }

// A NaN gives zero.
template <class T, class Wide>
T saturate(Wide value) {
  return value != value ? 0 : T(std::clamp<Wide>(value, std::numeric_limits<T>::min(), std::numeric_limits<T>::max()));
}

}  // namespace cdna
