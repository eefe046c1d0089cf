// Operations on one row of floats, whose length is a multiple of kLanes.
#pragma once

#include <cmath>

#include "simd/simd.h"

namespace headrace {

inline float sum_of_squares(const float* row, int length) {
  F32 sum{};
  for (int i = 0; i < length; i += kLanes) sum = fma(load<F32>(row + i), load<F32>(row + i), sum);
  return sum_lanes(sum)[0];
}

HEADRACE_INLINE float max_magnitude(const float* row, int length) {
  F32 largest = abs(load<F32>(row));
  for (int i = kLanes; i < length; i += kLanes) largest = max(largest, abs(load<F32>(row + i)));
  return max_lanes(largest)[0];
}

// `width` counts the row's real values; the rest of `length` is zeros.
inline void rms_norm(const float* row, const float* weight, float eps, int width, int length, float* out) {
  const float inverse = 1 / std::sqrt(sum_of_squares(row, length) / width + eps);
  for (int i = 0; i < length; i += kLanes) store(out + i, load<F32>(row + i) * inverse * load<F32>(weight + i));
}

constexpr int kRotation = 64;

// Multiplies each run of kRotation values by the normalised Hadamard matrix, which is its own inverse.
inline void rotate(const float* row, int length, float* out) {
  constexpr int kVectors = kRotation / kLanes;
  for (int start = 0; start < length; start += kRotation) {
    F32 x[kVectors];
    unroll<kVectors>(HEADRACE_LAMBDA(auto v) { x[v] = load<F32>(row + start + v * kLanes) * 0.125f; });
    unroll<6>(HEADRACE_LAMBDA(auto level) {
      constexpr int kDistance = 1 << level;
      unroll<kVectors>(HEADRACE_LAMBDA(auto v) {
        if constexpr (kDistance < kLanes) {
          const F32 signs = (lane_indices() & kDistance) != 0 ? splat(-1.0f) : splat(1.0f);
          x[v] = fma(x[v], signs, swap_lanes<kDistance>(x[v]));
        } else if constexpr ((v & kDistance / kLanes) == 0) {
          const F32 a = x[v], b = x[v + kDistance / kLanes];
          x[v] = a + b;
          x[v + kDistance / kLanes] = a - b;
        }
      });
    });
    unroll<kVectors>(HEADRACE_LAMBDA(auto v) { store(out + start + v * kLanes, x[v]); });
  }
}

}  // namespace headrace
