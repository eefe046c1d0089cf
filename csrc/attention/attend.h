// Causal attention to the keys and values in a cache's pages.
#pragma once

#include "attention/heads.h"
#include "attention/kv_cache.h"
#include "attention/plan.h"
#include "runtime/program.h"

namespace headrace {

struct Queries;
struct Softmaxes;

// How a query's dot products with the keys become weights.
struct Scoring {
  float scale;
  float cap = 0;             // a score becomes cap * tanh(score / cap), unless this is 0
  std::vector<float> sinks;  // for each head, a score that has no value; or empty
  float growth_rate = 0;     // a query is multiplied by 1 + growth_rate * ln(1 + position / growth_period)
  int growth_period = 1;
};

class Attend final : public Op {
 public:
  // A row sees `window` positions, its own included; 0 means all.
  Attend(std::shared_ptr<KvCache> cache, int layer, Heads queries, Scoring scoring, BufferPtr output, int window);
  void run(ThreadPool& pool, Batch& batch) override;

 private:
  // The queries of a bundle's rows that share one KV head, row by row.
  struct Task {
    const Batch& batch;
    const AttentionPlan& plan;
    const AttentionPlan::Bundle& bundle;
    int kv_head;

    int count() const { return plan.queries(bundle); }
    int row(int query) const { return plan.order[bundle.begin + query / plan.key.group]; }
    int head(int query) const { return kv_head * plan.key.group + query % plan.key.group; }
    int position(int query) const { return batch.rows[row(query)].position; }
  };

  void attend_whole(const Task& task, Scratch& scratch) const;
  void attend_part(const Task& task, int segment, Softmaxes partials, Scratch& scratch) const;
  void merge_parts(const Task& task, Softmaxes partials) const;

  Queries read_queries(const Task& task, float* memory) const;
  float score_factor(int position) const;
  void fold_segment(const Task& task, int segment, const Queries& queries, Softmaxes softmaxes) const;
  void merge_segment(const Task& task, int segment, Softmaxes part, Softmaxes total) const;
  void write_outputs(const Task& task, Softmaxes total) const;

  std::shared_ptr<KvCache> cache_;
  KvLayer layer_;
  Heads queries_;
  Scoring scoring_;
  BufferPtr output_;
  int window_;
};

}  // namespace headrace
