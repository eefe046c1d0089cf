// Reading the float types that weights and scales are stored in.
#pragma once

#include "linear/matrix.h"
#include "simd/simd.h"

namespace headrace {

constexpr int float_bytes(Storage type) { return type == Storage::kFloat32 ? 4 : 2; }

HEADRACE_INLINE F32 load_floats(const void* from, Storage type) {
  return type == Storage::kFloat32   ? load<F32>(from)
         : type == Storage::kFloat16 ? load_float16(from)
                                     : load_bfloat16(from);
}

inline float load_one_float(const void* from, Storage type) {
  F32 lanes{};
  std::memcpy(&lanes, from, float_bytes(type));
  return load_floats(&lanes, type)[0];
}

}  // namespace headrace
