// Copies, encodes and adds rows. A block first lists a batch of jobs in shared memory, and then its threads share out
// their packs.
#pragma once
#include "epilogue.cuh"
#include "expert_routing.cuh"

// A job has one row on one side, and on the other a row for each of its parts. A part without one is left out.
struct RowPart {
  char *one, *other;
  float weight;
  u32 index;
};

struct RowJobs {
  RowPart parts[kMaxThreads];
  struct {
    u16 first, count;
  } jobs[kMaxThreads];
  u8 present[kMaxThreads];
  u32 count;
};

// Has describe(job, part) give each part, and work() do the jobs a batch at a time. Jobs without any part are dropped
// unless kKeepsEmpty. It ends with a barrier.
template <bool kKeepsEmpty, class Describe, class Work>
DEVICE void do_jobs(RowJobs& t, u32 jobs, u32 width, Describe describe, Work work) {
  const u32 batch = blockDim.x / width;
  for (u32 done = 0; done < jobs; done += batch) {
    const u32 job = threadIdx.x / width, part = threadIdx.x % width;
    const bool lists = job < smaller(batch, jobs - done);
    RowPart own = {};
    if (lists) describe(done + job, part, own);
    t.present[threadIdx.x] = own.other != nullptr;
    if (keeps_books()) t.count = 0;
    sync_shared();
    if (lists) {
      const u32 first = threadIdx.x - part;
      u32 count = 0, before = 0;
      for (u32 i = 0; i < width; i++) {
        count += t.present[first + i];
        before += i < part ? t.present[first + i] : 0;
      }
      if (own.other || (part == 0 && count == 0)) t.parts[first + before] = own;
      if (part == 0 && (count > 0 || kKeepsEmpty)) t.jobs[add_shared(&t.count, 1)] = {u16(first), u16(count)};
    }
    sync_shared();
    work();
    sync_block();
  }
}

// Loads the packs of each job's one row, kLoads a thread at once, and gives each to use(parts, count, unit, pack). All
// threads make the same calls, with a count of zero where they have no pack.
template <u32 kLoads, class Use>
DEVICE void read_rows(const RowJobs& t, u32 packs, Use use) {
  const Walk step(blockDim.x, packs);
  const u32 jobs = t.count;
  Walk reading(threadIdx.x, packs), writing = reading;
  for (u32 done = 0; done < jobs * packs; done += kLoads * blockDim.x) {
    Pack loaded[kLoads];
#pragma unroll
    for (u32 i = 0; i < kLoads; i++, reading.advance(step, packs)) {
      loaded[i] = {};
      if (reading.job < jobs)
        loaded[i] = load_pack_once(t.parts[t.jobs[reading.job].first].one + reading.unit * kPackBytes);
    }
#pragma unroll
    for (u32 i = 0; i < kLoads; i++, writing.advance(step, packs)) {
      if (done + i * blockDim.x >= jobs * packs) break;
      const auto job = t.jobs[writing.job < jobs ? writing.job : 0];
      use(&t.parts[job.first], writing.job < jobs ? job.count : 0, writing.unit, loaded[i]);
    }
  }
}

// Copies each job's one row to the others. Rows for the caller pass through the cache only once.
template <bool kForCaller>
DEVICE void spread_rows(const RowJobs& t, u32 bytes) {
  read_rows<7>(t, bytes / kPackBytes, [](const RowPart* parts, u32 count, u32 unit, Pack p) {
#pragma unroll 1
    for (u32 i = 0; i < count; i++) {
      char* to = parts[i].other + unit * kPackBytes;
      kForCaller ? store_pack_once(to, p) : store_pack(to, p);
    }
  });
}

// Copies the scales that follow each job's codes to those of the rows that its parts index.
DEVICE void spread_scales(const ExpertArgs& a, const RowJobs& t) {
  const u32 scales = a.hidden / kScaledLength;
  for (u32 i = threadIdx.x; i < t.count * scales; i += blockDim.x) {
    const auto job = t.jobs[i / scales];
    const u32 scale = load_unit<u32>(t.parts[job.first].one + a.hidden + i % scales * sizeof(float));
    for (u32 part = job.first; part < job.first + job.count; part++) {
      a.scales[u64(t.parts[part].index) * scales + i % scales] = as_float(scale);
    }
  }
}

#define FOR_TYPE(type, function, ...)                              \
  (type == kBFloat16  ? function<FloatSum<kBFloat16>>(__VA_ARGS__) \
   : type == kFloat16 ? function<FloatSum<kFloat16>>(__VA_ARGS__)  \
                      : function<FloatSum<kFloat32>>(__VA_ARGS__))

