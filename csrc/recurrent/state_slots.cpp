#include "recurrent/state_slots.h"

#include <algorithm>

namespace headrace {

StateSlots::StateSlots(int count, size_t slot_floats, int max_draft)
    : slot_floats_(slot_floats),
      max_draft_(max_draft),
      memory_(std::max(count, 0) * slot_floats * sizeof(float), true),
      slots_(count) {}

std::vector<StateRun> StateSlots::advance(const Batch& batch) {
  check_moves(batch);
  std::vector<StateRun> runs;
  runs.reserve(batch.sequences.size());
  for (const Batch::Sequence& sequence : batch.sequences) runs.push_back(run_of(batch, sequence));

  for (size_t i = 0; i < runs.size(); ++i) {
    const int target = batch.sequences[i].states->second;
    slots_[target] = {batch.rows[runs[i].first_row].position + runs[i].sure, runs[i].drafted};
  }
  return runs;
}

void StateSlots::check_moves(const Batch& batch) const {
  std::vector<bool> is_written(slots_.size());
  for (const Batch::Sequence& sequence : batch.sequences) {
    require(sequence.states.has_value(), "a chunk has no slot for its state");
    const auto& [source, target] = *sequence.states;
    require(has(target) && (!source || has(*source)), "a chunk names a state slot that is not there");
    require(!is_written[target], "two chunks write one state slot");
    is_written[target] = true;
  }
  for (const Batch::Sequence& sequence : batch.sequences) {
    const auto& [source, target] = *sequence.states;
    require(!source || *source == target || !is_written[*source], "a chunk reads a state slot that another writes");
  }
}

StateRun StateSlots::run_of(const Batch& batch, const Batch::Sequence& sequence) const {
  const int sure = sequence.end_row - sequence.first_row - sequence.drafted;
  require(sure > 0, "a chunk has no sure token");
  require(sequence.drafted <= max_draft_, "a chunk has more drafted tokens than a state slot holds");

  const auto& [source, target] = *sequence.states;
  const Slot from = source ? slots_[*source] : Slot{};
  const int accepted = batch.rows[sequence.first_row].position - from.position;
  require(!source || from.position > 0, "a chunk reads a state slot that was never written");
  require(accepted >= 0 && accepted <= from.drafted, "a chunk does not start where its state ends");
  return {sequence.first_row, accepted, sure, sequence.drafted, source ? data(*source) : nullptr, data(target)};
}

}  // namespace headrace
