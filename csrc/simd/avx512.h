// AVX-512 with VNNI. simd.h says what each name must do.
#pragma once

#include <immintrin.h>

#define HEADRACE_AVX512
#define HEADRACE_VECTOR_BYTES 64
#include "simd/vector_types.h"

namespace headrace {

constexpr int kRegisters = 32;
constexpr bool kSignedCodes = false, kHalfSums = false;

HEADRACE_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
HEADRACE_INLINE F32 max(F32 a, F32 b) { return _mm512_max_ps(a, b); }
HEADRACE_INLINE I32 round_to_int(F32 x) { return (I32)_mm512_cvtps_epi32(x); }
HEADRACE_INLINE bool any(I32 mask) { return _mm512_movepi32_mask((__m512i)mask); }

HEADRACE_INLINE F32 load_float16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
HEADRACE_INLINE I32 load_int16(const void* from) { return (I32)_mm512_cvtepi16_epi32(load<__m256i>(from)); }
HEADRACE_INLINE I32 load_int8(const void* from) { return (I32)_mm512_cvtepi8_epi32(load<__m128i>(from)); }
HEADRACE_INLINE void store_int16(void* to, I32 x) { store(to, _mm512_cvtepi32_epi16((__m512i)x)); }
HEADRACE_INLINE void store_int8(void* to, I32 x) { store(to, _mm512_cvtepi32_epi8((__m512i)x)); }

// In assembly because GCC copies the accumulator around each of these intrinsics.
HEADRACE_INLINE I32 dot_pairs(I32 sum, I32 a, I32 b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

HEADRACE_INLINE I32 dot_bytes(I32 sum, I32 codes, I32 inputs) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(inputs));
  return sum;
}

HEADRACE_INLINE I32 end_bytes(I32 sum) { return sum; }

HEADRACE_INLINE I32 look_up_bytes(I32 table, I32 indices) {
  return (I32)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}

}  // namespace headrace
