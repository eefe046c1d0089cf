// Runs any number of matrix products as one job, in which each matrix is read once.
#pragma once

#include <vector>

#include "linear/rounded_rows.h"
#include "runtime/thread_pool.h"

namespace headrace {

// out (+)= scale * (matrix @ rows + bias)
struct Product {
  const Matrix* matrix;
  const float* bias;  // padded to whole panels, or null
  int first_slot;     // a multiple of kBundleRows
  int rows;           // at least one
  float* out;         // for the first row
  size_t out_stride;
  float scale;
  bool adds;

  // Up to `count` of its rows, from `first` on.
  Product part(int first, int count) const {
    Product part = *this;
    part.first_slot += first;
    part.rows = std::min(count, rows - first);
    part.out += first * out_stride;
    return part;
  }
};

void multiply(ThreadPool& pool, const RoundedRows& inputs, std::vector<Product> products);

}  // namespace headrace
