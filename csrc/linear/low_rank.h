// What adapters add to products: for each row, up @ (down @ row), with the matrices of the row's own adapter.
#pragma once

#include <span>

#include "linear/sink.h"
#include "linear/source.h"
#include "runtime/program.h"

namespace headrace {

// A float16 matrix with one short side. A `Matrix` would pad a rank of 16 to four times that.
//
// It is a run of panels, [inputs][two vectors of outputs], and the last may be one vector wide.
class ThinMatrix {
 public:
  static size_t bytes(int outputs, int inputs);

  // `values` is [outputs, inputs].
  ThinMatrix(int outputs, int inputs, const uint16_t* values, std::shared_ptr<Arena> arena);

  int outputs() const { return outputs_; }
  int inputs() const { return inputs_; }
  int vectors() const { return ceil_div(outputs_, kLanes); }
  const uint16_t* panel_at(int vector) const { return data_ + size_t(vector) * kLanes * inputs_; }

 private:
  int outputs_, inputs_;
  std::shared_ptr<Arena> arena_;
  uint16_t* data_;
};

// It reads the outputs of `down` that follow those which the one before it has read.
struct UpProjection {
  int sink;
  ThinMatrix matrix;
  float gain;
};

// One adapter's matrices, for products that share an input.
struct LowRank {
  ThinMatrix down;
  std::vector<UpProjection> ups;
};

// Always adds to its sinks, none of which may be a buffer of the source.
class AddLowRank final : public Op {
 public:
  AddLowRank(RowSource source, std::vector<RowSink> sinks, int places);

  void set(int place, std::optional<LowRank> matrices);
  void run(ThreadPool& pool, Batch& batch) override;

 private:
  struct PlacedRow {
    int place, row;
    auto operator<=>(const PlacedRow&) const = default;
  };

  void add_tile(std::span<const PlacedRow> rows, Scratch& scratch) const;

  RowSource source_;
  std::vector<RowSink> sinks_;
  std::vector<std::optional<LowRank>> places_;
};

}  // namespace headrace
