// Matrix products that share one input.
#pragma once

#include "linear/products.h"
#include "linear/sink.h"
#include "linear/source.h"
#include "runtime/program.h"

namespace headrace {

struct Projection {
  std::shared_ptr<Matrix> matrix;
  RowSink sink;
  std::vector<float> bias;  // or empty
};

// Projections that one rounding of the input serves.
class Projections {
 public:
  // The matrices' input k is the source's column order[k], or zero where that is -1. Then it is multiplied by
  // gains[k]. Either may be empty.
  Projections(std::vector<Projection> projections, std::vector<int> order, std::vector<float> gains);

  const MatrixLayout& input_form() const { return projections_[0].matrix->layout(); }
  bool changes_input() const { return !order_.empty() || !gains_.empty(); }

  void check_source(const RowSource& source) const;
  void check_room(int rows) const;

  void round_row(const RowSource& source, int row, const RoundedRows& rounded, int slot, Scratch& scratch) const;

  // The row in each slot goes to the sinks' row of the same number.
  void list_products(int first_slot, int rows, std::vector<Product>& products) const;

 private:
  std::vector<Projection> projections_;
  std::vector<int> order_;
  std::vector<float> gains_;
};

class Linear final : public Op {
 public:
  Linear(RowSource source, Projections projections);

  void run(ThreadPool& pool, Batch& batch) override { apply(pool, 0, batch.size()); }

  // Multiplies `rows` of the source's rows from `first`, into the sinks' first rows.
  void apply(ThreadPool& pool, int first, int rows) const;

 private:
  RowSource source_;
  Projections projections_;
};

}  // namespace headrace
