#include "attention/plan.h"

#include <numeric>

#include "attention/fold.h"

namespace headrace {
namespace {

constexpr int kQueryTile = kMatrixTiles ? kMatrixQueries : kVectorQueries;
// On matrix tiles a visit takes a while to start, and so bundles are larger.
constexpr int kMaxBundleQueries = kMatrixTiles ? 192 : 96;
constexpr int kTasksPerThread = kMatrixTiles ? 4 : 12;
constexpr int kLongTasksPerThread = 2;  // a bundle is split if it is more of a thread's work than one of this many
constexpr int kMaxPartials = 4096;      // which bounds the memory that splitting takes
constexpr int kNoPage = -1;

using Pages = std::array<int, kBlockPages>;

// Those of a block's pages that a row sees, and kNoPage for the others.
Pages seen_pages(const std::vector<int>& table, int position, int window, int block) {
  const int first = std::max(position - window + 1, 0) / kPageSize;
  const int last = position / kPageSize;
  Pages pages;
  for (int i = 0; i < kBlockPages; ++i) {
    const int page = block * kBlockPages + i;
    pages[i] = page >= first && page <= last ? table[page] : kNoPage;
  }
  return pages;
}

bool agree(const Pages& a, const Pages& b) {
  return std::equal(a.begin(), a.end(), b.begin(), [](int x, int y) { return x == y || x == kNoPage || y == kNoPage; });
}

}  // namespace

const AttentionPlan& AttentionPlan::of(Batch& batch, const Key& key) {
  for (const auto& plan : batch.attention_plans) {
    if (plan->key == key) return *plan;
  }
  key.cache->check(batch);
  return *batch.attention_plans.emplace_back(std::make_shared<AttentionPlan>(batch, key));
}

AttentionPlan::AttentionPlan(const Batch& batch, const Key& key) : key(key), order(batch.size()) {
  // Sequences that share window pages share these too, which have no gaps.
  const auto table = [&](int row) -> const std::vector<int>& {
    return batch.sequences[batch.rows[row].sequence].pages;
  };
  const auto start_alike = [&](int a, int b) {
    return table(a).empty() || table(b).empty() || table(a).front() == table(b).front();
  };
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return &table(a) != &table(b) && table(a) < table(b); });

  for (int begin = 0, end; begin < batch.size(); begin = end) {
    const int limit = std::min(batch.size(), begin + bundle_rows());
    for (end = begin + 1; end < limit && start_alike(order[begin], order[end]);) ++end;
    add_bundle(batch, begin, end);
  }
  add_tasks(share_out());
}

int AttentionPlan::bundle_rows() const {
  const int for_balance = ceil_div(key.rows * key.kv_heads, key.threads * kTasksPerThread);
  const int for_cache = ceil_div(kMaxBundleQueries, key.group);
  const int whole_tiles = kQueryTile / std::gcd(kQueryTile, key.group);
  return round_up(std::min(for_balance, for_cache), whole_tiles);
}

void AttentionPlan::add_bundle(const Batch& batch, int begin, int end) {
  int lowest = batch.rows[order[begin]].position;
  int highest = lowest;
  for (int i = begin; i < end; ++i) {
    lowest = std::min(lowest, batch.rows[order[i]].position);
    highest = std::max(highest, batch.rows[order[i]].position);
  }

  const int first_segment = static_cast<int>(segments.size());
  for (int segment = std::max(lowest - key.window + 1, 0) / kSegmentSize; segment <= highest / kSegmentSize;
       ++segment) {
    const int first_visit = static_cast<int>(visits.size());
    for (int block = 0; block < kSegmentBlocks; ++block)
      add_visits(batch, begin, end, segment * kSegmentBlocks + block);
    const int end_visit = static_cast<int>(visits.size());
    if (end_visit > first_visit) segments.push_back({segment * kSegmentSize, first_visit, end_visit});
  }
  bundles.push_back({begin, end, first_segment, static_cast<int>(segments.size()), 0});
}

void AttentionPlan::add_visits(const Batch& batch, int begin, int end, int block) {
  const size_t first_visit = visits.size();
  for (int i = begin; i < end; ++i) {
    const int position = batch.rows[order[i]].position;
    if (position < block * kBlockSize || position - key.window + 1 >= (block + 1) * kBlockSize) continue;
    const Pages pages = seen_pages(key.cache->table(batch, order[i]), position, key.window, block);
    const bool joins = visits.size() > first_visit && visits.back().end == i && agree(visits.back().pages, pages);
    if (!joins) visits.push_back({i, i, block, 0, pages});
    Visit& visit = visits.back();
    visit.end = i + 1;
    for (int page = 0; page < kBlockPages; ++page) visit.pages[page] = std::max(visit.pages[page], pages[page]);
  }

  // The kernel reads all of a block's pages, and masks what is not seen.
  for (size_t index = first_visit; index < visits.size(); ++index) {
    Visit& visit = visits[index];
    visit.page_count = kBlockPages;
    while (visit.pages[visit.page_count - 1] == kNoPage) --visit.page_count;
    const int stand_in = visit.pages[visit.page_count - 1];
    std::replace(visit.pages.begin(), visit.pages.end(), kNoPage, stand_in);
  }
}

// In the time of one tile of queries on one block, for one KV head.
int64_t AttentionPlan::work(const Bundle& bundle) const {
  int64_t tiles = 0;
  for (int i = segments[bundle.first_segment].first_visit; i < segments[bundle.end_segment - 1].end_visit; ++i) {
    tiles += ceil_div((visits[i].end - visits[i].begin) * key.group, kQueryTile);
  }
  return tiles;
}

// Returns the tasks of the first KV head.
std::vector<AttentionPlan::Task> AttentionPlan::share_out() {
  std::vector<Task> wholes, parts;
  int64_t total = 0;
  for (const Bundle& bundle : bundles) total += work(bundle) * key.kv_heads;

  for (int index = 0; index < static_cast<int>(bundles.size()); ++index) {
    Bundle& bundle = bundles[index];
    const int segment_count = bundle.end_segment - bundle.first_segment;
    const int64_t sums = int64_t{segment_count} * queries(bundle);
    const bool is_long = key.threads > 1 && work(bundle) * key.threads * kLongTasksPerThread > total;
    if (!is_long || segment_count == 1 || partials + sums > kMaxPartials) {
      wholes.push_back({index, 0, bundle.first_segment, bundle.end_segment});
      continue;
    }
    split_bundles.push_back(index);
    bundle.first_partial = partials;
    partials += static_cast<int>(sums);
    for (int segment = bundle.first_segment; segment < bundle.end_segment; ++segment) {
      parts.push_back({index, 0, segment, segment + 1});
    }
  }
  wholes.insert(wholes.end(), parts.begin(), parts.end());
  return wholes;
}

// Where rows share pages, a thread stays with one head, whose records are then in its cache. Otherwise it goes from
// head to head: a page's records adjoin, and the CPU reads ahead past the end of each.
void AttentionPlan::add_tasks(const std::vector<Task>& of_one_head) {
  const auto is_shared = [](const Visit& visit) { return visit.end - visit.begin > 1; };
  const bool stays = std::any_of(visits.begin(), visits.end(), is_shared);
  const int count = static_cast<int>(of_one_head.size());
  for (int i = 0; i < count * key.kv_heads; ++i) {
    tasks.push_back(of_one_head[stays ? i % count : i / key.kv_heads]);
    tasks.back().kv_head = stays ? i / count : i % key.kv_heads;
  }
}

}  // namespace headrace
