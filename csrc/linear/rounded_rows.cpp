#include "linear/rounded_rows.h"

#include "linear/inputs.h"

namespace headrace {
namespace {

// Of two magnitudes. They are compared by their bits, so that NaN wins whichever comes first.
HEADRACE_INLINE F32 larger(F32 a, F32 b) { return (F32)((U32)a > (U32)b ? (U32)a : (U32)b); }

// The magnitude that maps to 127 in each of kLanes blocks, of which the first `count` exist.
template <typename Block>
HEADRACE_INLINE F32 ranges_of(const float* values, int count) {
  const auto ranges_by_lane = HEADRACE_LAMBDA(int block) {
    const float* from = values + std::min(block, count - 1) * Block::kSize;
    if constexpr (Block::kRotated) return squared_range<true>(from);
    F32 largest = abs(load<F32>(from));
    for (int i = kLanes; i < Block::kSize; i += kLanes) largest = larger(largest, abs(load<F32>(from + i)));
    return largest;
  };
  F32 ranges = reduce_each<kLanes>(ranges_by_lane, HEADRACE_LAMBDA(F32 a, F32 b) { return larger(a, b); });
  if constexpr (Block::kRotated) {
    for (int lane = 0; lane < kLanes; ++lane) ranges[lane] = std::sqrt(ranges[lane]);
  }
  return ranges;
}

template <typename Block>
HEADRACE_INLINE void round_block(const float* from, float gain, float scale, int zero, Block& block, int row) {
  InputFactors& factors = block.factors[row];
  U32 sums{};
  for (int i = 0; i < Block::kSize; i += kLanes) {
    const I32 rounded = round_to_int(load<F32>(from + i) * gain);
    sums += (U32)rounded;
    if constexpr (Block::kWide) {
      const I32 place = lane_indices() & 3;
      const I32 wide = (place & 1) != 0 ? (I32)((U32)rounded - ((U32)swap_lanes<1>(rounded) << 8)) : rounded;
      store_int16(block.codes[row] + i, ((place == 1) | (place == 2)) ? swap_lanes<3>(wide) : wide);
    } else {
      store_int8(block.codes[row] + i, rounded);
    }
  }
  factors.scale = scale;
  if constexpr (!Block::kRotated) factors.total = scale * static_cast<int32_t>(sum_lanes(sums)[0]);

  // What has been taken from each code when the vector kernels read it.
  const U32 taken = signed_bytes(Block::kType) >> (U32)(lane_indices() % 4 * 8) & 0x80;
  const U32 excess = sum_halves(sums * (taken - (Block::kRotated ? 128 : zero)));
  factors.correction = kHalfSums && !Block::kWide ? (excess[0] & 0xffff) | excess[2] << 16 : excess[0] + excess[2];
}

// Where one row's block goes.
template <typename Block>
struct Place {
  Block& block;
  int row;
};

// Rounds a run of blocks, each to place_of(its index).
// The scales of kLanes blocks are worked out together: alone, each would wait on a square root and a division.
template <typename Block, typename Places>
void round_blocks(const float* values, int blocks, int zero, Places place_of) {
  for (int first = 0; first < blocks; first += kLanes, values += kLanes * Block::kSize) {
    const int count = std::min(kLanes, blocks - first);
    if constexpr (std::is_same_v<Block, FloatBlock>) {
      for (int i = 0; i < count; ++i) {
        const auto [block, row] = place_of(first + i);
        std::copy_n(values + i * Block::kSize, Block::kSize, block.values[row]);
      }
    } else {
      const F32 ranges = ranges_of<Block>(values, count);
      const F32 gains = 127.0f / max(splat(kLeastRange), ranges);
      const F32 scales = ranges * (1.0f / 127);
      for (int i = 0; i < count; ++i) {
        const auto [block, row] = place_of(first + i);
        round_block(values + i * Block::kSize, gains[i], scales[i], zero, block, row);
      }
    }
  }
}

template <typename Block>
void copy_row(const Block& from, int from_row, Block& to, int to_row) {
  std::memcpy(to.codes[to_row], from.codes[from_row], sizeof to.codes[0]);
  to.factors[to_row] = from.factors[from_row];
}

void copy_row(const FloatBlock& from, int from_row, FloatBlock& to, int to_row) {
  std::memcpy(to.values[to_row], from.values[from_row], sizeof to.values[0]);
}

}  // namespace

bool same_input_form(const MatrixLayout& a, const MatrixLayout& b) {
  if (a.inputs != b.inputs) return false;
  if (a.is_float() && b.is_float()) return true;
  return a.code_type() == b.code_type() && a.block() == b.block() && a.zero == b.zero;
}

RoundedRows::RoundedRows(const MatrixLayout& layout, int slots, Scratch& memory) : layout_(layout) {
  with_block_type(layout, [&]<typename Block>(Block*) {
    blocks_ = layout.padded_inputs() / Block::kSize;
    data_ = memory.get<Block>(size_t(ceil_div(slots, kBundleRows)) * blocks_);
  });
}

void RoundedRows::write(int slot, const float* values, float* work) const {
  if (layout_.storage == Storage::kRotated8) {
    rotate(values, layout_.padded_inputs(), work);
    values = work;
  }
  with_block_type(layout_, [&]<typename Block>(Block*) {
    const auto place_of = [blocks = blocks_of<Block>(slot), row = slot % kBundleRows](int index) {
      return Place<Block>{blocks[index], row};
    };
    round_blocks<Block>(values, blocks_, layout_.zero, place_of);
  });
}

void RoundedRows::write_strip(int first_slot, int rows, int strip, float* values) const {
  if (layout_.storage == Storage::kRotated8) rotate(values, rows * kStripWidth, values);
  with_block_type(layout_, [&]<typename Block>(Block*) {
    constexpr unsigned kBlocks = kStripWidth / Block::kSize;  // of each row
    const auto place_of = [blocks = blocks_of<Block>(first_slot) + strip * kBlocks](int index) {
      return Place<Block>{blocks[index % kBlocks], int(index / kBlocks)};
    };
    round_blocks<Block>(values, rows * kBlocks, layout_.zero, place_of);
  });
}

void RoundedRows::copy(int from_slot, int to_slot) const {
  with_block_type(layout_, [&]<typename Block>(Block*) {
    const Block* from = blocks_of<Block>(from_slot);
    Block* to = blocks_of<Block>(to_slot);
    const int blocks = blocks_;
    for (int block = 0; block < blocks; ++block)
      copy_row(from[block], from_slot % kBundleRows, to[block], to_slot % kBundleRows);
  });
}

}  // namespace headrace
