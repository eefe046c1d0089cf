// Matrix products that share one input, and the embedding look-up.
#pragma once

#include "linear/matrix.h"
#include "runtime/program.h"

namespace headrace {

// What is multiplied: a buffer's rows, after the steps that are set, in the order given here.
struct LinearInput {
  BufferPtr source;
  BufferPtr gate;                  // multiply by silu(gate)
  std::vector<float> norm_weight;  // RMS norm
  float norm_eps = 0;
  std::vector<int> order;  // the matrices' input k is column order[k], or zero where that is -1
};

struct Projection {
  std::shared_ptr<Matrix> matrix;
  BufferPtr output;
  std::vector<float> bias;  // or empty
  bool accumulate = false;  // add to the output instead of replacing it
};

// Whether one rounding of the input serves both matrices.
bool same_input_form(const MatrixLayout& a, const MatrixLayout& b);

class Linear final : public Op {
 public:
  Linear(LinearInput input, std::vector<Projection> projections);

  void run(ThreadPool& pool, Batch& batch) override { apply(pool, 0, batch.size()); }

  // Multiplies `rows` input rows from `first`, into the outputs' first rows.
  void apply(ThreadPool& pool, int first, int rows) const;

 private:
  const float* input_row(int row, Scratch& scratch) const;
  template <typename Block>
  void multiply(ThreadPool& pool, const Block* inputs, int rows) const;

  LinearInput input_;
  std::vector<Projection> projections_;
};

class Embed final : public Op {
 public:
  Embed(std::shared_ptr<Matrix> table, BufferPtr output);
  void run(ThreadPool& pool, Batch& batch) override;

 private:
  std::shared_ptr<Matrix> table_;
  BufferPtr output_;
};

}  // namespace headrace
