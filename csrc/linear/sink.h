// Where an operation's rows go.
#pragma once

#include <algorithm>
#include <memory>

#include "runtime/memory.h"
#include "simd/simd.h"

namespace headrace {

struct RowSink {
  std::shared_ptr<Buffer> buffer;
  float scale = 1;
  bool adds = false;  // to what the buffer holds

  // `values` is padded as the buffer's rows are, and may be the row itself.
  void write(int row, const float* values) const {
    float* out = buffer->row(row);
    const int length = buffer->padded_width();
    const F32 gain = splat(scale);
    if (adds) {
      for (int i = 0; i < length; i += kLanes) store(out + i, load<F32>(values + i) * gain + load<F32>(out + i));
    } else {
      for (int i = 0; i < length; i += kLanes) store(out + i, load<F32>(values + i) * gain);
    }
    std::fill(out + buffer->width(), out + length, 0.0f);  // a row that is not finite must not spoil later ones
  }
};

}  // namespace headrace
