// The inner kernels that work in vector registers.
#pragma once

#include "linear/tile.h"

namespace headrace {

// Up to this many rows wait on memory alone, and read several panels at once. AVX-512 leaves streams to the Prefetcher.
constexpr int kFewRows = kLanes < 16 ? 2 : 0;

// How many tiles the rows make. Each takes a turn of the prefetcher for each block.
constexpr int vector_tiles(int rows) {
  return rows / kBundleRows * ceil_div(kBundleRows, kVectorRows) + ceil_div(rows % kBundleRows, kVectorRows);
}

// Any number of rows, by one panel.
void multiply_in_vectors(const MatrixLayout& layout, Tile tile, const RoundedRows& inputs, int first_slot, int rows);

// kFewRows at most, by kVectorRows / rows panels.
void multiply_streams(const MatrixLayout& layout, Tile tile, const RoundedRows& inputs, int first_slot, int rows);

}  // namespace headrace
