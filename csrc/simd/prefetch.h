// Asks early for a part of a row that is probably in another core's cache.
#pragma once

#include "simd/simd.h"

namespace headrace {

// Unlike `prefetch`, it brings the lines into the nearest cache.
template <bool ToWrite, typename T>
HEADRACE_INLINE void prefetch_span(const T* span, int size) {
  for (int i = 0; i < size; i += kCacheLine / sizeof(T)) {
#ifdef __AVX2__  // the compiler's own would fetch a shared copy, which a write must then wait to own
    if constexpr (ToWrite) {
      asm volatile("prefetchw (%0)" : : "r"(span + i));
      continue;
    }
#endif
    __builtin_prefetch(span + i, ToWrite);
  }
  asm volatile("");  // as in `prefetch`
}

}  // namespace headrace
