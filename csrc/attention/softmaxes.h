// What a query has gathered from the positions that it has seen so far. Scores are in bits: a weight is 2 to the score.
#pragma once

#include <algorithm>
#include <cmath>

#include "runtime/common.h"
#include "simd/simd.h"

namespace headrace {

constexpr float kUnseen = -1e30f;       // a score below all others
constexpr float kWeightBits = 11.999f;  // a peak's weight; kBlockSize * 2^this * kValueRange fits in 31 bits

// The running softmaxes of some queries. The methods that take no count are about the first.
struct Softmaxes {
  int width;
  float* peaks;  // each one's highest score,
  float* sums;   // and its stride() sums, of weighted values and then (lane by lane) of weights, relative to that

  static size_t floats(int width, int count) { return round_up(size_t(count) * (width + kLanes + 1), 16); }
  static Softmaxes in(float* memory, int width, int count) {
    return {width, memory + size_t(count) * (width + kLanes), memory};
  }

  int stride() const { return width + kLanes; }
  Softmaxes from(int query) const { return {width, peaks + query, sums + size_t(query) * stride()}; }

  void reset(int count) const {
    std::fill_n(peaks, count, kUnseen);
    std::fill_n(sums, count * stride(), 0.0f);
  }

  void merge(const Softmaxes& later) const {
    const F32 peak = max(splat(*peaks), splat(*later.peaks));
    const F32 keep = exp2(*peaks - peak);
    const F32 gain = exp2(*later.peaks - peak);
    for (int i = 0; i < stride(); i += kLanes) {
      store(sums + i, fma(load<F32>(later.sums + i), gain, load<F32>(sums + i) * keep));
    }
    *peaks = peak[0];
  }

  float weight() const { return sum_lanes(load<F32>(sums + width))[0]; }
  float weight_of(float score) const { return std::exp2(score - *peaks + kWeightBits); }
};

}  // namespace headrace
