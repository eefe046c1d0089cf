#include "linear/matrix.h"

#include <algorithm>

#include "linear/floats.h"
#include "linear/rounding.h"

namespace headrace {
namespace {

constexpr int kWordStride = kPanelWidth * 4;  // from one 4-byte word of an output's codes to its next

Storage base_type(const FactorLayout& factor) { return factor.half ? Storage::kFloat16 : Storage::kFloat32; }

// The largest value in a table whose codes can be added up as those of 4 bits are: 16 of their products with
// inputs fit in a half sum.
constexpr int kSmallValue = 16;

HEADRACE_INLINE F32 load_multipliers(const void* from, Multiplier type) {
  const I32 bytes = load_int8(from);
  if (type == Multiplier::kInt8) return to_float(bytes);
  if (type == Multiplier::kE8m0) return (F32)((bytes & 0xff) << 23);
  const F32 normal = (F32)(((bytes & 0x7f) << 20) + (120 << 23));  // the exponent's bias goes from 7 to 127
  return bytes < 8 ? to_float(bytes) * 0x1p-9f : normal;
}

int checked_size(int size) {
  require(size > 0 && size < (1 << 24), "a matrix's shape is out of range");
  return size;
}

}  // namespace

MatrixLayout::MatrixLayout(int outputs, int inputs, Storage storage)
    : outputs(checked_size(outputs)),
      inputs(checked_size(inputs)),
      storage(storage),
      zero(128),
      group_size(round_up(inputs, kRotation)) {
  require(!is_coded(), "codes need a zero point and scales");
}

MatrixLayout::MatrixLayout(int outputs, int inputs, int bits, int zero, int group_size, FactorLayout scale,
                           std::optional<FactorLayout> offset)
    : outputs(checked_size(outputs)),
      inputs(checked_size(inputs)),
      storage(bits == 4 ? Storage::kCodes4 : Storage::kCodes8),
      zero(zero),
      group_size(checked_size(group_size)),
      scale(scale),
      offset(offset) {
  require(bits == 4 || bits == 8, "codes have 4 or 8 bits");
  require(group_size % 16 == 0, "a group's size must be a multiple of 16");
  require(zero >= 0 && zero < (1 << bits), "the zero point is not a code");
  require(scale.span > 0 && (!offset || offset->span > 0), "a factor's span must be positive");
}

MatrixLayout::MatrixLayout(int outputs, int inputs, const CodeValues& values, int group_size, FactorLayout scale)
    : MatrixLayout(outputs, inputs, 4, 0, group_size, scale, std::nullopt) {
  const bool is_small = std::ranges::all_of(values, [](int value) { return std::abs(value) <= kSmallValue; });
  table = values;
  zero = is_small ? kSmallValue : 128;
}

Storage MatrixLayout::code_type() const { return table && zero != kSmallValue ? Storage::kCodes8 : storage; }

int MatrixLayout::bits() const { return is_float() ? 8 * float_bytes(storage) : storage == Storage::kCodes4 ? 4 : 8; }

int MatrixLayout::block() const { return !is_coded() ? kRotation : group_size % 32 == 0 ? 32 : 16; }

Matrix::Matrix(const MatrixLayout& layout, std::shared_ptr<Arena> arena)
    : layout_(layout),
      arena_(std::move(arena)),
      panel_bytes_(layout.panel_bytes()),
      weights_at_(layout.weights_at()),
      data_(arena_->allocate(layout.bytes())) {
  if (!layout.table) return;
  for (size_t i = 0; i < code_table_.size(); ++i) code_table_[i] = (*layout.table)[i % 16] + layout.zero;
}

void Matrix::scatter_words(int output, const uint8_t* words, int count) {
  uint8_t* to = lane(output, layout_.weights_at(), 4);
  const uint32_t flips = stored_flips(layout_.storage);
  for (int word = 0; word < count; ++word)
    store(to + size_t(word) * kWordStride, load<uint32_t>(words + word * 4) ^ flips);
}

void Matrix::write_floats(int first, int count, const void* values, Storage type) {
  require(type == layout_.storage || layout_.storage == Storage::kRotated8, "the matrix does not hold this type");
  const int width = float_bytes(type), inputs = layout_.inputs;
  Scratch scratch;
  for (int row = 0; row < count; ++row) {
    const uint8_t* from = static_cast<const uint8_t*>(values) + size_t(row) * inputs * width;
    if (!layout_.is_float()) {
      write_rotated(first + row, from, type, scratch);
      continue;
    }
    uint8_t* to = lane(first + row, 0, width);
    for (size_t k = 0; k < size_t(inputs); ++k) {
      if (width == 2)
        std::memcpy(to + k * kPanelWidth * 2, from + k * 2, 2);
      else
        std::memcpy(to + k * kPanelWidth * 4, from + k * 4, 4);
    }
  }
}

void Matrix::write_rotated(int output, const uint8_t* values, Storage type, Scratch& scratch) {
  const int inputs = layout_.inputs, length = layout_.padded_inputs(), width = float_bytes(type);
  float* row = scratch.get<float>(length + length / 4);
  uint8_t* codes = reinterpret_cast<uint8_t*>(row + length);
  int k = 0;
  for (; k + kLanes <= inputs; k += kLanes) store(row + k, load_floats(values + k * width, type));
  for (; k < length; ++k) row[k] = k < inputs ? load_one_float(values + k * width, type) : 0;

  rotate(row, length, row);
  F32 squared{};
  for (k = 0; k < length; k += kRotatedBlock) squared = max(squared, squared_range<false>(row + k));
  const float range = std::sqrt(max_lanes(squared)[0]), gain = 127 / std::max(range, kLeastRange);
  for (k = 0; k < length; k += kLanes) store_int8(codes + k, round_to_int(load<F32>(row + k) * gain));
  for (k = 0; k < length; ++k) codes[k] ^= 0x80;  // adds the zero point
  scatter_words(output, codes, length / 4);
  store(lane(output, 0, 4), std::isnan(sum_of_squares(row, length)) ? NAN : range / 127);
}

std::vector<float> Matrix::scales() const {
  require(layout_.storage == Storage::kRotated8, "only a rotated matrix has a scale for each output");
  std::vector<float> scales(layout_.outputs);
  for (int output = 0; output < layout_.outputs; ++output) scales[output] = load<float>(lane(output, 0, 4));
  return scales;
}

void Matrix::write_codes(int first, int count, const uint8_t* codes) {
  require(layout_.is_coded(), "the matrix does not hold codes");
  const int length = layout_.padded_inputs();
  std::vector<uint8_t> row(length, layout_.zero), packed(length / 2);  // the padding meets inputs of zero
  for (int index = 0; index < count; ++index) {
    std::copy_n(codes + size_t(index) * layout_.inputs, layout_.inputs, row.begin());
    if (layout_.bits() == 8) {
      scatter_words(first + index, row.data(), length / 4);
      continue;
    }
    const uint8_t* __restrict from = row.data();
    uint8_t* __restrict to = packed.data();
    for (int word = 0; word < length / 8; ++word) {
      const uint64_t eight = load<uint64_t>(from + word * 8) & 0x0f0f0f0f0f0f0f0f;
      store(to + word * 4, static_cast<uint32_t>(eight | eight >> 28));
    }
    scatter_words(first + index, to, length / 8);
  }
}

void Matrix::write_factor(bool is_offset, int first, int count, const void* base, const int8_t* multipliers) {
  const FactorLayout& factor = is_offset ? *layout_.offset : layout_.scale;
  const size_t section = is_offset ? layout_.offsets_at() : 0;
  const size_t groups = layout_.groups(), bases = ceil_div(groups, factor.span), width = factor.half ? 2 : 4;
  for (int row = 0; row < count; ++row) {
    const uint8_t* from = static_cast<const uint8_t*>(base) + row * bases * width;
    uint8_t* to = lane(first + row, section, width);
    for (size_t i = 0; i < bases; ++i) {
      if (factor.half)
        std::memcpy(to + i * kPanelWidth * 2, from + i * 2, 2);
      else
        std::memcpy(to + i * kPanelWidth * 4, from + i * 4, 4);
    }
    if (!factor.has_multiplier()) continue;
    to = lane(first + row, section + factor.base_bytes(groups), 1);
    for (size_t group = 0; group < groups; ++group) to[group * kPanelWidth] = multipliers[row * groups + group];
  }
}

void Matrix::expand_factor(bool is_offset, int index, float* out) const {
  const FactorLayout factor = is_offset ? *layout_.offset : layout_.scale;
  const Storage type = base_type(factor);
  const int groups = layout_.groups(), width = float_bytes(type), repeats = layout_.group_size / layout_.block();
  const uint8_t* base = panel(index) + (is_offset ? layout_.offsets_at() : 0);
  const uint8_t* multipliers = base + factor.base_bytes(groups);
  const float* end = out + size_t(layout_.padded_inputs() / layout_.block()) * kPanelWidth;
  for (int group = 0, uses = 0; group < groups; ++group) {
    F32 values[kPanelWidth / kLanes];
    unroll<kPanelWidth / kLanes>(HEADRACE_LAMBDA(auto v) {
      values[v] = load_floats(base + v * kLanes * width, type);
      if (factor.has_multiplier())
        values[v] *= load_multipliers(multipliers + group * kPanelWidth + v * kLanes, factor.multiplier);
    });
    for (int repeat = 0; repeat < repeats && out < end; ++repeat, out += kPanelWidth) {
      unroll<kPanelWidth / kLanes>(HEADRACE_LAMBDA(auto v) { store(out + v * kLanes, values[v]); });
    }
    if (++uses == factor.span) {
      base += kPanelWidth * width;
      uses = 0;
    }
  }
}

float Matrix::factor(bool is_offset, int output, int group) const {
  const FactorLayout& factor = is_offset ? *layout_.offset : layout_.scale;
  const size_t section = is_offset ? layout_.offsets_at() : 0;
  const int width = float_bytes(base_type(factor));
  const float base =
      load_one_float(lane(output, section, width) + group / factor.span * kPanelWidth * width, base_type(factor));
  if (!factor.has_multiplier()) return base;
  const uint8_t bytes[kLanes] = {lane(output, section + factor.base_bytes(layout_.groups()), 1)[group * kPanelWidth]};
  return base * load_multipliers(bytes, factor.multiplier)[0];
}

void Matrix::read_floats(int output, float* out) const {
  const size_t length = layout_.padded_inputs();
  const uint8_t* from = lane(output, 0, float_bytes(layout_.storage));
  if (layout_.storage == Storage::kFloat32) {
    for (size_t k = 0; k < length; ++k) out[k] = load<float>(from + k * kPanelWidth * 4);
    return;
  }
  for (size_t k = 0; k < length; k += kRotation) {
    uint16_t halves[kRotation];
    for (size_t i = 0; i < kRotation; ++i) halves[i] = load<uint16_t>(from + (k + i) * kPanelWidth * 2);
    for (int i = 0; i < kRotation; i += kLanes) {
      store(out + k + i, layout_.storage == Storage::kFloat16 ? load_float16(halves + i) : load_bfloat16(halves + i));
    }
  }
}

void Matrix::read_codes(int output, int first_input, int count, uint8_t* codes) const {
  const uint8_t* words = lane(output, weights_at_, 4);
  const bool nibbles = layout_.storage == Storage::kCodes4;
  const uint32_t flips = stored_flips(layout_.storage);
  for (int i = 0; i < count; i += 4) {
    const size_t k = first_input + i;
    const uint32_t word = load<uint32_t>(words + (nibbles ? k / 8 : k / 4) * kWordStride);
    store<uint32_t>(codes + i, nibbles ? word >> (k & 4) & 0x0f0f0f0f : word ^ flips);
  }
  if (!layout_.table) return;
  for (int i = 0; i < count; i += sizeof(I32))
    store(codes + i, look_up_bytes(load<I32>(code_table()), load<I32>(codes + i)));
}

void Matrix::read_row(int output, float* out) const {
  if (layout_.is_float()) return read_floats(output, out);
  const int length = layout_.padded_inputs(), block = layout_.block();
  for (int group = 0, k = 0; group < layout_.groups(); ++group) {
    const float scale = factor(false, output, group), offset = layout_.offset ? factor(true, output, group) : 0;
    for (; k < std::min(length, (group + 1) * layout_.group_size); k += block) {
      uint8_t codes[kRotation] = {};
      read_codes(output, k, block, codes);
      for (int i = 0; i < block; i += kLanes) {
        store(out + k + i, scale * to_float((load_int8(codes + i) & 0xff) - layout_.zero) - offset);
      }
    }
  }
  if (layout_.storage == Storage::kRotated8) rotate(out, length, out);
  std::fill(out + layout_.inputs, out + length, 0.0f);
}

}  // namespace headrace
