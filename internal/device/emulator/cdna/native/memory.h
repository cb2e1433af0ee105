// Loads, stores and atomic operations. The Go side puts their operands in one order: the result, the vector part of
// the address, the data, and then the scalar part of the address or further data.
#pragma once

#include <atomic>

#include "lanes.h"

namespace cdna {

// Flat addresses with these high words are in shared memory, and on a lane's stack. No process has such addresses.
constexpr u64 kSharedAperture = 1ull << 48, kPrivateAperture = 2ull << 48;

// The opcode's detail. A flat address is a global one that may lie in an aperture, and gfx90a's stack is a buffer.
enum Space : u64 { kGlobal, kShared, kStack, kStackBuffer };

inline Lanes<u64> flat_addresses(const Wave& wave, const Instruction& in, u32 offset) {
  const Operand &vector = in.operands[1], &scalar = in.operands[3];
  Lanes<u64> addresses;
  if (in.opcode.detail == kGlobal && vector.registers == 2) {
    addresses = wave.read<u64>(vector);
    for (u64& address : addresses) address += i32(offset);
    return addresses;
  }
  u64 base = kSharedAperture;
  if (in.opcode.detail == kGlobal) {
    base = wave.scalar<u64>(scalar) + i32(offset), offset = 0;
  } else if (in.opcode.detail != kShared) {  // a buffer's stack pointer counts the bytes of all lanes
    base = kPrivateAperture, offset += wave.scalar<u32>(scalar) / (in.opcode.detail == kStackBuffer ? kLanes : 1);
  }
  const Lanes<u32> offsets = wave.read<u32>(vector);
  for (u32 lane = 0; lane < kLanes; lane++) addresses[lane] = base + u32(offsets[lane] + offset);
  return addresses;
}

// Returns null for an address in neither aperture.
inline u8* in_aperture(Wave& wave, const Instruction& in, u64 address, u32 lane, u32 bytes) {
  const u64 offset = u32(address), stack_bytes = wave.stacks.size() / kLanes;
  if (address - offset == kSharedAperture) {
    if (offset + bytes > wave.block->shared.size()) wave.fail(in, "leaves shared memory, at", offset);
    return &wave.block->shared[offset];
  }
  if (address - offset != kPrivateAperture) return nullptr;
  if (offset + bytes > stack_bytes) wave.fail(in, "leaves the stack, at", offset);
  return &wave.stacks[lane * stack_bytes + offset];
}

// Shared memory has a counter of its own, and is never late.
inline Access begin_access(Wave& wave, const Instruction& in) {
  if (in.opcode.detail == kShared) return {*wave.thread, wave.number, 0, in.scope};
  wave.thread->may_yield(kPreemption);
  return wave.next_access(in.scope);
}

// Calls visit(line, first byte in the line, first byte of the access, length) for each line of an access.
template <u32 kBytes, class Visit>
void for_each_line(u64 address, Visit visit) {
  const u32 first = address % kLineBytes, room = kLineBytes - first;
  if (room >= kBytes) return visit(address - first, first, 0, kBytes);
  visit(address - first, first, 0, room);
  visit(address + room, 0, room, kBytes - room);
}

template <u32 kBytes>
using Words = std::array<u32, (kBytes + 3) / 4>;

inline void note_poll(Wave& wave, const Instruction& in, u64 digest) {
  wave.polled_in_vain |= std::exchange(wave.last_polls[in.address / 4 % wave.last_polls.size()], digest) == digest;
}

// Neighbouring lanes that use the same line get it at the same moment.
template <u32 kBytes, class Deliver>
void load(Wave& wave, const Instruction& in, const Lanes<u64>& addresses, Deliver deliver) {
  const Access access = begin_access(wave, in);
  Fragment fetched = {.line = 1};
  u64 digest = 0;
  wave.for_active_lanes([&](u32 lane) {
    Words<kBytes> words = {};
    if (const u8* near = in_aperture(wave, in, addresses[lane], lane, kBytes)) {
      memcpy(&words, near, kBytes);
    } else if (!wave.thread->loads(reinterpret_cast<void*>(addresses[lane]), kBytes)) {
      memset(&words, 0xff, kBytes);
    } else {
      for_each_line<kBytes>(addresses[lane], [&](u64 line, u32 in_line, u32 at, u32 bytes) {
        if (std::exchange(fetched.line, line) != line) wave.block->caches.load(access, fetched);
        memcpy(reinterpret_cast<u8*>(&words) + at, fetched.bytes() + in_line, bytes);
      });
    }
    digest = digest * 0x9e3779b97f4a7c15 + addresses[lane] + words.front() + words.back();
    deliver(lane, words);
  });
  if (in.scope != Scope::kBlock && digest != 0) note_poll(wave, in, digest);
}

template <u32 kBytes>
void load_into(Wave& wave, const Instruction& in, const Lanes<u64>& addresses, u32 first_register) {
  load<kBytes>(wave, in, addresses, [&](u32 lane, const Words<kBytes>& words) {
    for (u32 i = 0; i < words.size(); i++) wave.vectors[first_register + i][lane] = words[i];
  });
}

template <u32 kBytes>
void run_load(Wave& wave, const Instruction& in) {
  load_into<kBytes>(wave, in, flat_addresses(wave, in, in.offsets[0]), in.operands[0].value);
}

template <class Narrow>
void run_signed_load(Wave& wave, const Instruction& in) {
  load<sizeof(Narrow)>(wave, in, flat_addresses(wave, in, in.offsets[0]), [&](u32 lane, const Words<1>& words) {
    wave.vectors[in.operands[0].value][lane] = Narrow(words[0]);
  });
}

// The two offsets count elements, or runs of 64 of them.
template <u32 kBytes, u32 kStride>
void run_load_two(Wave& wave, const Instruction& in) {
  Lanes<u64> addresses[2];
  for (u32 i : {0, 1}) addresses[i] = flat_addresses(wave, in, in.offsets[i] * kBytes * kStride);
  for (u32 i : {0, 1}) load_into<kBytes>(wave, in, addresses[i], in.operands[0].value + i * kBytes / 4);
}

template <u32 kBytes>
void store(Wave& wave, const Instruction& in, u32 offset, const Operand& data, u32 shift = 0) {
  const Lanes<u64> addresses = flat_addresses(wave, in, offset);
  const Access access = begin_access(wave, in);
  Fragment gathered;
  const auto send = [&] {
    if (gathered.mask != 0) wave.block->caches.store(access, gathered);
    gathered.mask = 0;
  };
  wave.for_active_lanes([&](u32 lane) {
    Words<kBytes> words;
    for (u32 i = 0; i < words.size(); i++) words[i] = wave.vectors[data.value + i][lane] >> shift;
    if (u8* near = in_aperture(wave, in, addresses[lane], lane, kBytes)) {
      memcpy(near, &words, kBytes);
    } else if (wave.thread->stores(reinterpret_cast<void*>(addresses[lane]), kBytes)) {
      for_each_line<kBytes>(addresses[lane], [&](u64 line, u32 in_line, u32 at, u32 bytes) {
        if (gathered.line != line) send();
        gathered.line = line;
        gathered.mask |= ((1ull << bytes) - 1) << in_line;
        memcpy(gathered.bytes() + in_line, reinterpret_cast<u8*>(&words) + at, bytes);
      });
    }
  });
  send();
}

template <u32 kBytes, u32 kShift = 0>
void run_store(Wave& wave, const Instruction& in) {
  store<kBytes>(wave, in, in.offsets[0], in.operands[2], kShift);
}

template <u32 kBytes, u32 kStride>
void run_store_two(Wave& wave, const Instruction& in) {
  for (u32 i : {0, 1}) store<kBytes>(wave, in, in.offsets[i] * kBytes * kStride, in.operands[2 + i]);
}

// The function takes the old value, the data and, to compare and swap, the expected value.
template <class T, class Function>
void run_atomic(Wave& wave, const Instruction& in) {
  const Lanes<u64> addresses = flat_addresses(wave, in, in.offsets[0]);
  begin_access(wave, in);
  const Lanes<T> data = wave.read<T>(in.operands[2]), expected = wave.read<T>(in.operands[4]);
  Lanes<T> olds;
  wave.for_active_lanes([&](u32 lane) {
    T* at = reinterpret_cast<T*>(in_aperture(wave, in, addresses[lane], lane, sizeof(T)));
    if (addresses[lane] % sizeof(T) != 0) wave.fail(in, "is atomic but misaligned, at", addresses[lane]);
    if (!at) {
      at = reinterpret_cast<T*>(addresses[lane]);
      if (!wave.thread->stores(at, sizeof(T))) return void(olds[lane] = T(-1));
      wave.block->caches.settle(*wave.thread, addresses[lane] / kLineBytes * kLineBytes);
    }
    std::atomic_ref<T> word(*at);
    T& old = olds[lane] = word.load();
    while (!word.compare_exchange_weak(old, Function{}(old, data[lane], expected[lane]))) {
    }
    word.load() == old ? void(wave.polled_in_vain = true) : wave.thread->note_progress();
  });
  if (in.operands[0].kind != Kind::kNone) wave.write(in.operands[0], olds);
}

// Shared memory's instructions have other names.
template <class T, class Function>
void add_atomic(Opcodes& op, const std::string& name, const std::string& shared_name, const char* type, Function) {
  const std::string bits = std::to_string(8 * sizeof(T)), suffix = sizeof(T) == 8 ? "_x2" : "";
  op["global_atomic_" + name + suffix] = op["flat_atomic_" + name + suffix] = {run_atomic<T, Function>, kGlobal};
  for (const char* form : {"_", "_rtn_"})
    op["ds_" + shared_name + form + type + bits] = {run_atomic<T, Function>, kShared};
}

template <class T>
void add_atomics(Opcodes& op) {
  using Signed = std::make_signed_t<T>;
  add_atomic<T>(op, "swap", "wrxchg", "b", [](T, T data, T) { return data; });
  add_atomic<T>(op, "cmpswap", "cmpst", "b", [](T old, T data, T expected) { return old == expected ? data : old; });
  add_atomic<T>(op, "add", "add", "u", [](T old, T data, T) { return old + data; });
  add_atomic<T>(op, "sub", "sub", "u", [](T old, T data, T) { return old - data; });
  add_atomic<T>(op, "and", "and", "b", [](T old, T data, T) { return old & data; });
  add_atomic<T>(op, "or", "or", "b", [](T old, T data, T) { return old | data; });
  add_atomic<T>(op, "xor", "xor", "b", [](T old, T data, T) { return old ^ data; });
  add_atomic<T>(op, "umin", "min", "u", [](T old, T data, T) { return std::min(old, data); });
  add_atomic<T>(op, "umax", "max", "u", [](T old, T data, T) { return std::max(old, data); });
  add_atomic<T>(op, "smin", "min", "i", [](T old, T data, T) { return T(std::min<Signed>(old, data)); });
  add_atomic<T>(op, "smax", "max", "i", [](T old, T data, T) { return T(std::max<Signed>(old, data)); });
}

inline void add_transfers(Opcodes& op) {
  const struct {
    std::string name, shared_name;
    decltype(Opcode::run) run;
  } transfers[] = {
      {"load_ubyte", "read_u8", run_load<1>},        {"load_sbyte", "read_i8", run_signed_load<i8>},
      {"load_ushort", "read_u16", run_load<2>},      {"load_sshort", "read_i16", run_signed_load<i16>},
      {"load_dword", "read_b32", run_load<4>},       {"load_dwordx2", "read_b64", run_load<8>},
      {"load_dwordx3", "read_b96", run_load<12>},    {"load_dwordx4", "read_b128", run_load<16>},
      {"store_byte", "write_b8", run_store<1>},      {"store_byte_d16_hi", "write_b8_d16_hi", run_store<1, 16>},
      {"store_short", "write_b16", run_store<2>},    {"store_short_d16_hi", "write_b16_d16_hi", run_store<2, 16>},
      {"store_dword", "write_b32", run_store<4>},    {"store_dwordx2", "write_b64", run_store<8>},
      {"store_dwordx3", "write_b96", run_store<12>}, {"store_dwordx4", "write_b128", run_store<16>},
  };
  for (const auto& [name, shared_name, run] : transfers) {
    op["global_" + name] = op["flat_" + name] = {run, kGlobal};
    op["scratch_" + name] = {run, kStack};
    op["buffer_" + name] = {run, kStackBuffer};
    op["ds_" + shared_name] = {run, kShared};
  }
}

template <u32 kStride>
void add_double_transfers(Opcodes& op, const std::string& form) {
  op["ds_read" + form + "_b32"] = {run_load_two<4, kStride>, kShared};
  op["ds_read" + form + "_b64"] = {run_load_two<8, kStride>, kShared};
  op["ds_write" + form + "_b32"] = {run_store_two<4, kStride>, kShared};
  op["ds_write" + form + "_b64"] = {run_store_two<8, kStride>, kShared};
}

inline void add_memory(Opcodes& op) {
  add_transfers(op);
  add_double_transfers<1>(op, "2");
  add_double_transfers<64>(op, "2st64");
  add_atomics<u32>(op);
  add_atomics<u64>(op);
  op["buffer_wbl2"] = {
      [](Wave& wave, const Instruction& in) { wave.block->caches.start_write_back(wave.next_access(in.scope)); }};
  for (const char* name : {"buffer_inv", "buffer_invl2", "buffer_wbinvl1_vol"})
    op[name] = {[](Wave& wave, const Instruction& in) { wave.block->caches.invalidate(wave.next_access(in.scope)); }};
}

}  // namespace cdna
