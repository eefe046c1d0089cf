// AVX2 with FMA and F16C. simd.h says what each name must do.
#pragma once

#include "simd/avx.h"

namespace headrace {

constexpr bool kSignedCodes = false, kHalfSums = true;

// In assembly because compilers regroup integer sums, and then run out of registers.
HEADRACE_INLINE I32 dot_pairs(I32 sum, I32 a, I32 b) {
  I32 products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
  return sum;
}

HEADRACE_INLINE I32 dot_bytes(I32 sum, I32 codes, I32 inputs) {
  I32 result, products;
  asm("vpmaddubsw %4, %3, %1\n\tvpaddw %1, %2, %0" : "=x"(result), "=&x"(products) : "x"(sum), "x"(codes), "x"(inputs));
  return result;
}

HEADRACE_INLINE I32 end_bytes(I32 sum) { return (I32)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)); }

}  // namespace headrace