// Returns a pack's elements as 8-bit floats in the lower half, and then their scale. Every lane of the warp calls it,
// and neighbouring lanes hold the elements of one scale.
template <class Math>
DEVICE Pack encoded(const ExpertArgs& a, Pack p) {
  constexpr u32 kCount = kPackElements<Math>, kLanes = kScaledLength / kCount;
  const u32 type = a.row_type == kFloat8E4M3 ? kFloat8E4M3 : kFloat8E4M3FNUZ;
  const Math values = widened<Math>(p);
  u32 peak = largest_magnitude(values);
#pragma unroll
  for (u32 mask = 1; mask < kLanes; mask *= 2) peak = larger_magnitude(peak, shuffle_xor(peak, mask));
  const float unbounded = as_float(peak) / (type == kFloat8E4M3 ? 448.0f : 240.0f);
  const u32 scale = larger_magnitude(canonical(unbounded), as_bits(0x1p-126f));
  const float reciprocal = 1 / as_float(scale);
  u64 codes = 0;
#ifdef SHOAL_NARROWS_E4M3
  if (type == kFloat8E4M3) {
#pragma unroll
    for (u32 i = 0; i < kCount; i += 2) {
      codes |= u64(narrow_e4m3(values.sum[i] * reciprocal, values.sum[i + 1] * reciprocal)) << (8 * i);
    }
    return from_halves(codes, scale);
  }
#endif
#pragma unroll
  for (u32 i = 0; i < kCount; i++) codes |= u64(narrow_float8(values.sum[i] * reciprocal, type)) << (8 * i);
  return from_halves(codes, scale);
}

// Stores what encoded() made of a row's nth pack. So many lanes share a scale.
DEVICE void store_encoded(char* codes, float* scales, u32 nth, u32 lanes, Pack p) {
  if (lanes == kScaledLength / sizeof(u64)) {
    ((u64*)codes)[nth] = half_of(p, 0);
  } else {
    ((u32*)codes)[nth] = p.word[0];
  }
  if (nth % lanes == 0) scales[nth / lanes] = as_float(p.word[2]);
}

// As spread_rows, but the others get 8-bit floats and their scales.
template <class Math>
DEVICE void encode_rows(const ExpertArgs& a, const RowJobs& t) {
  read_rows<4>(t, a.row_bytes / kPackBytes, [&](const RowPart* parts, u32 count, u32 unit, Pack p) {
    p = encoded<Math>(a, p);
#pragma unroll 1
    for (u32 i = 0; i < count; i++) {
      store_encoded(parts[i].other, (float*)(parts[i].other + a.hidden), unit, kScaledLength / kPackElements<Math>, p);
    }
  });
}

template <class Math>
DEVICE void add_weighted(Math& total, Pack p, float weight) {
  const Math term = widened<Math>(p);
#pragma unroll
  for (u32 i = 0; i < kPackElements<Math>; i++) total.sum[i] += term.sum[i] * weight;
}

// Makes each job's one row the sum of the others times their weights, in order.
template <class Math>
DEVICE void add_rows(const RowJobs& t, u32 bytes) {
  constexpr u32 kLoads = 8;
  const u32 packs = bytes / kPackBytes;
  const Walk step(blockDim.x, packs);
  for (Walk at(threadIdx.x, packs); at.job < t.count; at.advance(step, packs)) {
    const auto job = t.jobs[at.job];
    Math total = widened<Math>({});
    for (u32 done = 0; done < job.count; done += kLoads) {
      const RowPart* parts = &t.parts[job.first + done];
      Pack loaded[kLoads];
#pragma unroll
      for (u32 i = 0; i < kLoads; i++) {
        loaded[i] = {};
        if (done + i < job.count) loaded[i] = load_pack_once(parts[i].other + at.unit * kPackBytes);
      }
#pragma unroll
      for (u32 i = 0; i < kLoads; i++) {
        if (done + i < job.count) add_weighted(total, loaded[i], parts[i].weight);
      }
    }
    store_pack(t.parts[job.first].one + at.unit * kPackBytes, total.finish_simply(0));
  }
}

// Stores the dot product of each job's two rows at its index, and multiplies the one row by its weight.
template <class Math>
DEVICE void weigh_rows(const ExpertArgs& a, const RowJobs& t) {
  constexpr u32 kLoads = 4;
  for (u32 done = 0; done < t.count; done += blockDim.x / kDotSums) {
    const u32 job = done + threadIdx.x / kDotSums, bytes = job < t.count ? a.row_bytes : 0;
    const RowPart& part = t.parts[t.jobs[job < t.count ? job : 0].first];
    float dot = 0;
    for (u32 first = threadIdx.x % kDotSums * kPackBytes; first < bytes; first += kLoads * kDotSums * kPackBytes) {
      Pack gradients[kLoads] = {}, outputs[kLoads] = {};
#pragma unroll
      for (u32 i = 0, at = first; i < kLoads; i++, at += kDotSums * kPackBytes) {
        if (at < bytes) gradients[i] = load_pack(part.one + at), outputs[i] = load_pack_once(part.other + at);
      }
#pragma unroll
      for (u32 i = 0, at = first; i < kLoads; i++, at += kDotSums * kPackBytes) {
        if (at >= bytes) continue;
        Math gradient = widened<Math>(gradients[i]), output = widened<Math>(outputs[i]);
#pragma unroll
        for (u32 j = 0; j < kPackElements<Math>; j++) {
          dot += gradient.sum[j] * output.sum[j];
          gradient.sum[j] *= part.weight;
        }
        store_pack(part.one + at, gradient.finish_simply(0));
      }
    }
#pragma unroll
    for (u32 mask = kDotSums / 2; mask > 0; mask /= 2) dot += as_float(shuffle_xor(as_bits(dot), mask));
    if (job < t.count && threadIdx.x % kDotSums == 0) a.dots[part.index] = as_float(canonical(dot));
  }
}
