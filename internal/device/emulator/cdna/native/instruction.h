// An instruction as the Go side has parsed it. The structs here are twins of those in instruction.go.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace cdna {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i8 = int8_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = int64_t;
using f16 = _Float16;
using f32 = float;
using f64 = double;

// The numbers of the scalar registers that have names. Each is the first of a pair.
constexpr u32 kVcc = 106, kExec = 126, kSharedBase = 128, kPrivateBase = 130, kScalarRegisters = 132;
// The accumulation registers follow the 256 ordinary ones.
constexpr u32 kVectorRegisters = 512;

// An integer is a constant from -16 to 64, a real one such as 1.0, and a literal any other.
enum class Kind : u8 { kNone, kVector, kScalar, kInteger, kReal, kLiteral };

struct Operand {
  i64 value;  // a register's number, an integer or a literal, or a real's bits as a double
  Kind kind;
  u8 registers;
  // The part of a register that is meant: all of it, a half or a byte.
  u8 shift, bits;
  // A part is extended with its sign. In a result, the rest of the register may instead be preserved.
  bool sign_extend, preserve;
  bool negate, absolute;
  // A float32 source is read from a float16, and a float result is limited to [0, 1].
  bool widen, clamp;
};

// Which accesses see past the caches, and which lines a write-back or an invalidation covers.
enum class Scope : u8 { kBlock, kDevice, kSystem };

class Wave;
struct Instruction;

struct Opcode {
  void (*run)(Wave& wave, const Instruction& in);
  u64 detail;  // tells opcodes with one function apart
};

struct Instruction {
  Opcode opcode;
  // Results come first, and operands that the listing leaves implicit last.
  Operand operands[5];
  u32 address;
  i32 offsets[2];  // of a memory access; the first is also a branch's distance in instructions, or a wait's count
  Scope scope;
  bool scalar;
  // For each half of a packed result, a bit for each source: whether to take its high half, and to negate it.
  u8 takes_high[2], negates[2];
};

using Opcodes = std::map<std::string, Opcode>;

}  // namespace cdna
