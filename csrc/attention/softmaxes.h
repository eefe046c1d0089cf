// What a query has gathered from the positions that it has seen so far. Scores are in bits: a weight is 2 to the score.
#pragma once

#include <algorithm>
#include <cmath>

#include "runtime/common.h"
#include "simd/simd.h"

namespace headrace {

constexpr float kUnseen = -1e30f;    // a score below all others
constexpr float kPeakWeight = 4095;  // of a block's highest score; kBlockSize * this * kValueRange fits in 31 bits
constexpr float kHeadroom = 12;      // how far a score may pass a softmax's level before its sums are scaled down

// The running softmaxes of some queries. The methods that take no count are about the first.
struct Softmaxes {
  int width;
  float* levels;  // for each, a score near the highest that it has seen,
  float* sums;    // and its stride() sums, of weighted values and then (lane by lane) of weights, relative to that

  // A vector may be loaded from any of the levels.
  static size_t floats(int width, int count) { return size_t(count) * (width + 2 * kLanes); }
  static Softmaxes in(float* memory, int width, int count) { return {width, memory, memory + round_up(count, kLanes)}; }

  int stride() const { return width + kLanes; }
  Softmaxes from(int query) const { return {width, levels + query, sums + size_t(query) * stride()}; }

  void reset(int count) const {
    std::fill_n(levels, count, kUnseen);
    std::fill_n(sums, count * stride(), 0.0f);
  }

  HEADRACE_INLINE void add(int at, F32 terms, float gain) const {
    store(sums + at, fma(terms, splat(gain), load<F32>(sums + at)));
  }

  void raise_level(float level) const {
    if (*levels > kUnseen) {
      const F32 keep = exp2(splat(*levels - level));
      for (int i = 0; i < stride(); i += kLanes) store(sums + i, load<F32>(sums + i) * keep);
    }
    *levels = level;
  }

  void merge(const Softmaxes& later) const {
    if (*later.levels > *levels + kHeadroom) raise_level(*later.levels);
    const float gain = exp2(splat(*later.levels - *levels))[0];
    for (int i = 0; i < stride(); i += kLanes) add(i, load<F32>(later.sums + i), gain);
  }

  float weight() const { return sum_lanes(load<F32>(sums + width))[0]; }
  float weight_of(float score) const { return kPeakWeight * std::exp2(score - *levels); }
};

}  // namespace headrace
