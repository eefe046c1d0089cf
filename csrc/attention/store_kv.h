// Writes a layer's keys and values to their pages.
#pragma once

#include "attention/heads.h"
#include "attention/kv_cache.h"
#include "runtime/program.h"

namespace headrace {

class StoreKv final : public Op {
 public:
  StoreKv(std::shared_ptr<KvCache> cache, int layer, Heads keys, Heads values);
  void run(ThreadPool& pool, Batch& batch) override;

 private:
  KvRecord record_of(const Batch& batch, int row, int head) const;
  void prefetch_head(const Batch& batch, int row, int head) const;
  void store_head(int row, int head, KvRecord record, int slot, Scratch& scratch) const;

  std::shared_ptr<KvCache> cache_;
  KvLayer layer_;
  Heads keys_, values_;
};

}  // namespace headrace
