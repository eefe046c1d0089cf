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

  // Whether their results, as they are, are all that the source reads: its gate if it has one, and then its buffer.
  bool fills(const RowSource& source) const;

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

// An operation that rounds its source's rows, and then multiplies them.
class LinearOp : public Op {
 public:
  explicit LinearOp(RowSource source) : source_(std::move(source)) {}
  void run(ThreadPool& pool, Batch& batch) final;

  const RowSource& source() const { return source_; }
  virtual const MatrixLayout& input_form() const = 0;
  virtual std::vector<const Projections*> groups() const = 0;  // with null for one that has none

  // The stages of a run.
  virtual std::vector<Product> products(const Batch& batch) const = 0;
  virtual int slots(const Batch& batch) const = 0;
  virtual RoundedRows round(ThreadPool& pool, const Batch& batch) const = 0;

 private:
  RowSource source_;
};

class Linear final : public LinearOp {
 public:
  Linear(RowSource source, Projections projections);

  const MatrixLayout& input_form() const override { return projections_.input_form(); }
  std::vector<const Projections*> groups() const override { return {&projections_}; }
  std::vector<Product> products(const Batch& batch) const override { return products(0, batch.size()); }
  int slots(const Batch& batch) const override { return batch.size(); }
  RoundedRows round(ThreadPool& pool, const Batch& batch) const override { return round(pool, 0, batch.size()); }

  // Multiplies `rows` of the source's rows from `first`, into the sinks' first rows.
  void apply(ThreadPool& pool, int first, int rows) const;

  // The stages of `apply`.
  std::vector<Product> products(int first, int rows) const;
  RoundedRows round(ThreadPool& pool, int first, int rows) const;

 private:
  Projections projections_;
};

}  // namespace headrace
