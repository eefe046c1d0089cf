// Moves a part of a row, such as one head, whose length need not be a multiple of kLanes.
#pragma once

#include "simd/simd.h"

namespace headrace {

// Writes nothing past `size`, where another thread may be writing.
HEADRACE_INLINE void copy_span(const float* from, int size, float* to) {
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) store(to + i, load<F32>(from + i));
  if (i < size) std::memcpy(to + i, from + i, (size - i) * sizeof(float));
}

// Follows the span with zeros up to `padded`.
HEADRACE_INLINE void copy_padded(const float* from, int size, int padded, float* to) {
  copy_span(from, size, to);
  if (size < padded) std::memset(to + size, 0, (padded - size) * sizeof(float));
}

}  // namespace headrace
