// Reductions of the common types and operations other than float sums, a whole tile at a time.
//
// AnyMath makes a call for every pack, and the packs that wait for their turn are spilled around it. Here the loads and
// stores are written once, and one branch for the tile picks arithmetic that is in line.
#pragma once
#include "moves.cuh"

// Whether reduce_typed_tile has code for a reduction that FloatSum does not serve.
DEVICE bool has_typed_code(const Arithmetic& a, u32 sources) {
  return sources <= kLoads && a.op <= kMin && a.type <= kFloat8E5M2 && (a.type <= kBFloat16 || a.op == kSum);
}

// A thread's packs of one tile. Each row has a run of 2, 4 or 8, of which the first are those of its sources.
struct TypedTile {
  Pack packs[kLoads];
  u32 sources, log_run;

  static DEVICE u32 log_run_of(u32 sources) { return sources <= 2 ? 1 : sources <= 4 ? 2 : 3; }
  DEVICE u32 source_of(u32 i) const { return i & ((1 << log_run) - 1); }
  DEVICE u32 offset_of(u32 i) const { return (i >> log_run) * kRowBytes; }

  // Leaves each row's result at the end of its run. To keep the code short, the words of a pack take turns at its
  // start.
  template <u32 kOp>
  DEVICE void fold_as(u32 type) {
    const bool by_word = type >= kFloat8E4M3;
#pragma unroll 1
    for (u32 turn = 0; turn < (by_word ? 4 : 2); turn++) {
      Pack wide = {};
#pragma unroll
      for (u32 i = 0; i < kLoads; i++) {
        const Pack p = packs[i], term = folds_in_place(type) ? p : widen(p, type);
        if (source_of(i) < sources) wide = choose(source_of(i) == 0, term, fold<kOp>(wide, term, type));
        const Pack out = i % 2 == 1 ? narrow(wide, type) : p;
        packs[i] = choose(by_word, {{p.word[1], p.word[2], p.word[3], out.word[0]}},
                          {{p.word[2], p.word[3], out.word[0], out.word[1]}});
      }
    }
  }

  // FloatSum has the sums that are left out.
  template <bool kSums>
  DEVICE void fold_type(u32 type, u32 op) {
    if (kSums && op == kSum) return fold_as<kSum>(type);
    op == kProd ? fold_as<kProd>(type) : op == kMax ? fold_as<kMax>(type) : fold_as<kMin>(type);
  }

  // A signed integer and its unsigned twin differ in the last bit of their numbers, and share their code.
  DEVICE void fold_rows(u32 type, u32 op) {
    if (type < kInt32) return fold_type<true>(kInt8 | type % 2, op);
    if (type < kInt64) return fold_type<true>(kInt32 | type % 2, op);
    if (type < kFloat16) return fold_type<true>(kInt64 | type % 2, op);
    if (type == kFloat16) return fold_type<false>(kFloat16, op);
    if (type == kFloat32) return fold_type<false>(kFloat32, op);
    if (type == kFloat64) return fold_type<true>(kFloat64, op);
    if (type == kBFloat16) return fold_type<false>(kBFloat16, op);
    type == kFloat8E4M3 ? fold_as<kSum>(kFloat8E4M3) : fold_as<kSum>(kFloat8E5M2);
  }
};

// One thread makes what follows the whole packs.
OUTLINED void reduce_last_pack(const Moves& table, Move m) {
  move_unaligned_pack<AnyMath>(&table.operands[m.first], m, table.arithmetic, m.bytes & ~(kPackBytes - 1));
}

// Makes the whole packs of a tile of the table's first move. It has as many rows as a tile of a float sum.
DEVICE void reduce_typed_tile(const Moves& table, u32 tile) {
  const Move& m = table.moves[0];
  TypedTile t = {{}, m.sources, TypedTile::log_run_of(m.sources)};
  // The arithmetic needs the registers, so these are worked out twice.
  auto offset = [&] { return pinned(tile) * t.offset_of(kLoads) + lane() * kPackBytes; };
  auto length = [&](u32 from) { return int(m.bytes & ~(kPackBytes - 1)) - int(from); };
  const u32 first = offset();
  const int readable = length(first);
#pragma unroll
  for (u32 i = 0; i < kLoads; i++) {
    const char* from = table.operands[smaller(t.source_of(i), t.sources - 1)].at + (first + t.offset_of(i));
    if (t.source_of(i) < t.sources && int(t.offset_of(i)) < readable) t.packs[i] = load_pack(from);
  }
  t.fold_rows(table.arithmetic.type, table.arithmetic.op);
  t.log_run = pinned(t.log_run);
#pragma unroll
  for (u32 i = 1; i < kLoads; i += 2) {
    const u32 at = offset() + t.offset_of(i);
    if (t.source_of(i + 1) == 0) Rows<1>{{t.packs[i]}}.store<kStreaming>(table.operands, m, at, length(at));
  }
}
