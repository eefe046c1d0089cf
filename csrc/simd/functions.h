// The smooth functions that activations are made of, lane by lane. Each is within 1e-6 of the true one.
#pragma once

#include "simd/simd.h"

namespace headrace {

// value * sigmoid(x)
HEADRACE_INLINE F32 times_sigmoid(F32 value, F32 x) { return value / (1.0f + exp2(-max(splat(-120.0f), x * kLog2E))); }

HEADRACE_INLINE F32 sigmoid(F32 x) { return times_sigmoid(splat(1.0f), x); }
HEADRACE_INLINE F32 silu(F32 x) { return times_sigmoid(x, x); }
HEADRACE_INLINE F32 tanh(F32 x) { return times_sigmoid(splat(2.0f), x + x) - 1.0f; }

// x times the normal distribution's function at x, in place. The logarithm of that distribution's tail is a minimax
// polynomial, fitted up to 6, which keeps falling from there.
template <int N>
HEADRACE_INLINE void gelu(F32 (&x)[N]) {
  F32 tail[N];
  unroll<N>(HEADRACE_LAMBDA(auto v) { tail[v] = splat(-4.87620709e-4f); });
  for (float coefficient : {7.19434535e-3f, -5.21316156e-2f, -4.59620088e-1f, -1.15098226f, -1.00000513f}) {
    unroll<N>(HEADRACE_LAMBDA(auto v) { tail[v] = fma(tail[v], abs(x[v]), splat(coefficient)); });
  }
  exp2(tail);
  unroll<N>(HEADRACE_LAMBDA(auto v) { x[v] = fma(-abs(x[v]), tail[v], max(F32{}, x[v])); });
}

}  // namespace headrace
