// The scalar unit: arithmetic for the whole wave, and the flow of control.
#pragma once

#include <time.h>

#include "arithmetic.h"

namespace cdna {

// A Flagged result sets the condition code, and a last parameter of type bool reads it.
template <class Function, class Result, class... Sources>
void run_scalar(Wave& wave, const Instruction& in, Result (*)(Sources...)) {
  const Result result = [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return Function{}(wave.scalar<Sources>(in.operands[1 + kIndex])...);
  }(std::index_sequence_for<Sources...>{});
  if constexpr (kIsFlagged<Result>) {
    wave.set_scalar(in.operands[0], result.value);
    wave.scc = result.flag;
  } else {
    wave.set_scalar(in.operands[0], result);
  }
}

template <class Function>
Opcode scalar(Function) {
  return {
      [](Wave& wave, const Instruction& in) { run_scalar<Function>(wave, in, typename Signature<Function>::Type{}); }};
}

template <class T>
Flagged<T> nonzero(T value) {
  return {value, value != 0};
}

inline Flagged<i32> overflowing(i64 exact) { return {i32(exact), exact != i32(exact)}; }

// The logical operations are truth tables, as in v_bitop3: bit 2a + b of the detail is the result for bits a and b.
inline u64 apply_table(u64 table, u64 a, u64 b) {
  return (table & 1 ? ~a & ~b : 0) | (table & 2 ? ~a & b : 0) | (table & 4 ? a & ~b : 0) | (table & 8 ? a & b : 0);
}

template <class T>
void run_logic(Wave& wave, const Instruction& in) {
  const T result = apply_table(in.opcode.detail, wave.scalar<T>(in.operands[1]), wave.scalar<T>(in.operands[2]));
  wave.set_scalar(in.operands[0], result);
  wave.scc = result != 0;
}

inline void run_saveexec(Wave& wave, const Instruction& in) {
  const u64 old = wave.exec();
  wave.set_pair(kExec, apply_table(in.opcode.detail, wave.scalar<u64>(in.operands[1]), old));
  wave.set_scalar(in.operands[0], old);
  wave.scc = wave.exec() != 0;
}

template <class T, class Second = T>
void run_scalar_compare(Wave& wave, const Instruction& in) {
  wave.scc = holds<T>(in.opcode.detail, wave.scalar<T>(in.operands[0]), wave.scalar<Second>(in.operands[1]));
}

template <class T>
void run_bit_test(Wave& wave, const Instruction& in) {
  wave.scc = (shift_right(wave.scalar<T>(in.operands[0]), wave.scalar<u32>(in.operands[1])) & 1) == in.opcode.detail;
}

inline void run_shift_add(Wave& wave, const Instruction& in) {
  const u64 sum = (u64(wave.scalar<u32>(in.operands[1])) << in.opcode.detail) + wave.scalar<u32>(in.operands[2]);
  wave.set_scalar(in.operands[0], u32(sum));
  wave.scc = sum > ~0u;
}

// The scalar cache holds only what no kernel changes, so these go straight to memory.
inline void run_scalar_load(Wave& wave, const Instruction& in) {
  const i64 offset = in.operands[2].kind == Kind::kScalar ? wave.scalar<u32>(in.operands[2]) : in.operands[2].value;
  const u64 address = (wave.scalar<u64>(in.operands[1]) + offset + in.offsets[0]) & ~u64(3);
  memcpy(&wave.scalars[in.operands[0].value], reinterpret_cast<const void*>(address), 4 * in.operands[0].registers);
}

template <class T>
void add_scalar_bit_operations(Opcodes& op) {
  using Signed = std::make_signed_t<T>;
  const std::string bits = std::to_string(8 * sizeof(T)), b = "_b" + bits;
  op["s_mov" + b] = scalar([](T a) { return a; });
  op["s_cselect" + b] = scalar([](T a, T b, bool scc) { return scc ? a : b; });
  op["s_not" + b] = scalar([](T a) { return nonzero(~a); });
  op["s_brev" + b] = scalar([](T a) { return reverse_bits(a); });
  op["s_lshl" + b] = scalar([](T a, u32 n) { return nonzero(shift_left(a, n)); });
  op["s_lshr" + b] = scalar([](T a, u32 n) { return nonzero(shift_right(a, n)); });
  op["s_ashr_i" + bits] = scalar([](Signed a, u32 n) { return nonzero(shift_right(a, n)); });
  op["s_bfe_u" + bits] = scalar([](T a, u32 n) { return nonzero(bit_field(a, n, n >> 16 & 127)); });
  op["s_bfe_i" + bits] = scalar([](Signed a, u32 n) { return nonzero(bit_field(a, n, n >> 16 & 127)); });
  op["s_bfm" + b] = scalar([](u32 width, u32 n) { return shift_left<T>(shift_left<T>(1, width) - 1, n); });
  op["s_bcnt1_i32" + b] = scalar([](T a) { return nonzero(std::popcount(a)); });
  op["s_ff1_i32" + b] = scalar([](T a) { return trailing_zeros(a); });
  op["s_flbit_i32" + b] = scalar([](T a) { return leading_zeros(a); });
  op["s_bitset0" + b] = scalar([](u32 n, T old) { return old & ~shift_left<T>(1, n); });
  op["s_bitset1" + b] = scalar([](u32 n, T old) { return old | shift_left<T>(1, n); });
  op["s_bitcmp0" + b] = {run_bit_test<T>, 0};
  op["s_bitcmp1" + b] = {run_bit_test<T>, 1};
  const std::map<std::string, u64> tables = {{"and", 0b1000},  {"or", 0b1110},  {"xor", 0b0110},  {"andn2", 0b0100},
                                             {"orn2", 0b1101}, {"nor", 0b0001}, {"nand", 0b0111}, {"xnor", 0b1001}};
  for (const auto& [name, table] : tables) {
    op["s_" + name + b] = {run_logic<T>, table};
    op["s_" + name + "_saveexec_b64"] = {run_saveexec, table};
  }
}

inline void add_scalar_arithmetic(Opcodes& op) {
  add_scalar_bit_operations<u32>(op);
  add_scalar_bit_operations<u64>(op);
  op["s_movk_i32"] = op["s_sext_i32_i16"] = scalar([](i16 a) { return i32(a); });
  op["s_sext_i32_i8"] = scalar([](u32 a) { return i32(i8(a)); });
  op["s_flbit_i32"] = scalar([](i32 a) { return leading_signs(a); });
  op["s_abs_i32"] = scalar([](i32 a) { return nonzero(u32(std::abs(i64(a)))); });
  op["s_add_u32"] = scalar([](u32 a, u32 b) { return add_with_carry(a, b, false); });
  op["s_addc_u32"] = scalar([](u32 a, u32 b, bool scc) { return add_with_carry(a, b, scc); });
  op["s_sub_u32"] = scalar([](u32 a, u32 b) { return subtract_with_borrow(a, b, false); });
  op["s_subb_u32"] = scalar([](u32 a, u32 b, bool scc) { return subtract_with_borrow(a, b, scc); });
  op["s_add_i32"] = scalar([](i32 a, i32 b) { return overflowing(i64(a) + b); });
  op["s_addk_i32"] = scalar([](i16 a, i32 old) { return overflowing(i64(a) + old); });
  op["s_sub_i32"] = scalar([](i32 a, i32 b) { return overflowing(i64(a) - b); });
  op["s_mul_i32"] = scalar([](u32 a, u32 b) { return a * b; });
  op["s_mulk_i32"] = scalar([](i16 a, u32 old) { return a * old; });
  op["s_mul_hi_u32"] = scalar([](u32 a, u32 b) { return u32(u64(a) * b >> 32); });
  op["s_mul_hi_i32"] = scalar([](i32 a, i32 b) { return i32(i64(a) * b >> 32); });
  op["s_min_u32"] = scalar([](u32 a, u32 b) { return Flagged{std::min(a, b), a < b}; });
  op["s_min_i32"] = scalar([](i32 a, i32 b) { return Flagged{std::min(a, b), a < b}; });
  op["s_max_u32"] = scalar([](u32 a, u32 b) { return Flagged{std::max(a, b), a > b}; });
  op["s_max_i32"] = scalar([](i32 a, i32 b) { return Flagged{std::max(a, b), a > b}; });
  op["s_absdiff_i32"] = scalar([](u32 a, u32 b) { return nonzero(u32(std::abs(i64(i32(a - b))))); });
  for (u64 distance = 1; distance <= 4; distance++)
    op["s_lshl" + std::to_string(distance) + "_add_u32"] = {run_shift_add, distance};
  op["s_pack_ll_b32_b16"] = scalar([](u32 a, u32 b) { return (a & 0xffff) | b << 16; });
  op["s_pack_lh_b32_b16"] = scalar([](u32 a, u32 b) { return (a & 0xffff) | (b & 0xffff0000); });
  op["s_pack_hh_b32_b16"] = scalar([](u32 a, u32 b) { return a >> 16 | (b & 0xffff0000); });
  for (const auto& [name, outcomes] : kComparisons) {
    op["s_cmp_" + name + "_i32"] = {run_scalar_compare<i32>, outcomes};
    op["s_cmp_" + name + "_u32"] = {run_scalar_compare<u32>, outcomes};
    op["s_cmp_" + name + "_u64"] = {run_scalar_compare<u64>, outcomes};
    op["s_cmpk_" + name + "_i32"] = {run_scalar_compare<i32, i16>, outcomes};
    op["s_cmpk_" + name + "_u32"] = {run_scalar_compare<u32, u16>, outcomes};
  }
  for (const char* width : {"", "x2", "x4", "x8", "x16"}) op[std::string("s_load_dword") + width] = {run_scalar_load};
}

// Lets the other waves run until something has changed.
inline void spin(Wave& wave, bool sleeping) {
  wave.polled_in_vain = false;
  wave.block->caches.drain(*wave.thread);
  wave.thread->spin(sleeping);
}

template <class Condition>
Opcode branch(Condition) {
  return {[](Wave& wave, const Instruction& in) {
    if (!Condition{}(wave)) return;
    wave.next += in.offsets[0];
    if (in.offsets[0] < 0) wave.polled_in_vain ? spin(wave, false) : wave.thread->may_yield(8 * kPreemption);
  }};
}

inline u64 return_address(const Wave& wave, const Instruction& in) { return wave.program->image + in.address + 4; }

inline void jump(Wave& wave, const Instruction& in, u64 address) {
  const std::span all(wave.program->instructions, wave.program->count);
  const auto found = std::ranges::lower_bound(all, address - wave.program->image, {}, &Instruction::address);
  if (found == all.end() || wave.program->image + found->address != address) wave.fail(in, "jumps to", address);
  wave.next = &*found;
}

// The hardware counts waves, and would let part of one pass. That happens where the compiler has reordered a loop
// around a barrier, and the other lanes then fall behind the block. Any barrier meets any other, so all have one site.
inline void run_barrier(Wave& wave, const Instruction& in) {
  if (wave.exec() != wave.threads) wave.fail(in, "is a barrier, but has only the lanes", wave.exec());
  wave.thread->sync_block(false, {"s_barrier", 0});
}

inline void add_control(Opcodes& op) {
  op["s_branch"] = branch([](Wave&) { return true; });
  op["s_cbranch_scc0"] = branch([](Wave& wave) { return !wave.scc; });
  op["s_cbranch_scc1"] = branch([](Wave& wave) { return wave.scc; });
  op["s_cbranch_vccz"] = branch([](Wave& wave) { return wave.pair(kVcc) == 0; });
  op["s_cbranch_vccnz"] = branch([](Wave& wave) { return wave.pair(kVcc) != 0; });
  op["s_cbranch_execz"] = branch([](Wave& wave) { return wave.exec() == 0; });
  op["s_cbranch_execnz"] = branch([](Wave& wave) { return wave.exec() != 0; });
  op["s_getpc_b64"] = {
      [](Wave& wave, const Instruction& in) { wave.set_scalar(in.operands[0], return_address(wave, in)); }};
  op["s_setpc_b64"] = {[](Wave& wave, const Instruction& in) { jump(wave, in, wave.scalar<u64>(in.operands[0])); }};
  op["s_swappc_b64"] = {[](Wave& wave, const Instruction& in) {
    jump(wave, in, wave.scalar<u64>(in.operands[1]));
    wave.set_scalar(in.operands[0], return_address(wave, in));
  }};
  op["s_endpgm"] = {[](Wave& wave, const Instruction&) { wave.next = nullptr; }};
  op["s_trap"] = {[](Wave& wave, const Instruction& in) { wave.fail(in, "raises trap", in.operands[0].value); }};
  op["s_nop"] = op["s_setprio"] = {[](Wave&, const Instruction&) {}};
  op["s_sleep"] = {[](Wave& wave, const Instruction&) { spin(wave, true); }};
  op["s_barrier"] = {run_barrier};
  op["s_waitcnt"] = {[](Wave& wave, const Instruction& in) {
    if (wave.accesses > u64(in.offsets[0]))
      wave.block->caches.await(*wave.thread, wave.number, wave.accesses - in.offsets[0]);
  }};
  op["s_memrealtime"] = {[](Wave& wave, const Instruction& in) {
    timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    wave.set_scalar(in.operands[0], (u64(now.tv_sec) * 1000000000 + now.tv_nsec) / wave.program->tick_nanoseconds);
  }};
}

}  // namespace cdna
