// One register as floats or integers. The compiler supplies arithmetic, comparisons, `?:` and lane indexing.
#pragma once

#include <cstdint>
#include <cstring>

// With a sanitiser's check at every access, the inlined tiles would take many minutes to compile.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define HEADRACE_FORCED
#else
#define HEADRACE_FORCED __attribute__((always_inline))
#endif
#define HEADRACE_INLINE HEADRACE_FORCED inline

namespace headrace {

using F32 = float __attribute__((vector_size(HEADRACE_VECTOR_BYTES)));
using I32 = int32_t __attribute__((vector_size(HEADRACE_VECTOR_BYTES)));
using U32 = uint32_t __attribute__((vector_size(HEADRACE_VECTOR_BYTES)));
using I16 = int16_t __attribute__((vector_size(HEADRACE_VECTOR_BYTES)));

constexpr int kLanes = HEADRACE_VECTOR_BYTES / 4;

// Whether there are also registers that hold a whole matrix.
#ifdef HEADRACE_MATRIX_TILES
constexpr bool kMatrixTiles = true;
#else
constexpr bool kMatrixTiles = false;
#endif

template <typename T>
HEADRACE_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
HEADRACE_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

HEADRACE_INLINE F32 splat(float x) { return x - F32{}; }
HEADRACE_INLINE I32 splat(int32_t x) { return x - I32{}; }

}  // namespace headrace
