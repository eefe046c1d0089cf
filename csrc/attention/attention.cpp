#include "attention/attention.h"

#include <numeric>

#include "attention/tiles.h"
#include "simd/rows.h"

namespace headrace {
namespace {

constexpr int kMaxBundleQueries = 96;
constexpr int kTasksPerThread = 12;

}  // namespace

StoreKv::StoreKv(std::shared_ptr<KvCache> cache, int layer, RotaryHeads keys, BufferPtr values)
    : cache_(std::move(cache)), layer_(layer), keys_(std::move(keys)), values_(std::move(values)) {
  require(layer >= 0 && layer < cache_->layers(), "the KV cache has no such layer");
  require(keys_.head_size() == cache_->head_size() && keys_.heads() == cache_->heads(),
          "the keys' shape is not the cache's");
  require(values_->width() == cache_->heads() * cache_->head_size(), "the values' shape is not the cache's");
}

void StoreKv::run(ThreadPool& pool, Batch& batch) {
  require(batch.size() <= std::min(keys_.rows(), values_->rows()), "the keys or values have too few rows");
  cache_->check(batch);
  const int heads = cache_->heads();
  // Head by head: neighbouring rows write to the same cache lines, and had better do so from one thread.
  pool.run_rows(heads * batch.size(), 16, [&](int index, Scratch& scratch) {
    const int head = index / batch.size(), row = index % batch.size(), position = batch.rows[row].position;
    const int page = batch.sequences[batch.rows[row].sequence].pages[position / kPageSize];
    store_head(row, head, cache_->record(page, layer_, head), position % kPageSize, scratch);
  });
}

void StoreKv::store_head(int row, int head, KvRecord record, int slot, Scratch& scratch) const {
  const int size = cache_->head_size(), width = cache_->width();
  float* work = scratch.get<float>(3 * width);
  int16_t* key = reinterpret_cast<int16_t*>(work + 2 * width);
  record.scales().key[slot] = keys_.quantize(row, head, width, work, key);
  for (int pair = 0; pair < width / 2; ++pair)
    std::memcpy(record.keys() + 2 * (pair * kPageSize + slot), key + 2 * pair, 4);

  std::fill(std::copy_n(values_->row(row) + head * size, size, work), work + width, 0.0f);
  const float gain = kValueRange / std::max(max_magnitude(work, width), 1e-15f);
  record.scales().value_gain[slot] = gain;
  record.scales().value_log2[slot] = -std::log2(gain);
  // Two slots share each 32-bit lane. Each writes only its own half, as another thread may have the other.
  int16_t* value = key;
  for (int i = 0; i < width; i += kLanes) store_int16(value + i, round_to_int(load<F32>(work + i) * gain));
  int16_t* values = record.values(width) + slot / 2 * 2 * width + slot % 2;
  for (int i = 0; i < width; ++i) values[2 * i] = value[i];
}

Attend::Attend(std::shared_ptr<KvCache> cache, int layer, RotaryHeads queries, BufferPtr output, int window)
    : cache_(std::move(cache)),
      layer_(layer),
      queries_(std::move(queries)),
      output_(std::move(output)),
      window_(window > 0 ? std::min(window, 1 << 30) : 1 << 30) {
  require(layer >= 0 && layer < cache_->layers(), "the KV cache has no such layer");
  require(queries_.head_size() == cache_->head_size() && queries_.heads() % cache_->heads() == 0,
          "the queries' shape does not suit the cache");
  require(output_->width() == queries_.heads() * queries_.head_size(), "the output's width is not the queries'");
}

const AttentionPlan& Attend::plan_for(Batch& batch, int threads) const {
  const auto& plan = batch.attention_plan;
  if (!plan || plan->window != window_ || int(plan->order.size()) != batch.size()) {
    const int for_balance = ceil_div(batch.size() * cache_->heads(), threads * kTasksPerThread);
    const int whole_tiles = kQueryTile / std::gcd(kQueryTile, group());
    const int rows = round_up(std::min(for_balance, ceil_div(kMaxBundleQueries, group())), whole_tiles);
    batch.attention_plan = std::make_shared<AttentionPlan>(batch, window_, rows);
  }
  return *plan;
}

void Attend::run(ThreadPool& pool, Batch& batch) {
  require(batch.size() <= std::min(queries_.rows(), output_->rows()), "the queries or the output have too few rows");
  cache_->check(batch);
  const AttentionPlan& plan = plan_for(batch, pool.size());
  const int bundles = static_cast<int>(plan.bundles.size());
  pool.run(cache_->heads() * bundles,
           [&](int task, Scratch& scratch) { attend(batch, plan, task % bundles, task / bundles, scratch); });
}

void Attend::attend(const Batch& batch, const AttentionPlan& plan, int bundle_index, int kv_head,
                    Scratch& scratch) const {
  const AttentionPlan::Bundle& bundle = plan.bundles[bundle_index];
  const int size = cache_->head_size(), width = cache_->width(), heads = group(),
            count = (bundle.end - bundle.begin) * heads;
  const auto row_of = [&](int query) { return plan.order[bundle.begin + query / heads]; };
  const auto head_of = [&](int query) { return kv_head * heads + query % heads; };

  float* work = scratch.get<float>(3 * width + count * (width + kLanes + width / 2 + 3));
  float *sums = work + 3 * width, *codes = sums + count * (width + kLanes), *scales = codes + count * width / 2;
  const Queries queries{width,
                        count,
                        reinterpret_cast<int16_t*>(codes),
                        scales,
                        reinterpret_cast<int*>(scales + count),
                        scales + 2 * count,
                        sums};
  std::fill(sums, codes, 0.0f);
  const float to_bits = kLog2E / std::sqrt(float(size));
  for (int query = 0; query < count; ++query) {
    int16_t* rounded = reinterpret_cast<int16_t*>(work + 2 * width);
    queries.scales[query] = to_bits * queries_.quantize(row_of(query), head_of(query), width, work, rounded);
    for (int channel = 0; channel < width; channel += kRun)
      std::copy_n(rounded + channel, kRun, queries.from(query).codes + channel * count);
    queries.positions[query] = batch.rows[row_of(query)].position;
    queries.peaks[query] = kUnseen;
  }

  // Visits past the bundle's last run on into those of the next task, which this thread is likely to take.
  const auto block_of = [&](size_t index) {
    const bool wraps = index == plan.visits.size();
    const AttentionPlan::Visit& visit = plan.visits[wraps ? 0 : index];
    const int head = std::min(kv_head + wraps, cache_->heads() - 1);
    KvBlock block{visit.block * kBlockSize, visit.page_count, {}};
    for (int page = 0; page < kBlockPages; ++page)
      block.records[page] = cache_->record(visit.pages[page], layer_, head);
    return block;
  };
  KvBlock next = block_of(bundle.first_visit);
  for (int index = bundle.first_visit; index < bundle.end_visit; ++index) {
    const KvBlock block = std::exchange(next, block_of(index + 1));
    for (const KvRecord& record : next.records) {
      for (size_t at = 0; at < sizeof(KvRecord::Scales); at += kCacheLine) prefetch(record.data + at);
    }
    const int begin = (plan.visits[index].begin - bundle.begin) * heads,
              end = (plan.visits[index].end - bundle.begin) * heads;
    for (int query = begin; query < end; query += kQueryTile) {
      with_constant<kQueryTile>(end - query, [&](auto rows) {
        if (query == begin)
          fold_block<rows, true>(queries.from(query), block, next, window_);
        else
          fold_block<rows, false>(queries.from(query), block, next, window_);
      });
    }
  }

  for (int query = 0; query < count; ++query) {
    const float* sum = queries.from(query).sums;
    const float inverse = 1 / sum_lanes(load<F32>(sum + width))[0];
    float* __restrict out = output_->row(row_of(query)) + head_of(query) * size;
    for (int i = 0; i < size; ++i) out[i] = sum[i] * inverse;
  }
}

}  // namespace headrace
