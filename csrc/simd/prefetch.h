// Asks early for a part of a row that is probably in another core's cache.
#pragma once

#include "simd/simd.h"

namespace headrace {

// Unlike `prefetch`, it brings the lines into the nearest cache.
template <bool ToWrite, typename T>
HEADRACE_INLINE void prefetch_span(const T* span, int size) {
  for (int i = 0; i < size; i += kCacheLine / sizeof(T)) __builtin_prefetch(span + i, ToWrite);
  asm volatile("");  // as in `prefetch`
}

}  // namespace headrace
