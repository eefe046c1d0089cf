// Products in which each row meets only the matrices that it is routed to.
#pragma once

#include "linear/linear.h"
#include "linear/routes.h"

namespace headrace {

// Its sinks are sorted buffers. A group without projections leaves its rows there as they are.
class GatheredLinear final : public LinearOp {
 public:
  // The source has the batch's rows, or if it `is_sorted`, a row for each slot.
  GatheredLinear(std::shared_ptr<Routes> routes, RowSource source, bool is_sorted,
                 std::vector<std::optional<Projections>> groups);

  const MatrixLayout& input_form() const override { return *input_form_; }
  std::vector<const Projections*> groups() const override;
  std::vector<Product> products(const Batch& batch) const override;
  int slots(const Batch&) const override { return routes_->slots(); }
  RoundedRows round(ThreadPool& pool, const Batch& batch) const override;

 private:
  void round_bundle(int bundle, const RoundedRows& rounded, Scratch& scratch) const;
  void round_row(int row, const RoundedRows& rounded, Scratch& scratch) const;

  std::shared_ptr<Routes> routes_;
  bool is_sorted_;
  std::vector<std::optional<Projections>> groups_;
  const MatrixLayout* input_form_ = nullptr;
};

// Gives each row the weighted sum of its slots in a sorted buffer, added in the order of its choices.
class SumRouted final : public Op {
 public:
  SumRouted(std::shared_ptr<Routes> routes, BufferPtr sorted, RowSink sink);
  void run(ThreadPool& pool, Batch& batch) override;

 private:
  std::shared_ptr<Routes> routes_;
  BufferPtr sorted_;
  RowSink sink_;
};

}  // namespace headrace
