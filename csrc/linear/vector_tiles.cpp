#include "linear/vector_tiles.h"

#include "linear/floats.h"

namespace headrace {
namespace {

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

template <typename Block, int Rows, int Columns>
HEADRACE_INLINE void write_tile(const Tile tile, const F32 (&sums)[Rows][Columns]) {
  for_each_sum<Rows, Columns>(HEADRACE_LAMBDA(int r, int c) { write_sum<Block>(tile, r, c, sums[r][c]); });
}

// The kernels multiply the rows of a bundle from `first` on.
template <int Rows, int Columns, Storage Type>
void multiply_floats(Tile& tile, const FloatBlock* inputs, int first) {
  F32 sums[Rows][Columns];
  clear(sums);
  const uint8_t* weights = tile.weights;
  Prefetcher prefetcher = tile.prefetcher;
  for (int block = 0; block < tile.blocks; ++block) {
    prefetcher.advance();
    const auto* values = inputs[block].values + first;
    for (int k = 0; k < FloatBlock::kSize; ++k, weights += kPanelWidth * float_bytes(Type)) {
      for_each_product<Rows, Columns>(
          HEADRACE_LAMBDA(int c) {
            return load_floats(weights + column_at(c, tile.weight_step, float_bytes(Type)), Type);
          },
          HEADRACE_LAMBDA(int r, int c, F32 w) { sums[r][c] = fma(w, splat(values[r][k]), sums[r][c]); });
    }
  }
  tile.prefetcher = prefetcher;
  write_tile<FloatBlock>(tile, sums);
}

// The exact dot products of one block of inputs with its weights, less their zero point; `end_bytes` is still to do.
template <Extra Has, int Rows, int Columns, typename Block>
HEADRACE_INLINE void dot_block(const Tile& tile, const uint8_t* weights, const Block& inputs, int first,
                               I32 (&dots)[Rows][Columns]) {
  constexpr int kParts = Block::kWide ? 2 : 1;  // four codes meet this many words of inputs
  const size_t step = tile.weight_step;
  const uint8_t* table = tile.table;
  const auto* codes = inputs.codes + first;
  const InputFactors* factors = inputs.factors + first;

  for_each_sum<Rows, Columns>(HEADRACE_LAMBDA(int r, int c) { dots[r][c] = splat(factors[r].correction); });
  HEADRACE_UNROLLED
  for (int word = 0; word < Block::kSize / 4 * kParts; ++word) {
    for_each_product<Rows, Columns>(
        HEADRACE_LAMBDA(int c) {
          const I32 quad = load_codes<Has, Block>(weights + column_at(c, step, 4), word / kParts, table);
          return (I32)((I16)quad >> (word % kParts * 8));
        },
        HEADRACE_LAMBDA(int r, int c, I32 w) {
          const I32 x = splat(load<int32_t>(reinterpret_cast<const uint8_t*>(codes[r]) + word * 4));
          dots[r][c] = Block::kWide ? dot_pairs(dots[r][c], w, x) : dot_bytes(dots[r][c], w, x);
        });
  }
}

template <int Rows, int Columns, Extra Has, typename Block>
void multiply_quantized(Tile& tile, const Block* inputs, int first) {
  F32 sums[Rows][Columns];
  clear(sums);
  const uint8_t* weights = tile.weights;
  Prefetcher prefetcher = tile.prefetcher;
  for (int block = 0; block < tile.blocks; ++block, ++inputs, weights += kBlockWeightBytes<Has, Block>) {
    prefetcher.advance();
    I32 dots[Rows][Columns];
    dot_block<Has>(tile, weights, *inputs, first, dots);
    const InputFactors* factors = inputs->factors + first;
    for_each_sum<Rows, Columns>(HEADRACE_LAMBDA(int r, int c) {
      const I32 dot = Block::kWide ? dots[r][c] : end_bytes(dots[r][c]);
      sums[r][c] = add_block<Has, Block>(sums[r][c], dot, factors[r], weight_factors<Has, Block>(tile, block, c));
    });
  }
  tile.prefetcher = prefetcher;
  write_tile<Block>(tile, sums);
}

template <int Rows, int Panels, typename Block>
void multiply_tile(const MatrixLayout& layout, Tile& tile, const Block* inputs, int slot) {
  constexpr int kColumns = Panels * kPanelVectors;
  const int first = kBundleRows == kVectorRows ? 0 : slot % kBundleRows;
  if constexpr (std::is_same_v<Block, FloatBlock>) {
    if (layout.storage == Storage::kFloat32)
      return multiply_floats<Rows, kColumns, Storage::kFloat32>(tile, inputs, first);
    if (layout.storage == Storage::kFloat16)
      return multiply_floats<Rows, kColumns, Storage::kFloat16>(tile, inputs, first);
    multiply_floats<Rows, kColumns, Storage::kBfloat16>(tile, inputs, first);
  } else {
    with_extra<Block>(layout, [&](auto has) { multiply_quantized<Rows, kColumns, has>(tile, inputs, first); });
  }
}

}  // namespace

void multiply_in_vectors(const MatrixLayout& layout, Tile tile, const RoundedRows& inputs, int first_slot, int rows) {
  with_block_type(layout, [&]<typename Block>(Block*) {
    for (int slot = first_slot, end = first_slot + rows; slot < end;) {
      const int count = std::min({kVectorRows, end - slot, kBundleRows - slot % kBundleRows});
      with_constant<kVectorRows>(
          count, [&](auto constant) { multiply_tile<constant, 1>(layout, tile, inputs.blocks_of<Block>(slot), slot); });
      slot += count;
      tile.out += count * tile.out_stride;
    }
  });
}

void multiply_streams(const MatrixLayout& layout, Tile tile, const RoundedRows& inputs, int first_slot, int rows) {
  with_block_type(layout, [&]<typename Block>(Block*) {
    unroll<kFewRows>([&](auto index) {
      constexpr int kRows = index + 1;
      if (rows == kRows)
        multiply_tile<kRows, kVectorRows / kRows>(layout, tile, inputs.blocks_of<Block>(first_slot), first_slot);
    });
  });
}

}  // namespace headrace
