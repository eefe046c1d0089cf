// The work of one task of a matrix product: a panel times some rows, by the kernel that suits them.
#pragma once

#include <span>

#include "linear/products.h"
#include "linear/tile.h"

namespace headrace {

// The tile of the product's first row and `count` panels, which are `step` apart from `panel` on.
Tile tile_of(const Product& product, int blocks, int panel, int count, int step, Scratch& scratch);

// Multiplies all the product's rows by the tile's one panel. Meanwhile it fetches the weights that come `next`.
// With kMatrixTiles, there may be kMostBandRows of them at most.
void multiply_panel(const Product& product, Tile tile, const RoundedRows& inputs, std::span<const uint8_t> next);

}  // namespace headrace
