// What follows the sums of an all-reduce: a bias, or RMSNorm on whole rows. It gives the bits that package reduce
// gives.
//
// A warp takes a segment of a row, which is a pack for each lane. Squares are added in pairs of neighbours, then pairs
// of those pairs, and so on. So a segment has a partial sum of its own, and any warp or rank can work that out.
#pragma once
#include "moves.cuh"

constexpr u32 kSegmentBytes = kWarp * kPackBytes;
constexpr u32 kRunSegments = kRunBytes / kSegmentBytes;
static_assert(kRunSegments <= 2 * kWarp, "a lane takes two partial sums of a run");

template <class Math>
constexpr u32 kPackElements = 4 * Math::kPerWord;

template <class Math>
DEVICE Math widened(Pack p) {
  Math values(Arithmetic{});
  values.add(p, true);
  return values;
}

// Of magnitudes as bits, among which NaN is the largest.
DEVICE u32 larger_magnitude(u32 a, u32 b) { return a > b ? a : b; }

template <class Math>
DEVICE u32 largest_magnitude(const Math& values) {
  u32 largest = 0;
#pragma unroll
  for (u32 i = 0; i < kPackElements<Math>; i++)
    largest = larger_magnitude(largest, as_bits(values.sum[i]) & 0x7fffffffu);
  return largest;
}

template <class Math>
DEVICE Math weighted(const Epilogue& e, Pack sums, Pack weights) {
  Math values = widened<Math>(sums);
  const Math gains = widened<Math>(weights);
#pragma unroll
  for (u32 i = 0; i < kPackElements<Math>; i++) values.sum[i] *= gains.sum[i] + e.offset;
  return values;
}

// Every lane of the warp must call it.
DEVICE float sum_across_lanes(float value) {
#pragma unroll
  for (u32 mask = 1; mask < kWarp; mask *= 2) value += as_float(shuffle_xor(as_bits(value), mask));
  return value;
}

// What a part of a row gives to the whole.
struct Partial {
  float squares;
  u32 peak;  // the largest weighted element; only for a scale of the row

  DEVICE Partial operator+(Partial other) const {
    return {squares + other.squares, larger_magnitude(peak, other.peak)};
  }

  // Every lane of the warp must call it.
  DEVICE Partial across_lanes(const Epilogue& e) const {
    Partial all = {sum_across_lanes(squares), peak};
#pragma unroll 1
    for (u32 mask = 1; e.scaling == kRowScale && mask < kWarp; mask *= 2)
      all.peak = larger_magnitude(all.peak, shuffle_xor(all.peak, mask));
    return all;
  }
};

// Where a lane's pack lies. Beyond the end of a row, it has no bytes.
struct Spot {
  u32 row, column, bytes;
  u64 offset;

  static DEVICE Spot at(const Epilogue& e, u32 row, u32 column) {
    const u32 length = row + 1 < e.rows ? e.row_bytes : row < e.rows ? e.last_row_bytes : 0;
    return {row, column, smaller(kPackBytes, length - smaller(column, length)), u64(row) * e.row_bytes + column};
  }

  static DEVICE Spot in(const Epilogue& e, u32 row, u32 segment) {
    return at(e, row, segment * kSegmentBytes + lane() * kPackBytes);
  }
};

// With kAligned, every address and length is a multiple of a pack, and a loop has no call to spill around.
template <bool kAligned>
DEVICE Pack load_spot(const char* from, u32 bytes) {
  if constexpr (!kAligned) return load_some<kPackBytes>(from, bytes);
  return bytes != 0 ? load_pack(from) : Pack{};
}

template <bool kAligned>
DEVICE void store_spot(char* to, Pack p, u32 bytes) {
  if constexpr (!kAligned) return store_some<kPackBytes>(to, p, bytes);
  if (bytes != 0) store_pack(to, p);
}

// The weights, or the bias.
template <bool kAligned>
DEVICE Pack load_operand(const Epilogue& e, const Spot& spot) {
  return load_spot<kAligned>(e.weight ? e.weight + spot.column : e.bias + spot.offset, spot.bytes);
}

template <class Math>
DEVICE float sum_of_squares(Pack sums) {
  Math squares = widened<Math>(sums);
#pragma unroll
  for (u32 i = 0; i < kPackElements<Math>; i++) squares.sum[i] *= squares.sum[i];
#pragma unroll
  for (u32 step = 1; step < kPackElements<Math>; step *= 2) {
#pragma unroll
    for (u32 i = 0; i < kPackElements<Math>; i += 2 * step) squares.sum[i] += squares.sum[i + step];
  }
  return squares.sum[0];
}

// Returns the segment's. Every lane of the warp must call it.
template <class Math>
DEVICE Partial measure(const Epilogue& e, Pack sums, Pack weights) {
  Partial own = {sum_of_squares<Math>(sums), 0};
  if (e.scaling == kRowScale) own.peak = largest_magnitude(weighted<Math>(e, sums, weights));
  return own.across_lanes(e);
}

// The same, for a caller that has not loaded the weights.
template <class Math, bool kAligned>
DEVICE Partial measure(const Epilogue& e, const Spot& spot, Pack sums) {
  return measure<Math>(e, sums, e.scaling == kRowScale ? load_operand<kAligned>(e, spot) : Pack{});
}

