// Plain C++ for any little-endian CPU. simd.h says what each name must do.
#pragma once

#define HEADRACE_VECTOR_BYTES 16
#include "simd/vector_types.h"

namespace headrace {

constexpr int kRegisters = 16;
constexpr bool kSignedCodes = false, kHalfSums = true;

using U8 = uint8_t __attribute__((vector_size(16)));
using U16 = uint16_t __attribute__((vector_size(16)));
using NarrowI16 = int16_t __attribute__((vector_size(8)));
using NarrowI8 = int8_t __attribute__((vector_size(4)));

HEADRACE_INLINE F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }
HEADRACE_INLINE F32 max(F32 a, F32 b) { return a > b ? a : b; }
HEADRACE_INLINE I32 round_to_int(F32 x) { return (I32)((U32)(x + 0x1.8p23f) - (U32)splat(0x1.8p23f)); }
HEADRACE_INLINE bool any(I32 mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

HEADRACE_INLINE I32 load_int16(const void* from) { return __builtin_convertvector(load<NarrowI16>(from), I32); }
HEADRACE_INLINE I32 load_int8(const void* from) { return __builtin_convertvector(load<NarrowI8>(from), I32); }
HEADRACE_INLINE void store_int16(void* to, I32 x) { store(to, __builtin_convertvector(x, NarrowI16)); }
HEADRACE_INLINE void store_int8(void* to, I32 x) { store(to, __builtin_convertvector(x, NarrowI8)); }

HEADRACE_INLINE F32 load_float16(const void* from) {
  const U32 half = (U32)load_int16(from), magnitude = (half & 0x7fff) << 13;
  const U32 finite = (U32)((F32)magnitude * 0x1p112f);  // moves the exponent's bias, for subnormals too
  return (F32)((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | (half & 0x80000000));
}

HEADRACE_INLINE I32 low_halves(I32 x) { return (I32)((U32)x << 16) >> 16; }

HEADRACE_INLINE I32 dot_pairs(I32 sum, I32 a, I32 b) {
  return (I32)((U32)sum + (U32)(low_halves(a) * low_halves(b)) + (U32)((a >> 16) * (b >> 16)));
}

HEADRACE_INLINE I32 dot_bytes(I32 sum, I32 codes, I32 inputs) {
  const U16 even = ((U16)codes & 0xff) * (U16)((I16)((U16)inputs << 8) >> 8);
  const U16 odd = ((U16)codes >> 8) * (U16)((I16)inputs >> 8);
  return (I32)((U16)sum + even + odd);
}

HEADRACE_INLINE I32 end_bytes(I32 sum) { return low_halves(sum) + (sum >> 16); }

// Inlined into every tile, its loop would take minutes to compile.
[[gnu::noinline]] inline I32 look_up_bytes(I32 table, I32 indices) {
  U8 found{};
  for (int i = 0; i < 4 * kLanes; ++i) found[i] = ((U8)table)[((U8)indices)[i]];
  return (I32)found;
}

}  // namespace headrace
