// A block of inputs for each row of a bundle, in each of the forms that kernels read.
#pragma once

#include <algorithm>

#include "linear/rounded_rows.h"
#include "linear/rounding.h"

namespace headrace {

struct FloatBlock {
  static constexpr int kSize = kRotation;
  static constexpr bool kRotated = false;

  float values[kBundleRows][kSize];
};

struct InputFactors {
  float scale;
  int32_t correction;  // where a sum starts, so as to take away what the weights' zero point adds
  float total;         // of the rounded inputs, for the weights' offsets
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

  using Code = std::conditional_t<kWide, int16_t, int8_t>;

  Code codes[kBundleRows][Size];
  InputFactors factors[kBundleRows];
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
