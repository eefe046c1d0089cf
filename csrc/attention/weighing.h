// What lies between the two products of attention: a block's dot products become scores, and those integer weights.
#pragma once

#include <limits>

#include "attention/fold.h"
#include "simd/powers.h"

namespace headrace {

constexpr int kBlockVectors = kBlockSize / kLanes;

// Of one query.
using Scores = F32[kBlockVectors];
using Weights = int16_t[kBlockSize];

// Vector `v` of one of the arrays in a block's scales.
HEADRACE_INLINE F32 load_scales(const KvBlock& block, float (KvRecord::Scales::*array)[kPageSize], int v) {
  return load<F32>(block.records[v * kLanes / kPageSize].scales().*array + v * kLanes % kPageSize);
}

// For vector `v` of a block's positions. A score includes log2 of its value's scale, so that the weight it gives
// applies to the value's integers. With a cap, cap_scores adds that.
struct KeyFactors {
  HEADRACE_INLINE KeyFactors(const Queries& queries, const KvBlock& block, int v)
      : key_scales(load_scales(block, &KvRecord::Scales::key, v)),
        value_log2(queries.cap > 0 ? F32{} : load_scales(block, &KvRecord::Scales::value_log2, v)) {}

  HEADRACE_INLINE F32 score(I32 dots, float query_scale) const {
    return fma(to_float(dots) * key_scales, splat(query_scale), value_log2);
  }

  F32 key_scales, value_log2;
};

// Scores become cap * tanh(score / cap), plus log2 of their values' scales.
[[gnu::noinline]] inline void cap_scores(Scores& scores, const KvBlock& block, float cap) {
  const float to_exponent = 2 * kLog2E / cap;
  unroll<kBlockVectors / 4>(HEADRACE_LAMBDA(auto four) {
    F32 powers[4];
    unroll<4>(HEADRACE_LAMBDA(auto i) { powers[i] = min(splat(100.0f), scores[4 * four + i] * to_exponent); });
    exp2(powers);
    unroll<4>(HEADRACE_LAMBDA(auto i) {
      constexpr int v = 4 * four + i;
      const F32 value_log2 = load_scales(block, &KvRecord::Scales::value_log2, v);
      scores[v] = fma((powers[i] - 1.0f) / (powers[i] + 1.0f), splat(cap), value_log2);
    });
  });
}

// Only slots `first` to `last` keep their scores. The others may hold anything.
HEADRACE_INLINE void mask_scores(Scores& scores, int first, int last) {
  const F32 hidden = splat(-std::numeric_limits<float>::infinity());
  unroll<kBlockVectors>(HEADRACE_LAMBDA(auto v) {
    const I32 slots = lane_indices() + v * kLanes;
    scores[v] = (U32)(slots - first) <= unsigned(last - first) ? scores[v] : hidden;
  });
}

// Lane r has the highest score of row r, or 0 from `count` on.
template <int Rows>
HEADRACE_INLINE F32 peaks_of(const Scores* scores, int count) {
  const auto peaks_by_lane = HEADRACE_LAMBDA(int row) {
    if (row >= count) return F32{};
    F32 peaks = scores[row][0];
    unroll<kBlockVectors - 1>(HEADRACE_LAMBDA(auto v) { peaks = max(peaks, scores[row][v + 1]); });
    return peaks;
  };
  return reduce_each<Rows>(peaks_by_lane, HEADRACE_LAMBDA(F32 a, F32 b) { return max(a, b); });
}

// Readies the scores of `count` queries, at most Rows, and their softmaxes. `peaks` receives a vector of their highest
// scores, and `gains` one of what their weights count for in the softmaxes.
template <int Rows>
[[gnu::noinline]] void find_peaks(const Queries& queries, int count, const Softmaxes& softmaxes, const KvBlock& block,
                                  Scores* scores, float* peaks, float* gains) {
  static_assert(Rows <= kLanes);
  const I32 is_query = lane_indices() < count;
  if (queries.cap > 0) {
    for (int r = 0; r < count; ++r) cap_scores(scores[r], block, queries.cap);
  }
  const I32 lasts = (load<I32>(queries.positions) & is_query) - block.start;
  if (any(is_query & ((lasts < kBlockSize - 1) | (lasts >= queries.window)))) {
    for (int r = 0; r < count; ++r) mask_scores(scores[r], lasts[r] - queries.window + 1, lasts[r]);
  }

  const F32 highest = peaks_of<Rows>(scores, count);
  store(peaks, highest);
  F32 levels = is_query ? load<F32>(softmaxes.levels) : highest;
  const I32 is_raised = highest > levels + kHeadroom;
  if (any(is_raised)) {
    levels = is_raised ? highest : levels;
    for (int r = 0; r < count; ++r) {
      if (is_raised[r]) softmaxes.from(r).raise_level(peaks[r]);
    }
  }
  store(gains, exp2(highest - levels));
}

// Rounds the lanes of `first` and then of `second`, each of which must fit.
HEADRACE_INLINE I16 round_to_int16(F32 first, F32 second) {
  first += 0x1.8p23f;  // the whole part is now in the low bits
  second += 0x1.8p23f;
  return [&]<int... I>(std::integer_sequence<int, I...>) HEADRACE_FORCED {
#ifdef __clang__
    return __builtin_shufflevector((I16)first, (I16)second, (2 * I)...);
#else
    return __builtin_shuffle((I16)first, (I16)second, I16{(2 * I)...});
#endif
  }(std::make_integer_sequence<int, 2 * kLanes>{});
}

struct Weigher {
  HEADRACE_INLINE explicit Weigher(const KvBlock& block) {
    unroll<kBlockVectors>(
        HEADRACE_LAMBDA(auto v) { value_gains[v] = load_scales(block, &KvRecord::Scales::value_gain, v); });
  }

  // Turns one query's scores into weights relative to their peak, and adds those, without the values' scales, to the
  // softmax's sum of weights.
  HEADRACE_INLINE void weigh(const Scores& scores, float peak, float gain, const Softmaxes& softmax,
                             Weights& weights) const {
    F32 total{};
    unroll<kBlockVectors / 4>(HEADRACE_LAMBDA(auto four) {
      F32 powers[4];
      unroll<4>(HEADRACE_LAMBDA(auto i) { powers[i] = scores[4 * four + i] - peak; });
      rough_exp2(powers, kPeakWeight);
      unroll<4>(HEADRACE_LAMBDA(auto i) { total = fma(powers[i], value_gains[4 * four + i], total); });
      unroll<2>(HEADRACE_LAMBDA(auto i) {
        store(weights + (4 * four + 2 * i) * kLanes, round_to_int16(powers[2 * i], powers[2 * i + 1]));
      });
    });
    softmax.add(softmax.width, total, gain);
  }

  F32 value_gains[kBlockVectors];
};

}  // namespace headrace
