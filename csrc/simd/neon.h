// NEON with the dot-product extension. simd.h says what each name must do.
#pragma once

#include <arm_neon.h>

#define HEADRACE_VECTOR_BYTES 16
#include "simd/vector_types.h"

namespace headrace {

constexpr int kRegisters = 32;
constexpr bool kSignedCodes = true, kHalfSums = false;

HEADRACE_INLINE F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
HEADRACE_INLINE F32 max(F32 a, F32 b) { return vmaxq_f32(a, b); }
HEADRACE_INLINE I32 round_to_int(F32 x) { return vcvtnq_s32_f32(x); }
HEADRACE_INLINE bool any(I32 mask) { return vmaxvq_u32((uint32x4_t)mask); }

HEADRACE_INLINE F32 load_float16(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
HEADRACE_INLINE I32 load_int16(const void* from) { return vmovl_s16(load<int16x4_t>(from)); }
HEADRACE_INLINE I32 load_int8(const void* from) {
  return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(load<int32_t>(from)))));
}
HEADRACE_INLINE void store_int16(void* to, I32 x) { store(to, vmovn_s32(x)); }
HEADRACE_INLINE void store_int8(void* to, I32 x) {
  store(to, vget_lane_s32((int32x2_t)vmovn_s16(vcombine_s16(vmovn_s32(x), vmovn_s32(x))), 0));
}

// A tile uses each operand several times, and the compiler splits it into halves only once.
HEADRACE_INLINE I32 dot_pairs(I32 sum, I32 a, I32 b) {
  return vmlal_s16(vmlal_s16(sum, vmovn_s32(a), vmovn_s32(b)), vshrn_n_s32(a, 16), vshrn_n_s32(b, 16));
}

HEADRACE_INLINE I32 dot_bytes(I32 sum, I32 codes, I32 inputs) {
  return vdotq_s32(sum, (int8x16_t)codes, (int8x16_t)inputs);
}

HEADRACE_INLINE I32 end_bytes(I32 sum) { return sum; }

HEADRACE_INLINE I32 look_up_bytes(I32 table, I32 indices) {
  return (I32)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}

}  // namespace headrace
