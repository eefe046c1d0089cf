// The inner kernels of a matrix product: up to kTileRows rows by kTileVectors vectors of one panel.
//
// Each output is a sum over blocks in ascending order, whatever the tile's shape, so a row's result does not depend on
// the rows beside it.
#pragma once

#include "linear/floats.h"
#include "linear/inputs.h"

namespace headrace {

constexpr int kTileVectors = 2;
constexpr int kTileWidth = kTileVectors * kLanes;

// Fetches memory that will be needed later, a few lines for each block, so that reading overlaps arithmetic.
struct Prefetcher {
  const uint8_t* next;
  int lines_per_block;

  HEADRACE_INLINE void advance() {
    for (int line = 0; line < lines_per_block; ++line, next += kCacheLine) prefetch(next);
  }
};

// Pointers are to the tile's first output.
struct Tile {
  int blocks;
  const uint8_t* weights;
  const float* scales;   // [blocks][kPanelWidth]; for a rotated matrix, [kPanelWidth]
  const float* offsets;  // [blocks][kPanelWidth]
  const float* bias;     // or null
  float* out;
  size_t out_stride;
  bool accumulate;
  Prefetcher prefetcher;
};

template <int Rows, typename Body>
HEADRACE_INLINE void for_each_sum(Body&& body) {
  unroll<Rows>(HEADRACE_LAMBDA(auto r) { unroll<kTileVectors>(HEADRACE_LAMBDA(auto v) { body(r, v); }); });
}

template <int Rows>
HEADRACE_INLINE void write_tile(const Tile tile, const F32 (&sums)[Rows][kTileVectors]) {
  for_each_sum<Rows>(HEADRACE_LAMBDA(auto r, auto v) {
    float* out = tile.out + r * tile.out_stride + v * kLanes;
    F32 result = sums[r][v];
    if (tile.bias) result += load<F32>(tile.bias + v * kLanes);
    if (tile.accumulate) result += load<F32>(out);
    store(out, result);
  });
}

template <int Rows, Storage Type>
void multiply_floats(Tile& tile, const FloatBlock* inputs) {
  F32 sums[Rows][kTileVectors];
  clear(sums);
  const uint8_t* weights = tile.weights;
  Prefetcher prefetcher = tile.prefetcher;
  for (int block = 0; block < tile.blocks; ++block, inputs += kTileRows) {
    prefetcher.advance();
    for (int k = 0; k < FloatBlock::kSize; ++k, weights += kPanelWidth * float_bytes(Type)) {
      F32 w[kTileVectors];
      unroll<kTileVectors>(
          HEADRACE_LAMBDA(auto v) { w[v] = load_floats(weights + v * kLanes * float_bytes(Type), Type); });
      for_each_sum<Rows>(
          HEADRACE_LAMBDA(auto r, auto v) { sums[r][v] = fma(w[v], splat(inputs[r].values[k]), sums[r][v]); });
    }
  }
  tile.prefetcher = prefetcher;
  write_tile(tile, sums);
}

// The exact dot products of one block of inputs with its weights, less their zero point.
template <int Rows, typename Block>
HEADRACE_INLINE void dot_block(const uint8_t* weights, const Block* inputs, I32 (&dots)[Rows][kTileVectors]) {
  constexpr bool kNibbles = Block::kBits == 4;
  constexpr int kWords = Block::kSize * Block::kBits / 32;
  constexpr int kParts = kNibbles || Block::kWide ? 2 : 1;  // a word of weights meets this many words of inputs

  for_each_sum<Rows>(HEADRACE_LAMBDA(auto r, auto v) {
    dots[r][v] = kNibbles ? begin_nibbles(splat(inputs[r].correction)) : splat(inputs[r].correction);
  });
  // Unrolled, the longest body would not fit the share of the op cache that one of two hardware threads gets.
  constexpr int kUnrolled = kWords * kParts * Rows > 96 ? 1 : kWords;
#pragma GCC unroll 1
  for (int first = 0; first < kWords; first += kUnrolled) {
    unroll<kUnrolled * kParts>(HEADRACE_LAMBDA(auto step) {
      const int word = first + step / kParts, part = step % kParts;
      I32 w[kTileVectors];
      unroll<kTileVectors>(HEADRACE_LAMBDA(auto v) {
        const U32 codes = load<U32>(weights + (word * kPanelWidth + v * kLanes) * 4);
        w[v] = kNibbles ? (I32)(codes >> (4 * part) & 0x0f0f0f0f) : (I32)((I16)codes >> (8 * part));
      });
      for_each_sum<Rows>(HEADRACE_LAMBDA(auto r, auto v) {
        const I32 x =
            splat(load<int32_t>(reinterpret_cast<const uint8_t*>(inputs[r].codes) + (word * kParts + part) * 4));
        if constexpr (kNibbles)
          dots[r][v] = dot_nibbles(dots[r][v], w[v], x);
        else if constexpr (Block::kWide)
          dots[r][v] = dot_pairs(dots[r][v], w[v], x);
        else
          dots[r][v] = dot_bytes(dots[r][v], w[v], x);
      });
    });
  }
  if constexpr (kNibbles) {
    for_each_sum<Rows>(
        HEADRACE_LAMBDA(auto r, auto v) { dots[r][v] = end_nibbles(dots[r][v], splat(inputs[r].correction)); });
  }
}

template <int Rows, bool HasOffsets, typename Block>
void multiply_quantized(Tile& tile, const Block* inputs) {
  constexpr bool kRotated = Block::kSize == kRotation;
  F32 sums[Rows][kTileVectors];
  clear(sums);
  const uint8_t* weights = tile.weights;
  Prefetcher prefetcher = tile.prefetcher;
  for (int block = 0; block < tile.blocks; ++block) {
    prefetcher.advance();
    I32 dots[Rows][kTileVectors];
    dot_block(weights, inputs, dots);
    for_each_sum<Rows>(HEADRACE_LAMBDA(auto r, auto v) {
      const int at = block * kPanelWidth + v * kLanes;
      F32 scale = splat(inputs[r].scale);
      if constexpr (!kRotated) scale *= load<F32>(tile.scales + at);
      sums[r][v] = fma(to_float(dots[r][v]), scale, sums[r][v]);
      if constexpr (HasOffsets) sums[r][v] = fma(-load<F32>(tile.offsets + at), splat(inputs[r].total), sums[r][v]);
    });
    weights += Block::kSize * kPanelWidth * Block::kBits / 8;
    inputs += kTileRows;
  }
  if constexpr (kRotated) {
    for_each_sum<Rows>(HEADRACE_LAMBDA(auto r, auto v) { sums[r][v] *= load<F32>(tile.scales + v * kLanes); });
  }
  tile.prefetcher = prefetcher;
  write_tile(tile, sums);
}

template <int Rows, typename Block>
void multiply_tile(const MatrixLayout& layout, Tile& tile, const Block* inputs) {
  if constexpr (std::is_same_v<Block, FloatBlock>) {
    if (layout.storage == Storage::kFloat32) return multiply_floats<Rows, Storage::kFloat32>(tile, inputs);
    if (layout.storage == Storage::kFloat16) return multiply_floats<Rows, Storage::kFloat16>(tile, inputs);
    multiply_floats<Rows, Storage::kBfloat16>(tile, inputs);
  } else {
    if constexpr (Block::kSize != kRotation) {
      if (layout.offset) return multiply_quantized<Rows, true>(tile, inputs);
    }
    multiply_quantized<Rows, false>(tile, inputs);
  }
}

}  // namespace headrace
