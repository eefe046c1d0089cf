// Keys and values, as 16-bit integers with a scale for each token and head.
//
// Integers halve the cost of attention against floats, and at this width they are no less precise than float16.
// A page is contiguous, [layers][heads] records, so that memory is touched only as pages come into use.
#pragma once

#include <utility>
#include <vector>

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

class KvCache {
 public:
  KvCache(int pages, int layers, int heads, int head_size);

  static size_t page_bytes(int layers, int heads, int head_size);

  int layers() const { return layers_; }
  int heads() const { return heads_; }
  int head_size() const { return head_size_; }
  int width() const { return round_up(head_size_, 16); }

  KvRecord record(int page, int layer, int head) const {
    return {memory_.data() + page * page_bytes_ + (layer * heads_ + head) * KvRecord::bytes(width())};
  }

  // Checks that each row's page table reaches its position, with pages that exist.
  void check(const Batch& batch) const;

  // Faults in the pages below `count` on all threads, rather than on one while the others wait for its task.
  // Call it before a page is first written, or never.
  void touch(ThreadPool& pool, int count);

  // Copies (source, target) pages as if one after the other.
  void copy_pages(ThreadPool& pool, const std::vector<std::pair<int, int>>& copies);

 private:
  int pages_, layers_, heads_, head_size_;
  size_t page_bytes_, touched_bytes_ = 0;
  Mapping memory_;
};

}  // namespace headrace
