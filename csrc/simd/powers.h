// Powers of two for results that are rounded to 12 bits, at half the cost of exp2.
#pragma once

#include "simd/simd.h"

namespace headrace {

// x becomes gain * 2^x, within 8e-5 of it, for x from -126 to 0. Below -127 it becomes exactly 0.
// In place, and stage by stage: one vector's chain of operations is too long to keep the CPU busy.
template <int N>
HEADRACE_INLINE void rough_exp2(F32 (&x)[N], float gain) {
  F32 fraction[N], power[N];
  const auto raise_to_fraction = HEADRACE_LAMBDA(float cubic, std::initializer_list<float> lower) {
    unroll<N>(HEADRACE_LAMBDA(auto v) { power[v] = splat(gain * cubic); });
    for (float coefficient : lower) {
      unroll<N>(HEADRACE_LAMBDA(auto v) { power[v] = fma(power[v], fraction[v], splat(gain * coefficient)); });
    }
  };
#ifdef HEADRACE_AVX512
  // Reducing and scaling both take the whole part of x by rounding down.
  unroll<N>(HEADRACE_LAMBDA(auto v) { fraction[v] = _mm512_reduce_ps(x[v], _MM_FROUND_TO_NEG_INF); });
  raise_to_fraction(0.078024527f, {0.22606715f, 0.69583354f, 0.99992522f});
  unroll<N>(HEADRACE_LAMBDA(auto v) {
    const __mmask16 is_normal = _mm512_cmp_ps_mask(x[v], splat(-126.0f), _CMP_NLT_UQ);  // others take ten times as long
    x[v] = _mm512_maskz_scalef_ps(is_normal, power[v], x[v]);
  });
#else
  constexpr float kShift = 0x1.8p23f + 127;  // adding it rounds, and leaves the whole part's exponent in the low bits
  unroll<N>(HEADRACE_LAMBDA(auto v) {
    fraction[v] = max(splat(-127.0f), x[v]);
    x[v] = fraction[v] + kShift;
  });
  unroll<N>(HEADRACE_LAMBDA(auto v) { fraction[v] -= x[v] - kShift; });
  raise_to_fraction(0.055171672f, {0.24261112f, 0.69326098f, 0.99992807f});
  unroll<N>(HEADRACE_LAMBDA(auto v) { x[v] = power[v] * (F32)((U32)x[v] << 23); });
#endif
}

}  // namespace headrace
