// A weight matrix, [outputs, inputs], packed so that outputs lie across vector lanes.
//
// It is a run of panels of kPanelWidth outputs. A panel holds its scales, its offsets and then its weights:
//   floats   [inputs][kPanelWidth]
//   8 bits   [inputs / 4][kPanelWidth][4], where the bytes that `stored_flips` names hold code - 128
//   4 bits   [inputs / 8][kPanelWidth][4], where byte j has input j in its low half and input j + 4 in its high half
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/memory.h"
#include "simd/simd.h"

namespace headrace {

constexpr int kPanelVectors = 2;
constexpr int kPanelWidth = kPanelVectors * kLanes;

enum class Storage {
  kFloat32,
  kFloat16,
  kBfloat16,
  kRotated8,  // quantised here, from floats: rotated (see `rotate`), with one scale an output
  kCodes8,    // quantised by the checkpoint: weight = scale * (code - zero) - offset, with one of each a group
  kCodes4,
};

// What a multiplier's byte stands for: a whole number, 2^(byte - 127), or a float8 that is never negative.
enum class Multiplier { kNone, kInt8, kE8m0, kE4m3 };

// A number for each (output, group), stored as base[group / span] * multiplier[group].
struct FactorLayout {
  bool half = false;  // the base is float16, not float32
  int span = 1;
  Multiplier multiplier = Multiplier::kNone;

  bool has_multiplier() const { return multiplier != Multiplier::kNone; }
  size_t base_bytes(int groups) const { return size_t(ceil_div(groups, span)) * kPanelWidth * (half ? 2 : 4); }
  size_t bytes(int groups) const {
    return round_up(base_bytes(groups) + (has_multiplier() ? size_t(groups) * kPanelWidth : 0), kCacheLine);
  }
};

using CodeValues = std::array<int8_t, 16>;

struct MatrixLayout {
  MatrixLayout(int outputs, int inputs, Storage storage);  // for one that is filled from floats
  MatrixLayout(int outputs, int inputs, int bits, int zero, int group_size, FactorLayout scale,
               std::optional<FactorLayout> offset);
  MatrixLayout(int outputs, int inputs, const CodeValues& table, int group_size, FactorLayout scale);

  int outputs, inputs;
  Storage storage;
  int zero, group_size;
  FactorLayout scale;
  std::optional<FactorLayout> offset;
  // With a table, the 4 bits that are stored are an index, and the code is table[index] + zero.
  std::optional<CodeValues> table;

  bool is_float() const { return storage < Storage::kRotated8; }
  bool is_coded() const { return storage > Storage::kRotated8; }
  Storage code_type() const;  // `storage`, unless a table turns 4 bits into codes that need 8
  int bits() const;
  int block() const;  // the inputs that share one scale when they are quantised; divides `group_size`
  int padded_inputs() const { return round_up(inputs, block()); }
  int groups() const { return ceil_div(inputs, group_size); }
  int panels() const { return ceil_div(outputs, kPanelWidth); }

  // In bytes, from the start of a panel.
  size_t offsets_at() const { return is_float() ? 0 : scale.bytes(groups()); }
  size_t weights_at() const { return offsets_at() + (offset ? offset->bytes(groups()) : 0); }
  size_t panel_bytes() const { return weights_at() + size_t(padded_inputs()) * kPanelWidth * bits() / 8; }
  size_t bytes() const { return panels() * panel_bytes(); }
};

class Matrix {
 public:
  Matrix(const MatrixLayout& layout, std::shared_ptr<Arena> arena);

  const MatrixLayout& layout() const { return layout_; }
  uint8_t* panel(int index) const { return data_ + index * panel_bytes_; }
  const uint8_t* weights(int index) const { return panel(index) + weights_at_; }

  // The codes that a table's indices stand for, repeated to fill a vector.
  const uint8_t* code_table() const { return code_table_.data(); }

  // These fill `count` outputs from `first`. Threads may fill different outputs at once.
  void write_floats(int first, int count, const void* values, Storage type);  // [count, inputs]
  void write_codes(int first, int count, const uint8_t* codes);               // [count, inputs]
  // base [count, ceil(groups / span)], multipliers [count, groups]
  void write_factor(bool is_offset, int first, int count, const void* base, const int8_t* multipliers);

  // A panel's scales or offsets as floats, [blocks][kPanelWidth].
  void expand_factor(bool is_offset, int panel, float* out) const;

  std::vector<float> scales() const;  // of a rotated matrix, [outputs]

  // One output's weights, [padded_inputs].
  void read_row(int output, float* out) const;

 private:
  uint8_t* lane(int output, size_t section, int width) const {
    return panel(output / kPanelWidth) + section + output % kPanelWidth * width;
  }
  void scatter_words(int output, const uint8_t* words, int count);
  void write_rotated(int output, const uint8_t* values, Storage type, Scratch& scratch);
  void read_floats(int output, float* out) const;
  void read_codes(int output, int first_input, int count, uint8_t* codes) const;
  float factor(bool is_offset, int output, int group) const;

  MatrixLayout layout_;
  std::shared_ptr<Arena> arena_;
  size_t panel_bytes_, weights_at_;
  uint8_t* data_;
  std::array<uint8_t, sizeof(I32)> code_table_{};
};

}  // namespace headrace
