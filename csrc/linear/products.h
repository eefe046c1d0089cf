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

// A band is as many rows as a core's cache should hold while all panels go by them.
constexpr int kMostBandRows = 128;
int band_rows(const MatrixLayout& form);

// The products' parts, in the order of their rows. `most_rows` is a multiple of kBundleRows.
std::vector<Product> in_bands(const std::vector<Product>& products, int most_rows);

void multiply(ThreadPool& pool, const RoundedRows& inputs, std::vector<Product> products);

}  // namespace headrace
