#include "linear/matrix_tiles.h"

#include "linear/products.h"
#include "simd/prefetch.h"

namespace headrace {
namespace {

constexpr int kHalfBundle = kBundleRows / 2;
constexpr int kQuadBytes = 4 * kPanelWidth;  // a panel's codes for four inputs

using Dots = I32[kBundleRows][kPanelVectors];
using Sums = F32[kPanelVectors];

// Hands out a panel's blocks as signed bytes. Those of 4 bits are unpacked one block ahead of their use.
template <Extra Has, typename Block>
class SignedWeights {
 public:
  HEADRACE_INLINE SignedWeights(const Tile& tile, int zero) : tile_(tile), zero_(zero) { prepare(0); }

  HEADRACE_INLINE const uint8_t* block(int index) const { return kIsPacked ? unpacked_[index % 2] : stored(index); }

  HEADRACE_INLINE void prepare(int index) {
    if (!kIsPacked || index >= tile_.blocks) return;
    const uint8_t *from = stored(index), *table = tile_.table;
    const Bytes zeros = Bytes{} + static_cast<uint8_t>(zero_);
    HEADRACE_UNROLLED
    for (int i = 0; i < Block::kSize / 4 * kPanelVectors; ++i) {
      const I32 codes = load_codes<Has, Block>(from + i % kPanelVectors * sizeof(I32), i / kPanelVectors, table);
      store(unpacked_[index % 2] + i * sizeof(I32), (Bytes)codes - zeros);
    }
  }

 private:
  using Bytes = uint8_t __attribute__((vector_size(sizeof(I32))));
  static constexpr bool kIsPacked = kStoredBits<Has, Block> == 4;

  const uint8_t* stored(int index) const { return tile_.weights + index * kBlockWeightBytes<Has, Block>; }

  const Tile& tile_;
  int zero_;
  alignas(kCacheLine) uint8_t unpacked_[2][Block::kSize * kPanelWidth];
};

// Takes the rows that are to be written away from the cores that read them last, two in each turn.
struct OutputPrefetcher {
  const float* next;
  size_t stride;
  int rows_left;

