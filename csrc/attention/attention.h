// Writing a layer's keys and values to their pages, and attending to them.
#pragma once

#include "attention/kv_cache.h"
#include "attention/rope.h"
#include "runtime/program.h"

namespace headrace {

class StoreKv final : public Op {
 public:
  StoreKv(std::shared_ptr<KvCache> cache, int layer, RotaryHeads keys, BufferPtr values);
  void run(ThreadPool& pool, Batch& batch) override;

 private:
  void store_head(int row, int head, KvRecord record, int slot, Scratch& scratch) const;

  std::shared_ptr<KvCache> cache_;
  int layer_;
  RotaryHeads keys_;
  BufferPtr values_;
};

class Attend final : public Op {
 public:
  // A row sees `window` positions, its own included; 0 means all.
  Attend(std::shared_ptr<KvCache> cache, int layer, RotaryHeads queries, BufferPtr output, int window);
  void run(ThreadPool& pool, Batch& batch) override;

 private:
  int group() const { return queries_.heads() / cache_->heads(); }  // the query heads that share one KV head
  const AttentionPlan& plan_for(Batch& batch, int threads) const;
  void attend(const Batch& batch, const AttentionPlan& plan, int bundle, int kv_head, Scratch& scratch) const;

  std::shared_ptr<KvCache> cache_;
  int layer_;
  RotaryHeads queries_;
  BufferPtr output_;
  int window_;
};

}  // namespace headrace
