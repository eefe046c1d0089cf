// The pages that hold keys and values.
//
// A page is contiguous, [layers][heads] records, so that memory is touched only as pages come into use.
#pragma once

#include <utility>
#include <vector>

#include "attention/heads.h"
#include "attention/kv_record.h"
#include "runtime/batch.h"
#include "runtime/thread_pool.h"

namespace headrace {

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
