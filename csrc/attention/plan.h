// Which rows read which pages together, and on which thread.
//
// A row folds the blocks of kBlockSize absolute positions that it sees, in ascending order, into a running softmax for
// each segment of kSegmentBlocks blocks, and merges those in ascending order. Rows that share a block's pages visit it
// together, which turns their attention into a matrix product, and a long row's segments may be tasks of their own.
// Neither changes a row's arithmetic, so the plan affects speed alone.
#pragma once

#include <array>
#include <vector>

#include "attention/kv_cache.h"

namespace headrace {

constexpr int kSegmentBlocks = 8;
constexpr int kSegmentSize = kSegmentBlocks * kBlockSize;

struct AttentionPlan {
  // Layers that agree in all of this share a plan.
  struct Key {
    const KvCache* cache;
    int window;  // how many positions a row sees
    int kv_heads;
    int group;  // the query heads that share one KV head
    int rows;
    int threads;

    bool operator==(const Key&) const = default;
  };
  struct Visit {
    int begin, end;  // in `order`
    int block;
    int page_count;                      // up to the last of the block's pages that any of the rows sees
    std::array<int, kBlockPages> pages;  // where none of the rows sees one, another of them
  };
  struct Segment {
    int start;  // position
    int first_visit, end_visit;
  };
  // Rows whose running sums stay in one thread's cache.
  struct Bundle {
    int begin, end;  // in `order`
    int first_segment, end_segment;
    int first_partial;  // if it is split: where its sums, [segments][queries], start among those of a KV head
  };
  // For one KV head, all of a bundle's segments, or one of a split bundle's.
  struct Task {
    int bundle, kv_head;
    int first_segment, end_segment;
  };

  AttentionPlan(const Batch& batch, const Key& key);

  // The batch's plan for `key`, which is made by the first layer that asks for it.
  static const AttentionPlan& of(Batch& batch, const Key& key);

  int queries(const Bundle& bundle) const { return (bundle.end - bundle.begin) * key.group; }

  Key key;
  std::vector<int> order;  // the batch's rows, with those that share pages side by side
  std::vector<Visit> visits;
  std::vector<Segment> segments;
  std::vector<Bundle> bundles;

  std::vector<Task> tasks;         // a thread is likely to take them in this order
  std::vector<int> split_bundles;  // whose segments are merged afterwards
  int partials = 0;                // how many sums they leave for each KV head

 private:
  int bundle_rows() const;
  void add_bundle(const Batch& batch, int begin, int end);
  void add_visits(const Batch& batch, int begin, int end, int block);
  int64_t work(const Bundle& bundle) const;
  std::vector<Task> share_out();
  void add_tasks(const std::vector<Task>& of_one_head);
};

}  // namespace headrace
