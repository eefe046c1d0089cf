// What the instruction sets with 256-bit vectors share: all but their dot products.
#pragma once

#include <immintrin.h>

#define HEADRACE_VECTOR_BYTES 32
#include "simd/vector_types.h"

namespace headrace {

constexpr int kRegisters = 16;

HEADRACE_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
HEADRACE_INLINE F32 max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
HEADRACE_INLINE I32 round_to_int(F32 x) { return (I32)_mm256_cvtps_epi32(x); }
HEADRACE_INLINE bool any(I32 mask) { return _mm256_movemask_ps((__m256)mask); }

HEADRACE_INLINE F32 load_float16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
HEADRACE_INLINE I32 load_int16(const void* from) { return (I32)_mm256_cvtepi16_epi32(load<__m128i>(from)); }
HEADRACE_INLINE I32 load_int8(const void* from) { return (I32)_mm256_cvtepi8_epi32(_mm_loadu_si64(from)); }

HEADRACE_INLINE __m128i narrow(I32 x) {
  return _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
}
HEADRACE_INLINE void store_int16(void* to, I32 x) { store(to, narrow(x)); }
HEADRACE_INLINE void store_int8(void* to, I32 x) { _mm_storeu_si64(to, _mm_packs_epi16(narrow(x), narrow(x))); }

HEADRACE_INLINE I32 look_up_bytes(I32 table, I32 indices) {
  return (I32)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}

}  // namespace headrace
