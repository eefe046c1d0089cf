#include "attention/kv_cache.h"

#include <cstring>

namespace headrace {

KvCache::KvCache(int pages, int layers, int heads, int head_size)
    : pages_(pages),
      layers_(layers),
      heads_(heads),
      head_size_(head_size),
      page_bytes_(page_bytes(layers, heads, head_size)),
      memory_(std::max(pages, 0) * page_bytes_, true) {}

size_t KvCache::page_bytes(int layers, int heads, int head_size) {
  require(layers > 0 && layers <= 4096 && heads > 0 && heads <= 4096, "the KV cache's shape is out of range");
  require(head_size > 0 && head_size <= 4096 && head_size % 2 == 0, "a head's size must be even");
  // An odd number of cache lines, so that one head's records do not all fall into the same cache sets.
  return (size_t(layers) * heads * KvRecord::bytes(round_up(head_size, 16))) | 64;
}

void KvCache::check(const Batch& batch) const {
  for (const Batch::Row& row : batch.rows) {
    require(size_t(row.position / kPageSize) < batch.sequences[row.sequence].pages.size(), "a page table is too short");
  }
  for (const Batch::Sequence& sequence : batch.sequences) {
    unsigned highest = 0;
    for (int page : sequence.pages) highest = std::max(highest, unsigned(page));
    require(highest < unsigned(pages_), "a page table names a page that is not there");
  }
}

void KvCache::touch(ThreadPool& pool, int count) {
  require(count >= 0 && count <= pages_, "the KV cache has fewer pages");
  if (count * page_bytes_ <= touched_bytes_) return;
  constexpr int kSmallPage = 4 << 10;
  const int tasks = round_up(ceil_div(count * page_bytes_ - touched_bytes_, kHugePage), std::min(pool.size(), 4));
  pool.run(tasks, [&](int task, Scratch&) {
    const size_t begin = touched_bytes_ + size_t(task) * kHugePage, end = std::min(begin + kHugePage, memory_.size());
    for (size_t at = begin; at < end; at += kSmallPage) memory_.data()[at] = 0;
  });
  touched_bytes_ += size_t(tasks) * kHugePage;
}

void KvCache::copy_pages(ThreadPool& pool, const std::vector<std::pair<int, int>>& copies) {
  for (const auto& [source, target] : copies) {
    require(std::min(source, target) >= 0 && std::max(source, target) < pages_,
            "a copy names a page that is not there");
  }
  if (copies.empty()) return;
  pool.run(layers_, [&](int layer, Scratch&) {
    for (const auto& [source, target] : copies) {
      std::memmove(record(target, layer, 0).data, record(source, layer, 0).data, heads_ * KvRecord::bytes(width()));
    }
  });
}

}  // namespace headrace
