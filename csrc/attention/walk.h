// Goes through a plan's visits in the order that a thread is likely to, so that their pages can be fetched early.
#pragma once

#include "attention/fold.h"
#include "attention/plan.h"

namespace headrace {

class Walk {
 public:
  // Starts at the first visit of that task.
  Walk(const AttentionPlan& plan, const KvLayer& layer, int task)
      : plan_(plan), layer_(layer), task_(task), visit_(first_visit()) {
    for (KvBlock& block : blocks_) block = take_block();
  }

  const KvBlock& block() const { return blocks_[0]; }

  // The values of the next block, and the keys of the one after it, whose scales are fetched at once.
  Lookahead look_ahead() const {
    Lookahead ahead{{}, KvRecord::key_bytes(layer_.width())};
    for (int page = 0; page < kBlockPages; ++page) {
      const KvRecord next = blocks_[1].records[page], later = blocks_[2].records[page];
      for (size_t at = 0; at < sizeof(KvRecord::Scales); at += kCacheLine) prefetch(later.data + at);
      ahead.streams[page] = reinterpret_cast<const uint8_t*>(next.values(layer_.width()));
      ahead.streams[kBlockPages + page] = reinterpret_cast<const uint8_t*>(later.keys());
    }
    return ahead;
  }

  void advance() {
    blocks_[0] = blocks_[1];
    blocks_[1] = blocks_[2];
    blocks_[2] = take_block();
  }

 private:
  int first_visit() const { return plan_.segments[plan_.tasks[task_].first_segment].first_visit; }
  int end_visit() const { return plan_.segments[plan_.tasks[task_].end_segment - 1].end_visit; }

  // Past a task's last visit come those of the next, and the very last is repeated.
  KvBlock take_block() {
    const AttentionPlan::Visit& visit = plan_.visits[visit_];
    KvBlock block{visit.block * kBlockSize, visit.page_count, {}};
    for (int page = 0; page < kBlockPages; ++page) {
      block.records[page] = layer_.record(visit.pages[page], plan_.tasks[task_].kv_head);
    }
    if (visit_ + 1 < end_visit()) {
      ++visit_;
    } else if (size_t(task_) + 1 < plan_.tasks.size()) {
      ++task_;
      visit_ = first_visit();
    }
    return block;
  }

  const AttentionPlan& plan_;
  const KvLayer& layer_;
  int task_, visit_;  // of the block after the last of blocks_
  KvBlock blocks_[3];
};

}  // namespace headrace
