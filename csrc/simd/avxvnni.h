// AVX2 with AVX-VNNI, as in laptops and desktops that lack AVX-512. simd.h says what each name must do.
#pragma once

#include "simd/avx.h"

namespace headrace {

constexpr bool kSignedCodes = false, kHalfSums = false;

// In assembly because GCC copies the accumulator around each of these intrinsics. Without the prefix, the assembler
// would choose the encoding of AVX-512.
HEADRACE_INLINE I32 dot_pairs(I32 sum, I32 a, I32 b) {
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

HEADRACE_INLINE I32 dot_bytes(I32 sum, I32 codes, I32 inputs) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(inputs));
  return sum;
}

HEADRACE_INLINE I32 end_bytes(I32 sum) { return sum; }

}  // namespace headrace
