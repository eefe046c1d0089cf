// The rows that a matrix multiplies, in the form that its kernel reads: [tiles][blocks][kTileRows] blocks.
#pragma once

#include <algorithm>

#include "linear/matrix.h"
#include "simd/rows.h"

namespace headrace {

constexpr int kTileRows = 6;

struct FloatBlock {
  static constexpr int kSize = kRotation;

  float values[kSize];

  HEADRACE_INLINE void fill(const float* from, int) { std::memcpy(values, from, sizeof values); }
};

// Size inputs, rounded to 8 bits, for weights of Bits bits.
template <int Bits, int Size>
struct QuantizedBlock {
  static constexpr int kSize = Size, kBits = Bits;
  // Without a byte dot product, two codes are read as one int16, w = a + 256 b, and a x + b y = w x + b (y - 256 x)
  // takes a single shift to unpack them. Four inputs are then kept as int16: x0, x2, y1 - 256 x0, y3 - 256 x2.
  static constexpr bool kWide = Bits == 8 && !kHasByteDot;

  std::conditional_t<kWide, int16_t, int8_t> codes[Size];
  float scale;
  int32_t correction;  // what the weights' zero point adds to a dot product with `codes`
  float total;         // of the rounded inputs, for the weights' offsets

  HEADRACE_INLINE void fill(const float* from, int zero) {
    const float largest = max_magnitude(from, Size), gain = 127 / std::max(largest, 1e-30f);
    I32 sums{};
    for (int i = 0; i < Size; i += kLanes) {
      const I32 rounded = round_to_int(load<F32>(from + i) * gain);
      sums = (I32)((U32)sums + (U32)rounded);
      if constexpr (kWide) {
        const I32 place = lane_indices() & 3;
        const I32 wide = (place & 1) != 0 ? (I32)((U32)rounded - ((U32)swap_lanes<1>(rounded) << 8)) : rounded;
        store_int16(codes + i, ((place == 1) | (place == 2)) ? swap_lanes<3>(wide) : wide);
      } else {
        store_int8(codes + i, rounded);
      }
    }
    const int sum = static_cast<int16_t>(sum_lanes((U32)sums)[0]);           // fits, unless the inputs are not finite
    const U32 taken = kSignedBytes >> (U32)(lane_indices() % 4 * 8) & 0x80;  // from each code, as it is stored
    scale = largest * (1.0f / 127);
    correction = (Bits == 8 && kSignedBytes ? sum_lanes((U32)sums * taken)[0] : 0) - zero * sum;
    total = scale * sum;
  }
};

// Calls body with a null pointer to the kind of block that a matrix reads.
template <typename Body>
void with_block_type(const MatrixLayout& layout, Body&& body) {
  const bool bytes = layout.bits() == 8;
  if (layout.is_float()) return body(static_cast<FloatBlock*>(nullptr));
  if (!layout.is_coded()) return body(static_cast<QuantizedBlock<8, kRotation>*>(nullptr));
  if (bytes && layout.block() == 32) return body(static_cast<QuantizedBlock<8, 32>*>(nullptr));
  if (bytes) return body(static_cast<QuantizedBlock<8, 16>*>(nullptr));
  if (layout.block() == 32) return body(static_cast<QuantizedBlock<4, 32>*>(nullptr));
  return body(static_cast<QuantizedBlock<4, 16>*>(nullptr));
}

}  // namespace headrace
