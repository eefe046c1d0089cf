#include "attention/plan.h"

#include <numeric>

namespace headrace {

AttentionPlan::AttentionPlan(const Batch& batch, int window, int max_bundle_rows)
    : window(window), order(batch.size()) {
  const auto table = [&](int row) -> const std::vector<int>& {
    return batch.sequences[batch.rows[row].sequence].pages;
  };
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return &table(a) != &table(b) && table(a) < table(b); });

  for (int begin = 0, end; begin < batch.size(); begin = end) {
    const int limit = std::min(batch.size(), begin + max_bundle_rows);
    for (end = begin + 1; end < limit && table(order[end])[0] == table(order[begin])[0];) ++end;
    add_bundle(batch, begin, end);
  }
}

void AttentionPlan::add_bundle(const Batch& batch, int begin, int end) {
  const int first_visit = static_cast<int>(visits.size());
  int last_position = 0;
  for (int i = begin; i < end; ++i) last_position = std::max(last_position, batch.rows[order[i]].position);

  for (int block = 0; block <= last_position / kBlockSize; ++block) {
    for (int i = begin; i < end; ++i) {
      const Batch::Row& row = batch.rows[order[i]];
      if (row.position < block * kBlockSize || row.position - window + 1 >= (block + 1) * kBlockSize) continue;
      const int* pages = &batch.sequences[row.sequence].pages[block * kBlockPages];
      const int page_count = std::min(kBlockPages, row.position / kPageSize + 1 - block * kBlockPages);

      const Visit* last = i > begin && !visits.empty() ? &visits.back() : nullptr;
      const bool joins = last && last->block == block && last->end == i &&
                         std::equal(pages, pages + std::min(page_count, last->page_count), last->pages.begin());
      if (!joins) visits.push_back({i, i, block, 0, {}});
      Visit& visit = visits.back();
      visit.end = i + 1;
      if (page_count > visit.page_count) {
        visit.page_count = page_count;
        for (int page = 0; page < kBlockPages; ++page) visit.pages[page] = pages[std::min(page, page_count - 1)];
      }
    }
  }
  bundles.push_back({begin, end, first_visit, static_cast<int>(visits.size())});
}

}  // namespace headrace
