#include "linear/panels.h"

#include "linear/matrix_tiles.h"
#include "linear/vector_tiles.h"

namespace headrace {

Tile tile_of(const Product& product, int blocks, int panel, int count, int step, Scratch& scratch) {
  const Matrix& matrix = *product.matrix;
  const MatrixLayout& layout = matrix.layout();
  const size_t weight_step = matrix.panel(step) - matrix.panel(0), output = panel * kPanelWidth;
  Tile tile{.blocks = blocks,
            .weights = matrix.weights(panel),
            .weight_step = weight_step,
            .table = matrix.code_table(),
            .scales = reinterpret_cast<const float*>(matrix.panel(panel)),
            .offsets = nullptr,
            .factor_step = weight_step / sizeof(float),
            .bias = product.bias ? product.bias + output : nullptr,
            .out = product.out + output,
            .out_step = size_t(step) * kPanelWidth,
            .out_stride = product.out_stride,
            .out_scale = product.scale,
            .accumulate = product.adds,
            .prefetcher = {matrix.weights(panel)}};
  if (layout.is_coded()) {
    tile.factor_step = blocks * kPanelWidth;
    float *scales = scratch.get<float>(2 * count * tile.factor_step), *offsets = scales + count * tile.factor_step;
    for (int i = 0; i < count; ++i) {
      matrix.expand_factor(false, panel + i * step, scales + i * tile.factor_step);
      if (layout.offset) matrix.expand_factor(true, panel + i * step, offsets + i * tile.factor_step);
    }
    tile.scales = scales;
    tile.offsets = offsets;
  }
  return tile;
}

void multiply_panel(const Product& product, Tile tile, const RoundedRows& inputs, std::span<const uint8_t> next) {
  const MatrixLayout& layout = product.matrix->layout();
  if (suits_tile_registers(layout, product.rows)) {
    tile.prefetcher = Prefetcher::over(next, tile.blocks * ceil_div(product.rows, kBundleRows));
    multiply_in_tile_registers(layout, tile, inputs, product.first_slot, product.rows);
  } else {
    tile.prefetcher = Prefetcher::over(next, tile.blocks * vector_tiles(product.rows));
    multiply_in_vectors(layout, tile, inputs, product.first_slot, product.rows);
  }
}

}  // namespace headrace
