// A wave's registers, and how operands are read from them and written to them.
#pragma once

#include <array>
#include <bit>
#include <span>
#include <type_traits>

#include "caches.h"

namespace cdna {

constexpr u32 kLanes = 64;
template <class T>
using Lanes = std::array<T, kLanes>;

template <class T>
constexpr bool kIsFloat = std::is_floating_point_v<T> || std::is_same_v<T, f16>;
template <class T>
using Bits = std::conditional_t<sizeof(T) == 8, u64, std::conditional_t<sizeof(T) == 4, u32, u16>>;

// A result that comes with a second one of one bit: a carry, or the scalar condition code.
template <class T>
struct Flagged {
  T value;
  bool flag;
};

// The twin of the Go type program: one module, loaded.
struct Program {
  const Instruction* instructions;
  u64 count;
  u8* ran;    // a byte for each instruction
  u64 image;  // the address that instructions' own addresses count from
  u64 tick_nanoseconds;
};

// What the waves of a block share.
struct Block {
  Caches caches;
  std::vector<u8> shared;
  u32 running = 0;
};

class Wave {
 public:
  Thread* thread;
  const Program* program;
  Block* block;
  u32 number;   // in the block
  u64 threads;  // a bit for each lane that is one of the block's threads

  const Instruction* next;  // null after the end
  std::array<u32, kScalarRegisters> scalars;
  bool scc;
  std::array<Lanes<u32>, kVectorRegisters> vectors;
  std::vector<u8> stacks;  // lane after lane
  u64 accesses;

  // Waits have no instruction of their own, so they are told by loads that give what they gave before.
  std::array<u64, 61> last_polls;
  bool polled_in_vain;

  u64 pair(u32 first) const { return scalars[first] | u64(scalars[first + 1]) << 32; }
  void set_pair(u32 first, u64 value) { scalars[first] = value, scalars[first + 1] = value >> 32; }
  u64 exec() const { return pair(kExec); }

  Access next_access(Scope scope) { return {*thread, number, ++accesses, scope}; }

  void fail(const Instruction& in, const char* what, u64 value) const {
    thread->fail("the instruction at %#x %s %#llx", in.address, what, static_cast<emulator::Word>(value));
  }

  template <class Visit>
  void for_active_lanes(Visit visit) const {
    for (u64 lanes = exec(); lanes != 0; lanes &= lanes - 1) visit(u32(std::countr_zero(lanes)));
  }

  // Reads a scalar register or a constant, without modifiers. A bool is the condition code.
  template <class T>
  T scalar(const Operand& from) const {
    if constexpr (std::is_same_v<T, bool>) {
      return scc;
    } else {
      return std::bit_cast<T>(Bits<T>(scalar_bits<T>(from)));
    }
  }

  template <class T>
  void set_scalar(const Operand& to, T value) {
    sizeof(T) == 8 ? set_pair(to.value, value) : void(scalars[to.value] = value);
  }

  // A bool is the lane's bit of a mask.
  template <class T>
  [[gnu::noinline]] Lanes<T> read(const Operand& from) const {
    Lanes<T> lanes;
    if constexpr (std::is_same_v<T, bool>) {
      const u64 mask = scalar<u64>(from);
      for (u32 lane = 0; lane < kLanes; lane++) lanes[lane] = mask >> lane & 1;
      return lanes;
    } else {
      if (std::is_same_v<T, f32> && from.widen) return std::ranges::copy(read<f16>(from), lanes.begin()), lanes;
      auto bits = read_bits<T>(from);
      constexpr Bits<T> kSign = Bits<T>(1) << (8 * sizeof(T) - 1);
      if (const Bits<T> clear = from.absolute ? kSign : 0, flip = from.negate ? kSign : 0; clear | flip) {
        for (auto& value : bits) value = (value & ~clear) ^ flip;
      }
      return std::bit_cast<Lanes<T>>(bits);
    }
  }

  // Idle lanes keep their values, but get zeros in a mask.
  template <class T>
  [[gnu::noinline]] void write(const Operand& to, const Lanes<T>& lanes) {
    if constexpr (std::is_same_v<T, bool>) {
      u64 mask = 0;
      for_active_lanes([&](u32 lane) { mask |= u64(lanes[lane]) << lane; });
      set_pair(to.value, mask);
    } else {
      auto bits = std::bit_cast<Lanes<Bits<T>>>(lanes);
      if constexpr (kIsFloat<T>) {
        for (u32 lane = 0; to.clamp && lane < kLanes; lane++)
          bits[lane] = std::bit_cast<Bits<T>>(lanes[lane] > 0 ? std::min(lanes[lane], T(1)) : T(0));
      }
      for (u32 word = 0; 4 * word < sizeof(T); word++) {
        Lanes<u32> words;
        for (u32 lane = 0; lane < kLanes; lane++) words[lane] = u64(bits[lane]) >> 32 * word;
        write_words(to, vectors[to.value + word], words);
      }
    }
  }

 private:
  template <class T>
  u64 scalar_bits(const Operand& from) const {
    switch (from.kind) {
      case Kind::kScalar:
        return sizeof(T) == 8 ? pair(from.value) : scalars[from.value];
      case Kind::kReal: {  // which means the float's bits even to an integer instruction
        using Real = std::conditional_t<sizeof(T) == 8, f64, std::conditional_t<sizeof(T) == 4, f32, f16>>;
        return std::bit_cast<Bits<T>>(Real(std::bit_cast<f64>(from.value)));
      }
      case Kind::kLiteral:  // which has 32 bits
        if (std::is_same_v<T, f64>) return from.value << 32;
        return std::is_same_v<T, i64> ? u64(i32(from.value)) : u32(from.value);
      default:
        return from.value;
    }
  }

  static u32 part_of(const Operand& from, u32 word) {
    const u32 top = word << (32 - from.bits - from.shift);
    return from.sign_extend ? i32(top) >> (32 - from.bits) : top >> (32 - from.bits);
  }

  template <class T>
  Lanes<Bits<T>> read_bits(const Operand& from) const {
    Lanes<Bits<T>> bits;
    if (from.kind != Kind::kVector) {
      bits.fill(sizeof(T) == 8 ? scalar_bits<T>(from) : part_of(from, scalar_bits<T>(from)));
      return bits;
    }
    const Lanes<u32>* words = &vectors[from.value];
    for (u32 lane = 0; lane < kLanes; lane++)
      bits[lane] = sizeof(T) == 8 ? words[0][lane] | u64(words[1][lane]) << 32 : part_of(from, words[0][lane]);
    return bits;
  }

  void write_words(const Operand& to, Lanes<u32>& old, Lanes<u32>& words) const {
    if (to.bits != 32) {
      const u32 part = ((1u << to.bits) - 1) << to.shift, kept = to.preserve ? ~part : 0;
      for (u32 lane = 0; lane < kLanes; lane++) words[lane] = (words[lane] << to.shift & part) | (old[lane] & kept);
    }
    exec() == ~0ull ? void(old = words) : for_active_lanes([&](u32 lane) { old[lane] = words[lane]; });
  }
};

// The result and parameters of a lambda, from which opcodes learn their operands' types.
template <class Function>
struct Signature : Signature<decltype(&Function::operator())> {};
template <class Function, class Result, class... Parameters>
struct Signature<Result (Function::*)(Parameters...) const> {
  using Type = Result (*)(Parameters...);
};

template <class T>
constexpr bool kIsFlagged = false;
template <class T>
constexpr bool kIsFlagged<Flagged<T>> = true;

}  // namespace cdna
