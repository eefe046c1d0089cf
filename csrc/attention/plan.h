// Which rows read which pages together.
//
// A row folds the blocks of kBlockSize absolute positions that it sees, in ascending order, into one running softmax.
// Rows that share a block's pages visit it together, which turns their attention into a matrix product. That changes
// no row's arithmetic, so the plan affects speed alone.
#pragma once

#include <array>
#include <vector>

#include "attention/kv_cache.h"

namespace headrace {

constexpr int kBlockPages = 4;
constexpr int kBlockSize = kBlockPages * kPageSize;

struct AttentionPlan {
  struct Visit {
    int begin, end;  // in `order`
    int block;
    int page_count;                      // how many of the block's pages any of the rows sees
    std::array<int, kBlockPages> pages;  // past `page_count`, the last one again
  };
  // The rows of one task; their running sums stay in its thread's cache.
  struct Bundle {
    int begin, end;  // in `order`
    int first_visit, end_visit;
  };

  // `window` is how many positions a row sees.
  AttentionPlan(const Batch& batch, int window, int max_bundle_rows);

  int window;
  std::vector<int> order;  // the batch's rows, with those that share pages side by side
  std::vector<Bundle> bundles;
  std::vector<Visit> visits;

 private:
  void add_bundle(const Batch& batch, int begin, int end);
};

}  // namespace headrace
