// Keys and values, as 16-bit integers with a scale for each token and head.
//
// Integers halve the cost of attention against floats, and at this width they are no less precise than float16.
// A page is contiguous, [layers][heads] records, so that memory is touched only as pages come into use.
#pragma once

#include <utility>
#include <vector>

#include "attention/heads.h"
#include "runtime/batch.h"
#include "runtime/thread_pool.h"

namespace headrace {

constexpr int kPageSize = 16;

// Queries and keys are scaled to this Euclidean length, so that no dot product of two can overflow.
constexpr float kKeyLength = 32700;
// Values are scaled to this magnitude, so that a block of them times 12-bit weights cannot.
constexpr float kValueRange = 8191;

// One head of one layer of one page. `width` is the head's size, padded.
struct KvRecord {
  struct Scales {
    float key[kPageSize];         // key = integers * this
    float value_gain[kPageSize];  // integers = value * this
    float value_log2[kPageSize];  // -log2(value_gain)
  };

  static constexpr size_t bytes(int width) { return sizeof(Scales) + 2 * kPageSize * width * sizeof(int16_t); }

  Scales& scales() const { return *reinterpret_cast<Scales*>(data); }
  int16_t* keys() const { return reinterpret_cast<int16_t*>(data + sizeof(Scales)); }  // [width / 2][kPageSize][2]
  int16_t* values(int width) const { return keys() + kPageSize * width; }              // [kPageSize / 2][width][2]

  uint8_t* data;
};

// One layer's part of every page.
struct KvLayer {
  int heads, head_size;
  uint8_t* data;  // in the first page
  size_t page_bytes;

  int width() const { return head_width(head_size); }
  size_t bytes() const { return heads * KvRecord::bytes(width()); }
  KvRecord record(int page, int head) const { return {data + page * page_bytes + head * KvRecord::bytes(width())}; }
};

// One pool of pages.
class KvCache {
 public:
  using Shapes = std::vector<std::pair<int, int>>;  // each layer's number of heads, and their size

  // With a `window`, it is addressed by the batch's window pages, of which only those that a row sees need exist.
  KvCache(int pages, const Shapes& shapes, int window);

  static size_t page_bytes(const Shapes& shapes);

  const KvLayer& layer(int index) const;
  int window() const { return window_; }
  const std::vector<int>& table(const Batch& batch, int row) const;

  // Checks that every position that a row sees has a page in this pool.
  void check(const Batch& batch) const;

  // Faults in the pages below `count` on all threads, rather than on one while the others wait for its task.
  // Call it before a page is first written, or never.
  void touch(ThreadPool& pool, int count);

  // Copies (source, target) pages as if one after the other.
  void copy_pages(ThreadPool& pool, const std::vector<std::pair<int, int>>& copies);

 private:
  int pages_, window_;
  size_t page_bytes_, touched_bytes_ = 0;
  Mapping memory_;
  std::vector<KvLayer> layers_;
};

}  // namespace headrace
