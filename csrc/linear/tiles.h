// The inner kernels of a matrix product: some rows by some panels, kTileRows pairs of them at most.
//
// Each output is a sum over blocks in ascending order, whatever the tile's shape, so a row's result does not depend on
// the rows beside it.
#pragma once

#include "linear/floats.h"
#include "linear/inputs.h"

namespace headrace {

// Fetches memory that will be needed later, a little for each block, so that reading overlaps arithmetic.
struct Prefetcher {
  const uint8_t* next;
  int fetches_per_block;  // at least one
  int step;               // a cache line at most

  HEADRACE_INLINE void advance() {
    prefetch(next);
    next += step;
    if (fetches_per_block == 1) [[likely]]
      return;  // as with many rows, where a loop would cost 4% of the time
    for (int fetch = 1; fetch < fetches_per_block; ++fetch, next += step) prefetch(next);
  }
};

// Pointers are to the tile's first output, and steps are from each of its panels to the next.
struct Tile {
  int blocks;
  const uint8_t* weights;
  size_t weight_step;
  const uint8_t* table;  // see Matrix::code_table
  const float* scales;   // [blocks][kPanelWidth]; for a rotated matrix, [kPanelWidth]
  const float* offsets;  // [blocks][kPanelWidth]
  size_t factor_step;
  const float* bias;  // or null
  float* out;
  size_t out_step, out_stride;
  float out_scale;
  bool accumulate;
  Prefetcher prefetcher;
};

// A tile's columns are its panels' vectors. This is where one starts, if the panels are `step` apart.
HEADRACE_INLINE size_t column_at(int column, size_t step, int lane_size = 1) {
  return column / kPanelVectors * step + column % kPanelVectors * kLanes * lane_size;
}

template <int Rows, int Columns, typename Body>
HEADRACE_INLINE void for_each_sum(Body&& body) {
  unroll<Rows>(HEADRACE_LAMBDA(auto r) { unroll<Columns>(HEADRACE_LAMBDA(auto c) { body(r, c); }); });
}

// Calls body(row, column, unpack(column)), unpacking one panel at a time so that it stays in registers.
template <int Rows, int Columns, typename Unpack, typename Body>
HEADRACE_INLINE void for_each_product(Unpack&& unpack, Body&& body) {
  unroll<Columns / kPanelVectors>(HEADRACE_LAMBDA(auto panel) {
    decltype(unpack(0)) weights[kPanelVectors];
    unroll<kPanelVectors>(HEADRACE_LAMBDA(auto v) { weights[v] = unpack(panel * kPanelVectors + v); });
    for_each_sum<Rows, kPanelVectors>(
        HEADRACE_LAMBDA(auto r, auto v) { body(r, panel * kPanelVectors + v, weights[v]); });
  });
}

template <int Rows, int Columns>
HEADRACE_INLINE void write_tile(const Tile tile, const F32 (&sums)[Rows][Columns]) {
  for_each_sum<Rows, Columns>(HEADRACE_LAMBDA(auto r, auto c) {
    float* out = tile.out + r * tile.out_stride + column_at(c, tile.out_step);
    F32 result = sums[r][c];
    if (tile.bias) result += load<F32>(tile.bias + column_at(c, tile.out_step));
    result *= tile.out_scale;
    if (tile.accumulate) result += load<F32>(out);
    store(out, result);
  });
}

template <int Rows, int Columns, Storage Type>
void multiply_floats(Tile& tile, const FloatBlock* inputs) {
  F32 sums[Rows][Columns];
  clear(sums);
  const uint8_t* weights = tile.weights;
  Prefetcher prefetcher = tile.prefetcher;
  for (int block = 0; block < tile.blocks; ++block, inputs += kTileRows) {
    prefetcher.advance();
    for (int k = 0; k < FloatBlock::kSize; ++k, weights += kPanelWidth * float_bytes(Type)) {
      for_each_product<Rows, Columns>(
          HEADRACE_LAMBDA(int c) {
            return load_floats(weights + column_at(c, tile.weight_step, float_bytes(Type)), Type);
          },
          HEADRACE_LAMBDA(int r, int c, F32 w) { sums[r][c] = fma(w, splat(inputs[r].values[k]), sums[r][c]); });
    }
  }
  tile.prefetcher = prefetcher;
  write_tile(tile, sums);
}

// What a quantised matrix has besides its codes and scales.
enum class Extra { kNothing, kOffsets, kTable };

template <Extra Has, typename Block>
constexpr int kStoredBits = Has == Extra::kTable ? 4 : Block::kBits;

// The codes that meet inputs 4 * Quad to 4 * Quad + 3 of a block, a byte each.
template <int Quad, Extra Has, typename Block>
HEADRACE_INLINE I32 load_codes(const uint8_t* weights, const uint8_t* table) {
  if constexpr (kStoredBits<Has, Block> == 8) return load<I32>(weights + Quad * kPanelWidth * 4);
  const I32 nibbles = (I32)(load<U32>(weights + Quad / 2 * kPanelWidth * 4) >> (Quad % 2 * 4) & 0x0f0f0f0f);
  if constexpr (Has != Extra::kTable) return nibbles;
  return (I32)((U32)look_up_bytes(load<I32>(table), nibbles) ^ signed_bytes(Block::kType));
}

// The exact dot products of one block of inputs with its weights, less their zero point; `end_bytes` is still to do.
template <Extra Has, int Rows, int Columns, typename Block>
HEADRACE_INLINE void dot_block(const Tile& tile, const uint8_t* weights, const Block* inputs,
                               I32 (&dots)[Rows][Columns]) {
  constexpr int kParts = Block::kWide ? 2 : 1;  // four codes meet this many words of inputs
  const size_t step = tile.weight_step;
  const uint8_t* table = tile.table;

  for_each_sum<Rows, Columns>(HEADRACE_LAMBDA(auto r, auto c) { dots[r][c] = splat(inputs[r].correction); });
  unroll<Block::kSize / 4 * kParts>(HEADRACE_LAMBDA(auto index) {
    constexpr int quad = index / kParts, part = index % kParts;
    for_each_product<Rows, Columns>(
        HEADRACE_LAMBDA(int c) {
          const I32 codes = load_codes<quad, Has, Block>(weights + column_at(c, step, 4), table);
          return (I32)((I16)codes >> (8 * part));
        },
        HEADRACE_LAMBDA(int r, int c, I32 w) {
          const I32 x = splat(load<int32_t>(reinterpret_cast<const uint8_t*>(inputs[r].codes) + index * 4));
          dots[r][c] = Block::kWide ? dot_pairs(dots[r][c], w, x) : dot_bytes(dots[r][c], w, x);
        });
  });
}

template <int Rows, int Columns, Extra Has, typename Block>
void multiply_quantized(Tile& tile, const Block* inputs) {
  F32 sums[Rows][Columns];
  clear(sums);
  const uint8_t* weights = tile.weights;
  Prefetcher prefetcher = tile.prefetcher;
  for (int block = 0; block < tile.blocks; ++block) {
    prefetcher.advance();
    I32 dots[Rows][Columns];
    dot_block<Has>(tile, weights, inputs, dots);
    for_each_sum<Rows, Columns>(HEADRACE_LAMBDA(auto r, auto c) {
      const size_t at = block * kPanelWidth + column_at(c, tile.factor_step);
      F32 scale = splat(inputs[r].scale);
      if constexpr (!Block::kRotated) scale *= load<F32>(tile.scales + at);
      sums[r][c] = fma(to_float(Block::kWide ? dots[r][c] : end_bytes(dots[r][c])), scale, sums[r][c]);
      if constexpr (Has == Extra::kOffsets) {
        sums[r][c] = fma(-load<F32>(tile.offsets + at), splat(inputs[r].total), sums[r][c]);
      }
    });
    weights += Block::kSize * kPanelWidth * kStoredBits<Has, Block> / 8;
    inputs += kTileRows;
  }
  if constexpr (Block::kRotated) {
    for_each_sum<Rows, Columns>(
        HEADRACE_LAMBDA(auto r, auto c) { sums[r][c] *= load<F32>(tile.scales + column_at(c, tile.factor_step)); });
  }
  tile.prefetcher = prefetcher;
  write_tile(tile, sums);
}

template <int Rows, int Panels, typename Block>
void multiply_tile(const MatrixLayout& layout, Tile& tile, const Block* inputs) {
  constexpr int kColumns = Panels * kPanelVectors;
  if constexpr (std::is_same_v<Block, FloatBlock>) {
    if (layout.storage == Storage::kFloat32) return multiply_floats<Rows, kColumns, Storage::kFloat32>(tile, inputs);
    if (layout.storage == Storage::kFloat16) return multiply_floats<Rows, kColumns, Storage::kFloat16>(tile, inputs);
    multiply_floats<Rows, kColumns, Storage::kBfloat16>(tile, inputs);
  } else {
    if constexpr (!Block::kRotated) {
      if (layout.offset) return multiply_quantized<Rows, kColumns, Extra::kOffsets>(tile, inputs);
      if (layout.table) return multiply_quantized<Rows, kColumns, Extra::kTable>(tile, inputs);
    }
    multiply_quantized<Rows, kColumns, Extra::kNothing>(tile, inputs);
  }
}

}  // namespace headrace
