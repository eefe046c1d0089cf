// The tokens of one step.
#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "runtime/common.h"

namespace headrace {

struct AttentionPlan;

struct Batch {
  // The slots that a recurrent state is read from (none at position 0) and written to.
  using StateMove = std::pair<std::optional<int>, int>;

  struct Row {
    int token, position, sequence;
    int segment;  // 1 in the second text of a pair
    bool kept;    // its last hidden state is wanted
  };

  struct Sequence {
    int first_row, end_row;
    std::vector<int> pages, window_pages;
    int drafted;  // how many of its last tokens are guesses
    std::optional<StateMove> states;
    std::optional<int> adapter;  // its place
  };

  std::vector<Row> rows;  // a sequence's rows are adjacent and ascending
  std::vector<Sequence> sequences;
  std::vector<std::shared_ptr<const AttentionPlan>> attention_plans;  // each made by one layer, and kept for the next
  bool has_adapters = false;

  int size() const { return static_cast<int>(rows.size()); }

  // Appends one sequence's tokens, from position `start`. The last `kept` of them are wanted at the end.
  void add(const std::vector<int>& tokens, int start, std::vector<int> pages, int kept, std::vector<int> window_pages,
           int drafted, std::optional<StateMove> states, std::optional<int> second_segment,
           std::optional<int> adapter) {
    const int count = static_cast<int>(tokens.size());
    const int sequence = static_cast<int>(sequences.size());
    require(start >= 0 && start < (1 << 30), "a chunk's start is out of range");
    require(kept >= 0 && kept <= count, "a chunk keeps more rows than it has");
    require(drafted >= 0 && drafted <= count, "a chunk has more drafted tokens than tokens");
    sequences.push_back({size(), size() + count, std::move(pages), std::move(window_pages), drafted, states, adapter});
    if (adapter) has_adapters = true;
    for (int i = 0; i < count; ++i) {
      const bool is_second = second_segment && start + i >= *second_segment;
      rows.push_back({tokens[i], start + i, sequence, is_second ? 1 : 0, i >= count - kept});
    }
  }

  // Sequences keep their numbers, even if they have no rows left.
  void drop_unkept_rows() {
    int kept = 0;
    for (Sequence& sequence : sequences) {
      const int first_row = std::exchange(sequence.first_row, kept);
      for (int row = first_row; row < sequence.end_row; ++row) {
        if (rows[row].kept) rows[kept++] = rows[row];
      }
      sequence.end_row = kept;
    }
    rows.resize(kept);
  }
};

}  // namespace headrace
