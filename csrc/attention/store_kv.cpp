#include "attention/store_kv.h"

#include "attention/rounding.h"
#include "simd/prefetch.h"

namespace headrace {

StoreKv::StoreKv(std::shared_ptr<KvCache> cache, int layer, Heads keys, Heads values)
    : cache_(std::move(cache)), layer_(cache_->layer(layer)), keys_(std::move(keys)), values_(std::move(values)) {
  require(keys_.size() == layer_.head_size && keys_.count() == layer_.heads, "the keys' shape is not the cache's");
  require(values_.size() == layer_.head_size && values_.count() == layer_.heads,
          "the values' shape is not the cache's");
}

void StoreKv::run(ThreadPool& pool, Batch& batch) {
  require(batch.size() <= std::min(keys_.rows(), values_.rows()), "the keys or values have too few rows");
  cache_->check(batch);
  // Head by head: neighbouring rows write to the same cache lines, and had better do so from one thread.
  pool.run_rows(layer_.heads * batch.size(), 16, [&](int index, Scratch& scratch) {
    const int head = index / batch.size();
    const int row = index % batch.size();
    if (row + kRowsAhead < batch.size()) prefetch_head(batch, row + kRowsAhead, head);
    store_head(row, head, record_of(batch, row, head), batch.rows[row].position % kPageSize, scratch);
  });
}

KvRecord StoreKv::record_of(const Batch& batch, int row, int head) const {
  return layer_.record(cache_->table(batch, row)[batch.rows[row].position / kPageSize], head);
}

// Fetches what store_head will read, and what it will write unless the row before writes there too.
void StoreKv::prefetch_head(const Batch& batch, int row, int head) const {
  keys_.prefetch(row, head);
  values_.prefetch(row, head);

  const int width = layer_.width();
  const KvRecord record = record_of(batch, row, head);
  const int slot = batch.rows[row].position % kPageSize;
  prefetch_span<true>(record.values(width) + slot / 2 * 2 * width, 2 * width);
  if (slot == 0 || batch.rows[row - 1].sequence != batch.rows[row].sequence) {
    prefetch_span<true>(record.data, sizeof(KvRecord::Scales) + KvRecord::key_bytes(width));
  }
}

void StoreKv::store_head(int row, int head, KvRecord record, int slot, Scratch& scratch) const {
  const int width = layer_.width();
  float* floats = scratch.get<float>(2 * width);
  int16_t* integers = reinterpret_cast<int16_t*>(floats + width);

  keys_.read(row, head, floats);
  record.scales().key[slot] = round_to_key_length(floats, width, integers);
  int16_t* keys = record.keys() + 2 * slot;
  for (int pair = 0; pair < width / 2; ++pair) std::memcpy(keys + 2 * pair * kPageSize, integers + 2 * pair, 4);

  values_.read(row, head, floats);
  const float gain = round_to_value_range(floats, width, integers);
  record.scales().value_gain[slot] = std::isnan(gain) ? 0 : gain;
  record.scales().value_log2[slot] = -std::log2(gain);
  // Two slots share each 32-bit lane. Each writes only its own half, as another thread may have the other.
  int16_t* values = record.values(width) + slot / 2 * 2 * width + slot % 2;
  for (int i = 0; i < width; ++i) values[2 * i] = integers[i];
}

}  // namespace headrace