  HEADRACE_INLINE void advance() {
    if (rows_left <= 0) return;
    unroll<2 * kPanelVectors>(HEADRACE_LAMBDA(int i) {
      prefetch_span<true>(next + i / kPanelVectors * stride + i % kPanelVectors * kLanes, kLanes);
    });
    next += 2 * stride;
    rows_left -= 2;
  }
};

// A turn multiplies one block of one bundle.
template <typename Block>
struct Turn {
  const Block* inputs;
  Sums* sums;  // of the bundle's first row
  int block;
};

// Adds a turn's integers to the sums, for half of its bundle from row `first` on. No row at `end` or later exists.
template <Extra Has, typename Block>
HEADRACE_INLINE void add_half(const Tile& tile, Turn<Block> turn, const Dots& dots, int first, const Sums* end) {
  WeightFactors weights[kPanelVectors];
  unroll<kPanelVectors>(HEADRACE_LAMBDA(int c) { weights[c] = weight_factors<Has, Block>(tile, turn.block, c); });
  const auto add_row = HEADRACE_LAMBDA(int r) {
    const InputFactors input = turn.inputs->factors[r];
    unroll<kPanelVectors>(HEADRACE_LAMBDA(int c) {
      turn.sums[r][c] = add_block<Has, Block>(turn.sums[r][c], dots[r][c], input, weights[c]);
    });
  };
  if (turn.sums + first + kHalfBundle <= end) [[likely]] {
    HEADRACE_UNROLLED
    for (int r = 0; r < kHalfBundle; ++r) add_row(first + r);
  } else {
    for (int r = first; turn.sums + r < end; ++r) add_row(r);
  }
}

template <int Value>
constexpr std::integral_constant<int, Value> kConstant;

// The weights of a block stay in their registers while all bundles go by. Each block has scales of its own, so every
// turn's integers must come out of the registers to be added up as floats.
//
// That is a pipeline: one turn is multiplied while the one before it is stored and the one before that is added. Even
// and odd turns have their own registers and buffers. The stages alternate finely, because a core whose other hardware
// thread is busy stalls on tile operations that follow each other.
template <Extra Has, typename Block>
[[gnu::noinline]] void sum_blocks(const Tile tile, int zero, const Block* inputs, int rows, Sums* sums) {
  const int blocks = tile.blocks;
  const Sums* end = sums + rows;
  Prefetcher prefetcher = tile.prefetcher;
  SignedWeights<Has, Block> weights(tile, zero);
  OutputPrefetcher outputs{tile.out, tile.out_stride, rows};
  Dots dots[2];
  const Turn<Block> idle{inputs, sums + rows, 0};
  Turn<Block> next{inputs, sums, 0}, multiplied = idle, stored = idle, added;

  const auto load_inputs = HEADRACE_LAMBDA(auto side) {
    stream_tile<kLeftTile + side>(next.inputs->codes, Block::kSize);
  };
  const auto load_weights = HEADRACE_LAMBDA(auto column) {
    stream_tile<kRightTile + column>(weights.block(next.block) + column * kTileBytes, kQuadBytes);
    if (column == 1) weights.prepare(next.block + 1);
  };
  const auto multiply = HEADRACE_LAMBDA(auto side, auto column) {
    clear_tile<kSumTile + 2 * side + column>();
    dot_tiles<kSumTile + 2 * side + column, kLeftTile + side, kRightTile + column>();
  };
  const auto store_dots = HEADRACE_LAMBDA(auto side, auto column) {
    store_tile<kSumTile + 2 * side + column>(&dots[side][0][column], sizeof(Sums));
  };
  // Returns whether there is another.
  const auto take_turn = HEADRACE_LAMBDA(auto side) {
    constexpr auto other = kConstant<1 - side>;
    added = stored;
    stored = multiplied;
    multiplied = next;
    next = {next.inputs + blocks, next.sums + kBundleRows, next.block};
    const bool ends_block = next.sums >= end;
    if (ends_block) next = {inputs + next.block + 1, sums, next.block + 1};
    const bool has_next = next.block < blocks;

    multiply(side, kConstant<0>);
    store_dots(other, kConstant<0>);
    if (has_next) load_inputs(other);
    add_half<Has>(tile, added, dots[side], 0, end);
    multiply(side, kConstant<1>);
    store_dots(other, kConstant<1>);
    if (ends_block && has_next) load_weights(kConstant<0>);
    add_half<Has>(tile, added, dots[side], kHalfBundle, end);
    if (ends_block && has_next) load_weights(kConstant<1>);
    prefetcher.advance();
    outputs.advance();
    if (!has_next) unroll<2>(HEADRACE_LAMBDA(auto column) { store_dots(side, column); });
    return has_next;
  };

  load_inputs(kConstant<0>);
  unroll<2>(load_weights);
  while (take_turn(kConstant<0>) && take_turn(kConstant<1>)) {
  }

  // The last two turns are still to be added.
  const int last_side = (blocks * ceil_div(rows, kBundleRows) - 1) % 2;
#pragma GCC unroll 1
  for (int half = 0; half < 4; ++half) {
    const bool is_last = half >= 2;
    add_half<Has>(tile, is_last ? multiplied : stored, dots[is_last ? last_side : 1 - last_side],
                  half % 2 * kHalfBundle, end);
  }
}

template <Extra Has, typename Block>
void multiply_rows(const Tile tile, int zero, const Block* inputs, int rows) {
  static_assert(kPanelVectors == 2 && sizeof(Block) % kCacheLine == 0);
  shape_tiles<Block::kSize>();
  Sums sums[kMostBandRows];
  std::memset(sums, 0, rows * sizeof(Sums));
  sum_blocks<Has>(tile, zero, inputs, rows, sums);
  for (int r = 0; r < rows; ++r) {
    unroll<kPanelVectors>(HEADRACE_LAMBDA(int c) { write_sum<Block>(tile, r, c, sums[r][c]); });
  }
}

}  // namespace

bool suits_tile_registers(const MatrixLayout& layout, int rows) {
  // With smaller blocks, adding up the floats takes nearly all the time. Other zero points would need correcting.
  const bool is_signed = layout.bits() == 4 || layout.zero == 128;
  return kMatrixTiles && !layout.is_float() && layout.block() >= 32 && is_signed && rows > kVectorRows;
}

void multiply_in_tile_registers(const MatrixLayout& layout, Tile tile, const RoundedRows& inputs, int first_slot,
                                int rows) {
  with_block_type(layout, [&]<typename Block>(Block*) {
    if constexpr (kMatrixTiles && !std::is_same_v<Block, FloatBlock> && Block::kSize >= 32) {
      with_extra<Block>(
          layout, [&](auto has) { multiply_rows<has>(tile, layout.zero, inputs.blocks_of<Block>(first_slot), rows); });
    }
  });
}

}  // namespace headrace
