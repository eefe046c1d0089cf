// What the inner kernels of a matrix product share. Each multiplies some rows by some panels.
//
// Each output is a sum over blocks in ascending order, whatever the kernel and its shape, so a row's result does not
// depend on the rows beside it.
#pragma once

#include <span>

#include "linear/inputs.h"

// Before a short loop whose counter picks no register. It compiles many times faster than `unroll`.
#define HEADRACE_UNROLLED _Pragma("GCC unroll 16")

namespace headrace {

// Fetches memory that will be needed later, a little in each of a kernel's turns, so that reading overlaps arithmetic.
struct Prefetcher {
  // The CPUs that have AMX read faster with a stream in each of several pages. On Zen 5 one stream is fastest.
  static constexpr int kMostStreams = kMatrixTiles ? 12 : 1, kPageBytes = 4096;

  const uint8_t* next;
  int fetches_per_turn = 1;  // at least one
  int step = 0;              // a cache line at most
  int streams = 1;
  size_t stream_step = 0;

  static Prefetcher over(std::span<const uint8_t> memory, int turns) {
    const int streams = std::clamp<int>(memory.size() / kPageBytes, 1, kMostStreams);
    const size_t stream_bytes = ceil_div(memory.size(), streams);
    const int turn_bytes = std::max<int>(ceil_div(stream_bytes, turns), 1);
    const int fetches = ceil_div(turn_bytes, kCacheLine), step = ceil_div(turn_bytes, fetches);
    return {memory.data(), fetches, step, streams, stream_bytes};
  }

  HEADRACE_INLINE void advance() {
    fetch();
    if (fetches_per_turn == 1) [[likely]]
      return;  // as with many rows, where a loop would cost 4% of the time
    for (int done = 1; done < fetches_per_turn; ++done) fetch();
  }

  HEADRACE_INLINE void fetch() {
    prefetch(next);
    if constexpr (kMostStreams > 1) {
#pragma GCC unroll 1
      for (int stream = 1; stream < streams; ++stream) prefetch(next + stream * stream_step);
    }
    next += step;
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

template <typename Block>
HEADRACE_INLINE void write_sum(const Tile& tile, int row, int column, F32 sum) {
  if constexpr (Block::kRotated) sum *= load<F32>(tile.scales + column_at(column, tile.factor_step));
  float* out = tile.out + row * tile.out_stride + column_at(column, tile.out_step);
  if (tile.bias) sum += load<F32>(tile.bias + column_at(column, tile.out_step));
  sum *= tile.out_scale;
  if (tile.accumulate) sum += load<F32>(out);
  store(out, sum);
}

// What a quantised matrix has besides its codes and scales.
enum class Extra { kNothing, kOffsets, kTable };

template <Extra Has, typename Block>
constexpr int kStoredBits = Has == Extra::kTable ? 4 : Block::kBits;

// Calls body with the matrix's Extra as a compile-time constant.
template <typename Block, typename Body>
HEADRACE_INLINE void with_extra(const MatrixLayout& layout, Body&& body) {
  if constexpr (!Block::kRotated) {
    if (layout.offset) return body(std::integral_constant<Extra, Extra::kOffsets>{});
    if (layout.table) return body(std::integral_constant<Extra, Extra::kTable>{});
  }
  body(std::integral_constant<Extra, Extra::kNothing>{});
}

template <Extra Has, typename Block>
constexpr int kBlockWeightBytes = Block::kSize * kPanelWidth * kStoredBits<Has, Block> / 8;

// The codes that meet inputs 4 * quad to 4 * quad + 3 of a block, a byte each, as `dot_bytes` or `dot_pairs` reads
// them.
template <Extra Has, typename Block>
HEADRACE_INLINE I32 load_codes(const uint8_t* weights, int quad, const uint8_t* table) {
  if constexpr (kStoredBits<Has, Block> == 8) {
    constexpr uint32_t kFlips = stored_flips(Block::kType) ^ signed_bytes(Block::kType);
    return (I32)(load<U32>(weights + quad * kPanelWidth * 4) ^ kFlips);
  }
  const I32 nibbles = (I32)(load<U32>(weights + quad / 2 * kPanelWidth * 4) >> (quad % 2 * 4) & 0x0f0f0f0f);
  if constexpr (Has != Extra::kTable) return nibbles;
  return (I32)((U32)look_up_bytes(load<I32>(table), nibbles) ^ signed_bytes(Block::kType));
}

// What the weights of one block and column are multiplied by, and what is then taken from them.
struct WeightFactors {
  F32 scales, offsets;
};

template <Extra Has, typename Block>
HEADRACE_INLINE WeightFactors weight_factors(const Tile& tile, int block, int column) {
  const size_t at = block * kPanelWidth + column_at(column, tile.factor_step);
  return {Block::kRotated ? F32{} : load<F32>(tile.scales + at),
          Has == Extra::kOffsets ? load<F32>(tile.offsets + at) : F32{}};
}

// Adds one block's share to a sum. A rotated matrix's scales are left to the end.
template <Extra Has, typename Block>
HEADRACE_INLINE F32 add_block(F32 sum, I32 dots, const InputFactors& input, const WeightFactors& weights) {
  F32 scale = splat(input.scale);
  if constexpr (!Block::kRotated) scale *= weights.scales;
  sum = fma(to_float(dots), scale, sum);
  if constexpr (Has == Extra::kOffsets) sum = fma(-weights.offsets, splat(input.total), sum);
  return sum;
}

}  // namespace headrace
