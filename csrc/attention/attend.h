// Causal attention to the keys and values in a cache's pages.
#pragma once

#include "attention/heads.h"
#include "attention/kv_cache.h"
#include "attention/plan.h"
#include "runtime/program.h"

namespace headrace {

class Folder;
class Walk;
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

    // Calls body(query, row, head).
    template <typename Body>
    void for_each_query(Body&& body) const {
      const int group = plan.key.group;
      for (int i = bundle.begin, query = 0; i < bundle.end; ++i) {
        for (int member = 0; member < group; ++member) body(query++, plan.order[i], kv_head * group + member);
      }
    }
  };

  void attend_whole(const Task& task, Walk& walk, Scratch& scratch) const;
  void attend_part(const Task& task, int segment, Walk& walk, float* partials, Scratch& scratch) const;
  void merge_parts(const Task& task, int member, float* partials) const;
  Softmaxes partial(const Task& task, int segment, float* partials) const;

  Folder read_queries(const Task& task, float* memory) const;
  float score_factor(int position) const;
  void fold_segment(const Task& task, int segment, Walk& walk, const Folder& folder, const Softmaxes& softmaxes) const;
  bool sees(const Task& task, int row, int segment) const;
  void write_output(int row, int head, const Softmaxes& softmax) const;

  std::shared_ptr<KvCache> cache_;
  KvLayer layer_;
  Heads queries_;
  Scoring scoring_;
  BufferPtr output_;
  int window_;
};

}  // namespace headrace
