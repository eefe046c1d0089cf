// The inputs of one job of products, in the form that their kernel reads.
#pragma once

#include "linear/matrix.h"
#include "simd/rows.h"
#include "simd/tile_registers.h"

namespace headrace {

constexpr int kVectorRows = 6;                                         // that vector registers can multiply at once
constexpr int kBundleRows = kMatrixTiles ? kTileHeight : kVectorRows;  // whose inputs are kept together
constexpr int kStripWidth = kRotation;  // the fewest inputs that can be rounded apart from the rest of their row

// Whether one rounding of the input serves both matrices.
bool same_input_form(const MatrixLayout& a, const MatrixLayout& b);

// Each row has a numbered slot. The memory is [bundles][blocks]; see inputs.h.
class RoundedRows {
 public:
  RoundedRows(const MatrixLayout& layout, int slots, Scratch& memory);

  // `values` is [padded inputs], and `work` has room for as many. They may be the same.
  void write(int slot, const float* values, float* work) const;
  // One strip of a bundle's first rows. `values` is [rows][kStripWidth], and is used up.
  void write_strip(int first_slot, int rows, int strip, float* values) const;
  void copy(int from_slot, int to_slot) const;

  const MatrixLayout& layout() const { return layout_; }
  int blocks() const { return blocks_; }  // of one row

  // Those of the bundle that the slot is in.
  template <typename Block>
  Block* blocks_of(int slot) const {
    return static_cast<Block*>(data_) + size_t(slot / kBundleRows) * blocks_;
  }

 private:
  const MatrixLayout& layout_;
  int blocks_;
  void* data_;
};

}  // namespace headrace
