// Stands in for simd/portable.h with the shape of AVX-512, lane by lane, so that any CPU can test the kernels in it.
#pragma once

#include <cmath>

#define HEADRACE_VECTOR_BYTES 64
#include "simd/vector_types.h"

namespace headrace {

constexpr int kRegisters = 32;
constexpr bool kSignedCodes = false, kHalfSums = false;

template <typename Vector, typename Lane>
[[gnu::noinline]] Vector by_lane(Lane value_of) {
  Vector result{};
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = value_of(lane);
  return result;
}

template <typename Narrow, typename Vector>
Vector widen(const void* from) {
  return by_lane<Vector>([&](int i) { return load<Narrow>(static_cast<const Narrow*>(from) + i); });
}

template <typename Narrow>
void narrow(void* to, I32 x) {
  for (int i = 0; i < kLanes; ++i) store(static_cast<Narrow*>(to) + i, static_cast<Narrow>(x[i]));
}

template <typename A, typename B>
I32 dot(I32 sum, I32 a, I32 b) {
  return by_lane<I32>([&](int i) {
    uint32_t total = sum[i];
    for (int shift = 0; shift < 32; shift += 8 * sizeof(A)) total += A(a[i] >> shift) * B(b[i] >> shift);
    return total;
  });
}

inline F32 fma(F32 a, F32 b, F32 c) {
  return by_lane<F32>([&](int i) { return std::fma(a[i], b[i], c[i]); });
}
inline F32 max(F32 a, F32 b) { return a > b ? a : b; }
inline I32 round_to_int(F32 x) {
  return by_lane<I32>([&](int i) { return std::lrint(x[i]); });
}
inline bool any(I32 mask) {
  for (int lane = 1; lane < kLanes; ++lane) mask[0] |= mask[lane];
  return mask[0];
}

inline F32 load_float16(const void* from) { return widen<_Float16, F32>(from); }
inline I32 load_int16(const void* from) { return widen<int16_t, I32>(from); }
inline I32 load_int8(const void* from) { return widen<int8_t, I32>(from); }
inline void store_int16(void* to, I32 x) { narrow<int16_t>(to, x); }
inline void store_int8(void* to, I32 x) { narrow<int8_t>(to, x); }

inline I32 dot_pairs(I32 sum, I32 a, I32 b) { return dot<int16_t, int16_t>(sum, a, b); }
inline I32 dot_bytes(I32 sum, I32 codes, I32 inputs) { return dot<uint8_t, int8_t>(sum, codes, inputs); }
inline I32 end_bytes(I32 sum) { return sum; }

inline I32 look_up_bytes(I32 table, I32 indices) {
  using U8 = uint8_t __attribute__((vector_size(64)));
  U8 found{};
  for (int i = 0; i < 4 * kLanes; ++i) found[i] = ((U8)table)[((U8)indices)[i]];
  return (I32)found;
}

}  // namespace headrace
