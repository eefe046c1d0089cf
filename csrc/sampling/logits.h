// Passes over one row of logits, whose length is a multiple of Buffer::kPadding.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <vector>

#include "runtime/memory.h"
#include "simd/simd.h"

namespace headrace {

using Row = std::span<float>;

constexpr float kExcluded = std::numeric_limits<float>::lowest();  // the logit of a token that cannot be chosen

// The highest logit, or NaN if any is not finite.
inline float highest(Row row) {
  F32 best[4], poison[4] = {};
  for (F32& lanes : best) lanes = splat(kExcluded);
  for (size_t i = 0; i < row.size(); i += 4 * kLanes) {
    unroll<4>(HEADRACE_LAMBDA(auto v) {
      const F32 x = load<F32>(&row[i + v * kLanes]);
      best[v] = max(best[v], x);
      poison[v] = fma(x, F32{}, poison[v]);
    });
  }
  return max_lanes(max(max(best[0], best[1]), max(best[2], best[3])))[0] +
         sum_lanes(poison[0] + poison[1] + poison[2] + poison[3])[0];
}

// The first index of a value that is there.
inline int index_of(Row row, float value) {
  size_t i = 0;
  while (!any(load<F32>(&row[i]) == value)) i += kLanes;
  while (row[i] != value) ++i;
  return static_cast<int>(i);
}

inline int count_above(Row row, float value) {
  I32 count{};
  for (size_t i = 0; i < row.size(); i += kLanes) count -= load<F32>(&row[i]) > value;
  return sum_lanes(count)[0];
}

// The log of the softmax's denominator, less `peak`, which is the highest logit.
inline float log_sum_exp(Row row, float peak) {
  double total = 0;
  for (size_t i = 0; i < row.size(); i += Buffer::kPadding) {
    F32 sum{};
    for (int j = 0; j < Buffer::kPadding; j += kLanes) sum += exp2((load<F32>(&row[i + j]) - peak) * kLog2E);
    total += sum_lanes(sum)[0];
  }
  return static_cast<float>(std::log(total));
}

// The `count` best tokens that are not excluded, best first; of equals, the lowest id.
inline std::vector<int> best_tokens(Row row, size_t count) {
  const auto better = [&](int a, int b) { return row[a] > row[b] || (row[a] == row[b] && a < b); };
  std::vector<int> heap;  // the worst on top
  float bar = kExcluded;
  for (size_t i = 0; i < row.size() && count > 0; i += kLanes) {
    if (!any(load<F32>(&row[i]) > bar)) continue;
    for (size_t token = i; token < i + kLanes; ++token) {
      if (row[token] <= bar) continue;
      if (heap.size() == count) {
        std::pop_heap(heap.begin(), heap.end(), better);
        heap.pop_back();
      }
      heap.push_back(static_cast<int>(token));
      std::push_heap(heap.begin(), heap.end(), better);
      if (heap.size() == count) bar = row[heap.front()];
    }
  }
  std::sort_heap(heap.begin(), heap.end(), better);
  return heap;
}

}  // namespace headrace
