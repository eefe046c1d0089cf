// How weights and inputs become bytes, so that `dot_bytes` is exact.
//
// With kHalfSums, 8-bit products could overflow in two ways, and the usual remedy of widening both sides to int16
// takes half as many instructions again. For the matrices that we quantise ourselves, the scales rule out both:
//   - Two neighbouring inputs never add up to more than 128, so their products with codes up to 255 fit.
//   - A half sum takes eight products. The eight weights' Euclidean length is at most kWeightLength, and the inputs'
//     kInputLength, so by Cauchy-Schwarz it fits too.
// Rotated values are close to normally distributed, so these bounds are barely tighter than the bound of 127.
#pragma once

#include "linear/matrix.h"
#include "simd/rows.h"

namespace headrace {

constexpr int kRotatedBlock = kHalfSums ? 16 : kRotation;  // inputs that share a scale
constexpr float kLeastRange = 1e-18f;                      // whose square is still a normal float
constexpr float kWeightLength = 188, kInputLength = 171;
static_assert((kWeightLength + 1.5f) * (kInputLength + 1.5f) < 32768);  // rounding adds sqrt(8) / 2 at most

// Whether both sides are widened to int16: a checkpoint's own 8-bit codes keep to no such bounds.
constexpr bool is_widened(Storage storage) { return kHalfSums && storage == Storage::kCodes8; }

// 0x80 in each byte of a word of codes that the vector kernels read as signed, which is as code - 128.
constexpr uint32_t signed_bytes(Storage storage) {
  return is_widened(storage) ? 0x80008000 : kSignedCodes && storage != Storage::kCodes4 ? 0x80808080 : 0;
}

// The same for the bytes as they are stored. Tile registers load them as they are, and want them signed.
constexpr uint32_t stored_flips(Storage storage) {
  return kMatrixTiles && storage != Storage::kCodes4 ? 0x80808080 : signed_bytes(storage);
}

// Adds up the lanes whose bytes meet in one half sum: those that agree in bit 1.
template <int Distance = kLanes / 2, typename Vector>
HEADRACE_INLINE Vector sum_halves(Vector x) {
  if constexpr (Distance == 2)
    return x + swap_lanes<1>(x);
  else
    return sum_halves<Distance / 2>(x + swap_lanes<Distance>(x));
}

// The square of the least magnitude that may map to 127, for kRotatedBlock rotated values, in some lane.
template <bool AreInputs>
HEADRACE_INLINE F32 squared_range(const float* values) {
  F32 range{}, lengths{};
  unroll<kRotatedBlock / kLanes>(HEADRACE_LAMBDA(auto v) {
    const F32 x = load<F32>(values + v * kLanes), pair = x + swap_lanes<1>(x);
    lengths += x * x;
    range = max(range, AreInputs && kHalfSums ? max(x * x, pair * pair) : x * x);
  });
  constexpr float kShare = 127 / (AreInputs ? kInputLength : kWeightLength);
  return kHalfSums ? max(range, sum_halves(lengths) * (kShare * kShare)) : range;
}

}  // namespace headrace