// Lane l has the partial sums of segments 2l and 2l+1 of a run, if it has so many.
DEVICE Partial add_run(const Epilogue& e, Partial even, Partial odd, u32 segments) {
  const Partial none = {};
  return ((2 * lane() < segments ? even : none) + (2 * lane() + 1 < segments ? odd : none)).across_lanes(e);
}

// Returns the scale under which a magnitude becomes the largest 8-bit float.
DEVICE float scale_for(const Epilogue& e, u32 peak) {
  const float scale = as_float(peak) / (e.out_type == kFloat8E4M3 ? 448.0f : 240.0f);
  return as_float(larger_magnitude(canonical(scale), as_bits(0x1p-126f)));
}

// The last two are for 8-bit floats, unless each group has a scale of its own.
struct RowFactors {
  float inverse_rms, scale, reciprocal;
};

DEVICE float inverse_rms(const Epilogue& e, float squares) { return 1 / square_root(squares / e.hidden + e.epsilon); }

template <class Math>
DEVICE RowFactors factors_of(const Epilogue& e, Partial row) {
  RowFactors f = {inverse_rms(e, row.squares)};
  if (e.scaling == kNoScale || e.scaling == kGroupScale) return f;
  if (e.scaling == kGivenScale) {
    f.scale = as_float(load_unit<u32>(e.scales));
  } else {  // rounding keeps the order, so the peak becomes the largest of the results
    Math largest = widened<Math>({});
    largest.sum[0] = as_float(row.peak) * f.inverse_rms;
    f.scale = scale_for(e, as_bits(widened<Math>(largest.finish_simply(0)).sum[0]));
  }
  f.reciprocal = 1 / f.scale;
  return f;
}

template <class Math>
OUTLINED u64 narrow_in_software(Pack normed, float reciprocal, u32 type) {
  const Math values = widened<Math>(normed);
  u64 codes = 0;
#pragma unroll
  for (u32 i = 0; i < kPackElements<Math>; i++)
    codes |= u64(narrow_float8(values.sum[i] * reciprocal, type)) << (8 * i);
  return codes;
}

// Returns a byte for each element.
template <class Math>
DEVICE u64 float8_codes(Pack normed, float reciprocal, u32 type) {
#ifdef SHOAL_NARROWS_E4M3
  if (type == kFloat8E4M3) {
    const Math values = widened<Math>(normed);
    u64 codes = 0;
#pragma unroll
    for (u32 i = 0; i < kPackElements<Math>; i += 2)
      codes |= u64(narrow_e4m3(values.sum[i] * reciprocal, values.sum[i + 1] * reciprocal)) << (8 * i);
    return codes;
  }
#endif
  return narrow_in_software<Math>(normed, reciprocal, type);
}

// Stores normalised elements as FP8, with their scale. Every lane of the warp must call it.
template <class Math, bool kAligned>
DEVICE void store_float8(const Epilogue& e, const Spot& spot, Pack normed, RowFactors f) {
  if (e.scaling == kGroupScale) {
    u32 peak = largest_magnitude(widened<Math>(normed));
#pragma unroll 1
    for (u32 mask = 1; mask * kPackBytes < 1u << e.group_bits; mask *= 2)
      peak = larger_magnitude(peak, shuffle_xor(peak, mask));
    f.scale = scale_for(e, peak);
    f.reciprocal = 1 / f.scale;
  }
  if (spot.bytes == 0) return;
  if (e.scaling != kGivenScale && (spot.column & ((1u << e.group_bits) - 1)) == 0)
    e.scales[u64(spot.row) * e.row_scales + (spot.column >> e.group_bits)] = f.scale;

  constexpr u32 kElementBytes = kPackBytes / kPackElements<Math>;
  const u64 codes = float8_codes<Math>(normed, f.reciprocal, e.out_type);
  char* to = e.out + spot.offset / kElementBytes;
  if constexpr (kAligned) return kElementBytes == 2 ? void(*(u64*)to = codes) : void(*(u32*)to = u32(codes));
  store_some<sizeof(u64)>(to, from_halves(codes, 0), spot.bytes / kElementBytes);
}

template <class Math>
DEVICE Pack normalised(const Epilogue& e, Pack sums, Pack weights, RowFactors factors) {
  Math values = weighted<Math>(e, sums, weights);
#pragma unroll
  for (u32 i = 0; i < kPackElements<Math>; i++) values.sum[i] *= factors.inverse_rms;
  return values.finish_simply(0);
}

template <class Math, bool kAligned>
DEVICE void store_normalised(const Epilogue& e, const Spot& spot, Pack sums, Pack weights, RowFactors factors) {
  const Pack normed = normalised<Math>(e, sums, weights, factors);
  if (e.scaling == kNoScale) return store_spot<kAligned>(e.out + spot.offset, normed, spot.bytes);
  store_float8<Math, kAligned>(e, spot, normed, factors);
}

// Stores all that comes of a pack of sums. Every lane of the warp must call it.
template <class Math, bool kAligned>
DEVICE void finish_spot(const Epilogue& e, char* output, const Spot& spot, Pack sums, Pack operand,
                        RowFactors factors) {
  if (e.weight) {
    store_normalised<Math, kAligned>(e, spot, sums, operand, factors);
  } else {
    Math biased = widened<Math>(sums);
    biased.add(operand, false);
    sums = biased.finish_simply(0);
  }
  store_spot<kAligned>(output + spot.offset, sums, spot.bytes);
}
