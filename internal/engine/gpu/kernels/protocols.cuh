// The three protocols. Simple writes plain data, then fences and posts the header. The flagged ones
// post the header first and mark the data itself, which spares the fence at the cost of room.
#pragma once
#include "link.cuh"
#include "moves.cuh"

// What a wire that is not compressed does with an operand of so many bytes.
struct Exact {
  static constexpr bool kCoded = false;

  static DEVICE u32 plain_bytes(OperandRecord, u32 bytes) { return bytes; }
  static DEVICE u32 message_bytes(const PlanArgs&, OperandRecord, u32 bytes) { return bytes; }
};

struct Simple : Exact {
  static constexpr bool kFlagged = false;

  static DEVICE Operand inbound(const Comm& comm, Link& link, u32 sequence) {
    return {incoming_slot(comm, link, sequence), kWire, sequence + 1};
  }
  static DEVICE Operand outbound(const Comm& comm, Link& link, u32 sequence, u32 bytes) {
    return {outgoing_slot(comm, link, sequence, bytes), kWire, sequence + 1};
  }
};

// The last pack of each line is the flag: the stamp and the call's signature, so it never repeats.
struct LL128 : Simple {
  static constexpr bool kFlagged = true;
  // A store arrives whole, but the load that first sees its flag may have read the rest of the line earlier.
  static constexpr bool kLoadsTear = true;
  static constexpr u32 kUnitBytes = kPackBytes, kLinePacks = kLineBytes / kPackBytes;
  static constexpr u32 kTileBytes = kWarp / kLinePacks * (kLineBytes - kPackBytes);

  static DEVICE bool holds_data() { return lane() % kLinePacks != kLinePacks - 1; }
  static DEVICE u32 data_offset() { return (lane() - lane() / kLinePacks) * kPackBytes; }
  static DEVICE Pack fetch(const char* from) { return load_lines(from); }
  static DEVICE bool arrived(Pack p, u32 flag, u64 signature) {
    return holds_data() || (p.word[0] == flag && half_of(p, 1) == signature);
  }
  static DEVICE Pack data(Pack p) { return p; }
  static DEVICE void put(char* to, Pack p, u32 flag, u64 signature) {
    store_lines(to, holds_data() ? p : from_halves(flag, signature));
  }
};

// Each 8 bytes are 4 of data and a flag. The protocol counts its own messages, so that its slots take
// turns whatever else the link carries.
struct LL : Exact {
  static constexpr bool kFlagged = true;
  static constexpr bool kLoadsTear = false;
  static constexpr u32 kUnitBytes = 8, kTileBytes = kWarp * kUnitBytes;
  // Flags repeat after this many messages. The bit also keeps them apart from fresh memory's zeros.
  static constexpr u32 kFlagPeriod = 1u << 31;

  // Twice a period each slot is rewritten in full, so that no stale flag comes round.
  static DEVICE bool rewrites(u32 count) { return ~count % (kFlagPeriod / 2) < kDepth; }

  static DEVICE Operand inbound(const Comm& comm, Link& link, u32) {
    const u32 count = link.ll_received++;
    return {slot(comm, link.in_slots, count % kDepth), kWire, count | kFlagPeriod};
  }
  static DEVICE Operand outbound(const Comm& comm, Link& link, u32, u32 bytes) {
    const u32 count = link.ll_sent++;
    const Operand wire = {slot(comm, link.out_slots, count % kDepth), kWire, count | kFlagPeriod};
    if (rewrites(count)) {
      const u32 used = (bytes + kTileBytes - 1) / kTileBytes * kRowBytes;
#pragma unroll 1
      for (u32 at = used; at < comm.slot_bytes; at += kPackBytes) put(wire.at + at, {}, wire.flag, 0);
    }
    return wire;
  }

  static DEVICE bool holds_data() { return true; }
  static DEVICE u32 data_offset() { return lane() * kUnitBytes; }
  static DEVICE Pack fetch(const char* from) { return load_flagged(from); }
  static DEVICE bool arrived(Pack p, u32 flag, u64) { return p.word[1] == flag && p.word[3] == flag; }
  static DEVICE Pack data(Pack p) { return {{p.word[0], p.word[2]}}; }
  static DEVICE void put(char* to, Pack p, u32 flag, u64) { store_flagged(to, {{p.word[0], flag, p.word[1], flag}}); }
};

// A warp makes one tile of a move, which is always a whole row on the wire. False if it was aborted.
template <class Math, class Wire>
DEVICE bool move_flagged_tile(const Comm& comm, const Session& s, const Moves& table, Move m, u32 tile) {
  constexpr u32 kBatch = Math::kInline ? kLoads / 2 : kLoads / 4;
  const Arithmetic& a = table.arithmetic;
  const Operand* operands = &table.operands[m.first];
  const u32 on_wire = tile * kRowBytes + lane() * kPackBytes, offset = tile * Wire::kTileBytes + Wire::data_offset();
  const u32 bytes = Wire::holds_data() ? within(offset, Wire::kUnitBytes, m.bytes) : 0;
  Math math(a);
  Pack result = {};
#pragma unroll 1
  for (u32 first = 0; first < m.sources; first += kBatch) {
    const Operand* batch = operands + first;
    const u32 count = m.sources - first;
    Pack in[kBatch] = {};
    bool seen = !Wire::kLoadsTear;
    for (Backoff backoff;;) {
      bool missing = false;
#pragma unroll
      for (u32 i = 0; i < kBatch; i++) {
        if (i >= count) break;
        in[i] = batch[i].place == kWire ? Wire::fetch(batch[i].at + on_wire)
                                        : load_some<Wire::kUnitBytes>(batch[i].at + offset, bytes);
      }
#pragma unroll
      for (u32 i = 0; i < kBatch; i++) {
        if (i >= count) break;
        missing |= batch[i].place == kWire && !Wire::arrived(in[i], batch[i].flag, s.signature);
      }
      // The header has come, so only a sender that died can be late. No one peer is known to be.
      if (!warp_any(missing)) {
        backoff.end(comm);
        if (seen) break;
        seen = true;
        continue;
      }
      if (warp_any(backoff.aborted(comm, kCollective, comm.rank, comm.rank, s.number, 0))) return false;
    }
#pragma unroll
    for (u32 i = 0; i < kBatch; i++) {
      if (i >= count) break;
      result = batch[i].place == kWire ? Wire::data(in[i]) : in[i];
      if (a.premultiplied && batch[i].place == kInput) result = Math::scale(result, a);
      if (m.reduces()) math.add(result, first + i == 0);
    }
  }
  if (m.reduces()) result = math.finish(m.final ? a.divisor : 0);
#pragma unroll 1
  for (u32 target = m.sources; target < u32(m.sources + m.targets); target++) {
    const Operand to = operands[target];
    if (to.place == kWire) {
      Wire::put(to.at + on_wire, result, to.flag, s.signature);
    } else {
      store_some<Wire::kUnitBytes>(to.at + offset, result, bytes);
    }
  }
  return true;
}

template <class Math, class Wire>
DEVICE bool make_flagged_moves(const Comm& comm, const Session& s, const Moves& table, Batch batch, u32 longest) {
  bool alive = true;
  const u32 tiles = (longest + Wire::kTileBytes - 1) / Wire::kTileBytes;
  for_each_tile(table.moves, batch, tiles, [&](Move m, u32 tile) {
    if (alive && tile * Wire::kTileBytes < m.bytes) alive = move_flagged_tile<Math, Wire>(comm, s, table, m, tile);
  });
  return alive;
}
