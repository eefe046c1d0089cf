// The inner kernel that works in AMX's tile registers. It gives the same bits as those in vectors.
#pragma once

#include "linear/tile.h"

namespace headrace {

// Whether it can multiply so many rows by this matrix, and faster than vectors do.
bool suits_tile_registers(const MatrixLayout& layout, int rows);

// A band of rows at most, by one panel. The prefetcher gets a turn for each bundle and block.
void multiply_in_tile_registers(const MatrixLayout& layout, Tile tile, const RoundedRows& inputs, int first_slot,
                                int rows);

}  // namespace headrace
