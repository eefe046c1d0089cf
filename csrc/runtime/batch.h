// The tokens of one step.
#pragma once

#include <memory>
#include <vector>

#include "runtime/common.h"

namespace headrace {

struct AttentionPlan;

struct Batch {
  struct Row {
    int token, position, sequence;
    bool kept;  // its logits are wanted
  };

  std::vector<Row> rows;  // a sequence's rows are adjacent and ascending
  std::vector<std::vector<int>> page_tables;
  std::shared_ptr<const AttentionPlan> attention_plan;  // made by one layer, and kept for the next

  int size() const { return static_cast<int>(rows.size()); }

  // Appends one sequence's tokens, from position `start`. The last `kept` of them need logits.
  void add(const std::vector<int>& tokens, int start, std::vector<int> pages, int kept) {
    const int count = static_cast<int>(tokens.size()), sequence = static_cast<int>(page_tables.size());
    require(start >= 0 && start < (1 << 30), "a chunk's start is out of range");
    require(kept >= 0 && kept <= count, "a chunk keeps more rows than it has");
    for (int i = 0; i < count; ++i) rows.push_back({tokens[i], start + i, sequence, i >= count - kept});
    page_tables.push_back(std::move(pages));
  }
};

}  // namespace headrace
