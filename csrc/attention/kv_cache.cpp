#include "attention/kv_cache.h"

#include <cstring>

namespace headrace {

KvCache::KvCache(int pages, const Shapes& shapes, int window)
    : pages_(pages), window_(window), page_bytes_(page_bytes(shapes)), memory_(std::max(pages, 0) * page_bytes_, true) {
  require(window >= 0, "a window cannot be negative");
  uint8_t* data = memory_.data();
  for (const auto& [heads, head_size] : shapes) {
    layers_.push_back({heads, head_size, data, page_bytes_});
    data += layers_.back().bytes();
  }
}

size_t KvCache::page_bytes(const Shapes& shapes) {
  require(!shapes.empty(), "a KV cache needs a layer");
  size_t bytes = 0;
  for (const auto& [heads, head_size] : shapes) {
    require(heads > 0 && heads <= 4096 && head_size > 0 && head_size <= 4096, "the KV cache's shape is out of range");
    bytes += heads * KvRecord::bytes(head_width(head_size));
  }
  // An odd number of cache lines, so that one head's records do not all fall into the same cache sets.
  return bytes | 64;
}

const KvLayer& KvCache::layer(int index) const {
  require(index >= 0 && size_t(index) < layers_.size(), "the KV cache has no such layer");
  return layers_[index];
}

const std::vector<int>& KvCache::table(const Batch& batch, int row) const {
  const Batch::Sequence& sequence = batch.sequences[batch.rows[row].sequence];
  return window_ > 0 ? sequence.window_pages : sequence.pages;
}

void KvCache::check(const Batch& batch) const {
  for (const Batch::Sequence& sequence : batch.sequences) {
    if (sequence.first_row == sequence.end_row) continue;
    const std::vector<int>& pages = table(batch, sequence.first_row);
    const int first_seen = window_ > 0 ? std::max(batch.rows[sequence.first_row].position - window_ + 1, 0) : 0;
    const int last_page = batch.rows[sequence.end_row - 1].position / kPageSize;
    require(size_t(last_page) < pages.size(), "a page table is too short");
    unsigned highest = 0;
    for (int i = first_seen / kPageSize; i <= last_page; ++i) highest = std::max(highest, unsigned(pages[i]));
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
  pool.run(static_cast<int>(layers_.size()), [&](int index, Scratch&) {
    const KvLayer& layer = layers_[index];
    for (const auto& [source, target] : copies) {
      std::memmove(layer.record(target, 0).data, layer.record(source, 0).data, layer.bytes());
    }
  });
}

}  // namespace headrace
