// The vector operations that the kernels are written in. The build names one instruction set's header, which has:
//
//   kRegisters                    how many vector registers there are
//   fma, max, round_to_int, any   lane by lane; `any` takes the result of a comparison
//   load_*, store_*               kLanes narrow values to or from 32-bit lanes; stored values must fit
//   dot_pairs(sum, a, b)          adds the products of each lane's two int16
//   dot_bytes(sum, codes, x)      adds the products of each lane's four codes and four int8
//   kSignedCodes                  whether it reads codes as int8, or else as uint8
//   kHalfSums                     whether it keeps two int16 sums in a lane, each of two neighbouring bytes' products.
//                                 Those two products together must fit; the sums wrap
//   look_up_bytes(table, i)       each byte of i, below 16, picks one of the 16 bytes that `table` repeats
//   end_bytes(sum)                its sums as int32
#pragma once

#include HEADRACE_SIMD_HEADER

#include <initializer_list>
#include <type_traits>
#include <utility>

namespace headrace {

constexpr int kCacheLine = 64;
constexpr float kLog2E = 1.44269504f;

HEADRACE_INLINE F32 to_float(I32 x) { return __builtin_convertvector(x, F32); }
HEADRACE_INLINE F32 min(F32 a, F32 b) { return a < b ? a : b; }
HEADRACE_INLINE F32 abs(F32 x) { return (F32)((I32)x & 0x7fffffff); }
HEADRACE_INLINE F32 load_bfloat16(const void* from) { return (F32)((U32)load_int16(from) << 16); }

HEADRACE_INLINE void prefetch(const void* address) {
  __builtin_prefetch(address, 0, 2);
  asm volatile("");  // or GCC takes a function that only prefetches to do nothing, and drops the calls to it
}

// Calls body(0) to body(N - 1) with compile-time constants, so that arrays of vectors stay in registers.
template <int N, typename Body>
HEADRACE_INLINE void unroll(Body&& body) {
  [&]<int... I>(std::integer_sequence<int, I...>)
      HEADRACE_FORCED { (body(std::integral_constant<int, I>{}), ...); }(std::make_integer_sequence<int, N>{});
}
#define HEADRACE_LAMBDA(...) [&](__VA_ARGS__) HEADRACE_FORCED

// Element by element: after `= {}`, GCC keeps an array in memory.
template <typename Vector, int Rows, int Columns>
HEADRACE_INLINE void clear(Vector (&tile)[Rows][Columns]) {
  unroll<Rows * Columns>(HEADRACE_LAMBDA(auto i) { tile[i / Columns][i % Columns] = Vector{}; });
}

// Calls body(n) with `count`, from 1 to Max, as a compile-time constant.
template <int Max, typename Body>
HEADRACE_INLINE void with_constant(int count, Body&& body) {
  if constexpr (Max > 1) {
    if (count < Max) return with_constant<Max - 1>(count, body);
  }
  body(std::integral_constant<int, Max>{});
}

HEADRACE_INLINE I32 lane_indices() {
  I32 indices{};
  for (int lane = 0; lane < kLanes; ++lane) indices[lane] = lane;
  return indices;
}

// Lane i takes the value of lane i ^ Distance.
template <int Distance, typename Vector>
HEADRACE_INLINE Vector swap_lanes(Vector x) {
  return [&]<int... I>(std::integer_sequence<int, I...>) HEADRACE_FORCED {
#ifdef __clang__
    return __builtin_shufflevector(x, x, (I ^ Distance)...);
#else
    return __builtin_shuffle(x, I32{(I ^ Distance)...});
#endif
  }(std::make_integer_sequence<int, kLanes>{});
}

// These two leave the result in every lane.
template <int Distance = kLanes / 2, typename Vector>
HEADRACE_INLINE Vector sum_lanes(Vector x) {
  if constexpr (Distance == 0)
    return x;
  else
    return sum_lanes<Distance / 2>(x + swap_lanes<Distance>(x));
}

template <int Distance = kLanes / 2>
HEADRACE_INLINE F32 max_lanes(F32 x) {
  if constexpr (Distance == 0)
    return x;
  else
    return max_lanes<Distance / 2>(max(x, swap_lanes<Distance>(x)));
}

// Lane i combines all the lanes of vector_of(i), for i below Count. The vectors share their shuffles: each step halves
// the lanes of two, and joins them in one.
template <int Count, int Distance = kLanes / 2, typename Vectors, typename Combine>
HEADRACE_INLINE F32 reduce_each(Vectors&& vector_of, Combine&& combine, int first = 0) {
  if constexpr (Distance == 0) {
    return vector_of(first);
  } else if constexpr (Count <= Distance) {
    const F32 all = reduce_each<Count, Distance / 2>(vector_of, combine, first);
    return combine(all, swap_lanes<Distance>(all));
  } else {
    const F32 lower = reduce_each<Distance, Distance / 2>(vector_of, combine, first);
    const F32 upper = reduce_each<Count - Distance, Distance / 2>(vector_of, combine, first + Distance);
    const I32 is_lower = (lane_indices() & Distance) == 0;
    return combine(is_lower ? lower : upper, swap_lanes<Distance>(is_lower ? upper : lower));
  }
}

// 2^x for x up to 127, within 3e-7 of it, and exactly 1 at 0. Below -125 it gives 2^-125.
// In place, and stage by stage: one vector's chain of operations is too long to keep the CPU busy.
template <int N>
HEADRACE_INLINE void exp2(F32 (&x)[N]) {
  F32 shifted[N], power[N];
  unroll<N>(HEADRACE_LAMBDA(auto v) {
    x[v] = max(splat(-125.0f), x[v]);
    shifted[v] = x[v] + 0x1.8p23f;  // rounds; the whole part is now in the low bits
  });
  unroll<N>(HEADRACE_LAMBDA(auto v) {
    x[v] -= shifted[v] - 0x1.8p23f;
    power[v] = splat(1.3264727e-3f);
  });
  for (float coefficient : {9.6715130e-3f, 5.5507336e-2f, 2.4022242e-1f, 6.9314698e-1f, 1.0f}) {
    unroll<N>(HEADRACE_LAMBDA(auto v) { power[v] = fma(power[v], x[v], splat(coefficient)); });
  }
  unroll<N>(HEADRACE_LAMBDA(auto v) { x[v] = (F32)((U32)power[v] + ((U32)shifted[v] << 23)); });
}

HEADRACE_INLINE F32 exp2(F32 x) {
  F32 one[] = {x};
  exp2(one);
  return one[0];
}

}  // namespace headrace
