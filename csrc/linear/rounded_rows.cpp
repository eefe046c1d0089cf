#include "linear/rounded_rows.h"

#include "linear/inputs.h"

namespace headrace {

bool same_input_form(const MatrixLayout& a, const MatrixLayout& b) {
  if (a.inputs != b.inputs) return false;
  if (a.is_float() && b.is_float()) return true;
  return a.code_type() == b.code_type() && a.block() == b.block() && a.zero == b.zero;
}

RoundedRows::RoundedRows(const MatrixLayout& layout, int slots, Scratch& memory) : layout_(layout) {
  with_block_type(layout, [&]<typename Block>(Block*) {
    blocks_ = layout.padded_inputs() / Block::kSize;
    data_ = memory.get<Block>(size_t(round_up(slots, kTileRows)) * blocks_);
  });
}

void RoundedRows::write(int slot, const float* values, float* work) const {
  if (layout_.storage == Storage::kRotated8) {
    rotate(values, layout_.padded_inputs(), work);
    values = work;
  }
  with_block_type(layout_, [&]<typename Block>(Block*) {
    Block* out = first_block<Block>(slot);
    const int blocks = blocks_, zero = layout_.zero;
    for (int block = 0; block < blocks; ++block) out[block * kTileRows].fill(values + block * Block::kSize, zero);
  });
}

void RoundedRows::copy(int from_slot, int to_slot) const {
  with_block_type(layout_, [&]<typename Block>(Block*) {
    const Block* from = first_block<Block>(from_slot);
    Block* to = first_block<Block>(to_slot);
    const int blocks = blocks_;
    for (int block = 0; block < blocks; ++block) to[block * kTileRows] = from[block * kTileRows];
  });
}

}  // namespace headrace
