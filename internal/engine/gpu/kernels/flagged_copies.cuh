// Copies to and from a slot of the LL protocol, by a team of threads. Each thread takes every team-th unit.
#pragma once
#include "protocols.cuh"

constexpr u32 kUnitsInFlight = 4;

// Fills whole rows of the slot, as LL::outbound expects.
DEVICE void copy_to_flagged(const Operand& to, const char* from, u32 bytes, u32 start, u32 member, u32 team) {
  constexpr u32 kUnit = LL::kUnitBytes;
  char* slot = to.at + 2 * start;
  from += start;
  // A unit at any address lies in two aligned words. Those of the last units would reach beyond the data.
  const u32 skew = u64(from) % kUnit, words = (skew + bytes) / kUnit, whole = words - (skew != 0 && words != 0);
#pragma unroll 1
  for (u32 first = member; first < whole; first += kUnitsInFlight * team) {
    u64 low[kUnitsInFlight] = {}, high[kUnitsInFlight] = {};
#pragma unroll
    for (u32 i = 0, unit = first; i < kUnitsInFlight; i++, unit += team) {
      if (unit < whole) low[i] = load_unit<u64>(from - skew + unit * kUnit);
      if (unit < whole && skew != 0) high[i] = load_unit<u64>(from - skew + (unit + 1) * kUnit);
    }
#pragma unroll
    for (u32 i = 0, unit = first; i < kUnitsInFlight; i++, unit += team) {
      const u64 data = low[i] >> 8 * skew | high[i] << 1 << (63 - 8 * skew);
      if (unit < whole) LL::put(slot + unit * kPackBytes, from_halves(data, 0), to.flag, 0);
    }
  }
  const u32 units = (bytes + LL::kTileBytes - 1) / LL::kTileBytes * kWarp;
#pragma unroll 1
  for (u32 unit = whole + (team - 1 - member); unit < units; unit += team) {
    const Pack data = load_some<kUnit>(from + unit * kUnit, within(unit * kUnit, kUnit, bytes));
    LL::put(slot + unit * kPackBytes, data, to.flag, 0);
  }
}

// It leaves the copy unfinished if the communicator has failed.
DEVICE void copy_from_flagged(const Comm& comm, char* to, const Operand& from, u32 bytes, u32 start, u32 member,
                              u32 team) {
  constexpr u32 kUnit = LL::kUnitBytes;
  const char* slot = from.at + 2 * start;
#pragma unroll 1
  for (u32 first = member * kUnit; first < bytes; first += kUnitsInFlight * team * kUnit) {
    Pack packs[kUnitsInFlight] = {};
    auto fetch = [&] {
      bool arrived = true;
#pragma unroll
      for (u32 i = 0, at = first; i < kUnitsInFlight; i++, at += team * kUnit) {
        if (at < bytes) packs[i] = LL::fetch(slot + 2 * at);
      }
#pragma unroll
      for (u32 i = 0, at = first; i < kUnitsInFlight; i++, at += team * kUnit)
        arrived &= at >= bytes || LL::arrived(packs[i], from.flag, 0);
      return arrived;
    };
    if (!await_flagged(comm, fetch)) return;
#pragma unroll
    for (u32 i = 0, at = first; i < kUnitsInFlight; i++, at += team * kUnit)
      store_some<kUnit>(to + start + at, LL::data(packs[i]), within(at, kUnit, bytes));
  }
}
