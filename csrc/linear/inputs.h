// A block of one row's inputs, in each of the forms that kernels read.
#pragma once

#include <algorithm>

#include "linear/rounded_rows.h"
#include "linear/rounding.h"

namespace headrace {

struct FloatBlock {
  static constexpr int kSize = kRotation;

  float values[kSize];

  HEADRACE_INLINE void fill(const float* from, int) { std::memcpy(values, from, sizeof values); }
};

// Size inputs, rounded to 8 bits, for codes of that Type.
template <Storage Type, int Size>
struct QuantizedBlock {
  static constexpr Storage kType = Type;
  static constexpr int kSize = Size, kBits = Type == Storage::kCodes4 ? 4 : 8;
  static constexpr bool kRotated = Type == Storage::kRotated8;
  // Two codes are read as one int16, w = a + 256 b, and a x + b y = w x + b (y - 256 x) takes a single shift to unpack
  // them. Four inputs are then kept as x0, x2, y1 - 256 x0, y3 - 256 x2.
  static constexpr bool kWide = is_widened(Type);

  std::conditional_t<kWide, int16_t, int8_t> codes[Size];
  float scale;
  int32_t correction;  // where a sum starts, so as to take away what the weights' zero point adds
  float total;         // of the rounded inputs, for the weights' offsets

  HEADRACE_INLINE void fill(const float* from, int zero) {
    const float range = kRotated ? std::sqrt(max_lanes(squared_range<true>(from))[0]) : max_magnitude(from, Size);
    const float gain = 127 / std::max(range, kLeastRange);
    U32 sums{};
    for (int i = 0; i < Size; i += kLanes) {
      const I32 rounded = round_to_int(load<F32>(from + i) * gain);
      sums += (U32)rounded;
      if constexpr (kWide) {
        const I32 place = lane_indices() & 3;
        const I32 wide = (place & 1) != 0 ? (I32)((U32)rounded - ((U32)swap_lanes<1>(rounded) << 8)) : rounded;
        store_int16(codes + i, ((place == 1) | (place == 2)) ? swap_lanes<3>(wide) : wide);
      } else {
        store_int8(codes + i, rounded);
      }
    }
    scale = range * (1.0f / 127);
    if constexpr (!kRotated) total = scale * static_cast<int32_t>(sum_lanes(sums)[0]);

    const U32 taken = signed_bytes(Type) >> (U32)(lane_indices() % 4 * 8) & 0x80;  // from each code, as it is stored
    const U32 excess = sum_halves(sums * (taken - (kRotated ? 128 : zero)));
    correction = kHalfSums && !kWide ? (excess[0] & 0xffff) | excess[2] << 16 : excess[0] + excess[2];
  }
};

// Calls body with a null pointer to the kind of block that a matrix reads.
template <typename Body>
void with_block_type(const MatrixLayout& layout, Body&& body) {
  const bool bytes = layout.code_type() == Storage::kCodes8;
  if (layout.is_float()) return body(static_cast<FloatBlock*>(nullptr));
  if (!layout.is_coded()) return body(static_cast<QuantizedBlock<Storage::kRotated8, kRotatedBlock>*>(nullptr));
  if (bytes && layout.block() == 32) return body(static_cast<QuantizedBlock<Storage::kCodes8, 32>*>(nullptr));
  if (bytes) return body(static_cast<QuantizedBlock<Storage::kCodes8, 16>*>(nullptr));
  if (layout.block() == 32) return body(static_cast<QuantizedBlock<Storage::kCodes4, 32>*>(nullptr));
  return body(static_cast<QuantizedBlock<Storage::kCodes4, 16>*>(nullptr));
}

}  // namespace headrace
