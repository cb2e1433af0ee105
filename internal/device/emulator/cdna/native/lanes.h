// Turns a function of one lane's values into an instruction for the whole wave.
#pragma once

#include <tuple>

#include "arithmetic.h"

namespace cdna {

template <class Function, class Result, class... Sources>
Lanes<Result> compute(const Wave& wave, const Operand* operands, Result (*)(Sources...)) {
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return [](const Lanes<Sources>&... sources) {
      Lanes<Result> results;
      for (u32 lane = 0; lane < kLanes; lane++) results[lane] = Function{}(sources[lane]...);
      return results;
    }(wave.read<Sources>(operands[kIndex])...);
  }(std::index_sequence_for<Sources...>{});
}

template <class Function, class Result, class... Sources>
void run_lanewise(Wave& wave, const Instruction& in, Result (*signature)(Sources...)) {
  if constexpr (kIsFlagged<Result>) {
    const Lanes<Result> results = compute<Function>(wave, in.operands + 2, signature);
    Lanes<decltype(Result::value)> values;
    Lanes<bool> flags;
    for (u32 lane = 0; lane < kLanes; lane++) values[lane] = results[lane].value, flags[lane] = results[lane].flag;
    wave.write(in.operands[0], values);
    wave.write(in.operands[1], flags);
  } else {
    wave.write(in.operands[0], compute<Function>(wave, in.operands + 1, signature));
  }
}

// A bool, and the flag of a Flagged result, is a lane's bit in a scalar mask.
template <class Function>
Opcode lanewise(Function) {
  return {[](Wave& wave, const Instruction& in) {
    run_lanewise<Function>(wave, in, typename Signature<Function>::Type{});
  }};
}

// Narrows an operand that holds two values of type T to one of them.
template <class T>
Operand half_of(Operand pair, bool high) {
  if (sizeof(T) == 2) {
    pair.shift = 16 * high, pair.bits = 16, pair.preserve = true;
  } else if (high && (pair.kind == Kind::kVector || pair.kind == Kind::kScalar)) {
    pair.value++;
  } else if (high) {  // a constant fills only the low half, unless it is a negative integer
    pair.value = pair.kind == Kind::kInteger && pair.value < 0 ? -1 : 0, pair.kind = Kind::kInteger;
  }
  return pair;
}

template <class Function, class Result, class... Sources>
void run_packed(Wave& wave, const Instruction& in, Result (*signature)(Sources...)) {
  Lanes<Result> results[2];
  for (bool high : {false, true}) {
    Operand sources[sizeof...(Sources)];
    for (u32 i = 0; i < sizeof...(Sources); i++) {
      sources[i] = half_of<Result>(in.operands[1 + i], in.takes_high[high] >> i & 1);
      sources[i].negate = in.negates[high] >> i & 1;
    }
    results[high] = compute<Function>(wave, sources, signature);
  }
  for (bool high : {false, true}) wave.write(half_of<Result>(in.operands[0], high), results[high]);
}

// The same for two values in each lane.
template <class Function>
Opcode packed(Function) {
  return {
      [](Wave& wave, const Instruction& in) { run_packed<Function>(wave, in, typename Signature<Function>::Type{}); }};
}

template <class T>
void run_compare(Wave& wave, const Instruction& in) {
  const Lanes<T> a = wave.read<T>(in.operands[1]), b = wave.read<T>(in.operands[2]);
  u64 mask = 0;
  wave.for_active_lanes([&](u32 lane) { mask |= u64(holds(in.opcode.detail, a[lane], b[lane])) << lane; });
  wave.set_scalar(in.operands[0], mask);
}

template <class T>
void add_comparisons(Opcodes& op, const std::string& type) {
  for (const auto& [name, outcomes] : kComparisons) op["v_cmp_" + name + type] = {run_compare<T>, outcomes};
}

// Each lane takes a value from the lane that a function names. An idle lane gives zero.
template <class Source>
void run_gather(Wave& wave, const Operand& to, const Operand& from, Source source_of) {
  const Lanes<u32> values = wave.read<u32>(from);
  Lanes<u32> results;
  for (u32 lane = 0; lane < kLanes; lane++) {
    const u32 source = source_of(lane) % kLanes;
    results[lane] = wave.exec() >> source & 1 ? values[source] : 0;
  }
  wave.write(to, results);
}

template <bool kHigh>
void run_count_lower_lanes(Wave& wave, const Instruction& in) {
  const Lanes<u32> masks = wave.read<u32>(in.operands[1]);
  Lanes<u32> counts = wave.read<u32>(in.operands[2]);
  for (u32 lane = 0; lane < kLanes; lane++)
    counts[lane] += std::popcount(masks[lane] & u32(((1ull << lane) - 1) >> 32 * kHigh));
  wave.write(in.operands[0], counts);
}

inline void add_lane_operations(Opcodes& op) {
  // These three take no notice of which lanes are active, except to find the first.
  op["v_readlane_b32"] = {[](Wave& wave, const Instruction& in) {
    wave.set_scalar(in.operands[0], wave.vectors[in.operands[1].value][wave.scalar<u32>(in.operands[2]) % kLanes]);
  }};
  op["v_writelane_b32"] = {[](Wave& wave, const Instruction& in) {
    wave.vectors[in.operands[0].value][wave.scalar<u32>(in.operands[2]) % kLanes] = wave.scalar<u32>(in.operands[1]);
  }};
  op["v_readfirstlane_b32"] = {[](Wave& wave, const Instruction& in) {
    wave.set_scalar(in.operands[0], wave.vectors[in.operands[1].value][std::countr_zero(wave.exec()) % kLanes]);
  }};
  op["v_mbcnt_lo_u32_b32"] = {run_count_lower_lanes<false>};
  op["v_mbcnt_hi_u32_b32"] = {run_count_lower_lanes<true>};
  op["ds_bpermute_b32"] = {[](Wave& wave, const Instruction& in) {
    const Lanes<u32> bytes = wave.read<u32>(in.operands[1]);
    run_gather(wave, in.operands[0], in.operands[2], [&](u32 lane) { return (bytes[lane] + in.offsets[0]) / 4; });
  }};
  op["v_swap_b32"] = {[](Wave& wave, const Instruction& in) {
    const Lanes<u32> first = wave.read<u32>(in.operands[0]);
    wave.write(in.operands[0], wave.read<u32>(in.operands[1]));
    wave.write(in.operands[1], first);
  }};
  op["v_pk_mov_b32"] = {[](Wave& wave, const Instruction& in) {
    Lanes<u32> halves[2];
    for (u32 i : {0, 1}) halves[i] = wave.read<u32>(half_of<u32>(in.operands[1 + i], in.takes_high[0] >> i & 1));
    for (u32 i : {0, 1}) wave.write(half_of<u32>(in.operands[0], i), halves[i]);
  }};
}

}  // namespace cdna
