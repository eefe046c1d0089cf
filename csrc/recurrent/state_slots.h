// One recurrent layer's states, in slots whose memory is touched only when they are written.
//
// A slot holds the state after a chunk's sure tokens, and the inputs of its drafted ones. The chunk that reads it
// starts after those of them that were accepted, and takes them in first.
#pragma once

#include <vector>

#include "runtime/batch.h"
#include "runtime/memory.h"

namespace headrace {

// What one chunk does with its sequence's state.
struct StateRun {
  int first_row;
  int accepted;         // of the source's drafted tokens
  int sure, drafted;    // its own tokens, in this order
  const float* source;  // null at position 0
  float* target;        // may be the source

  int rows() const { return sure + drafted; }
};

class StateSlots {
 public:
  StateSlots(int count, size_t slot_floats, int max_draft);

  // Notes where the batch leaves each of its targets, which the caller must now write. A refused batch changes nothing.
  std::vector<StateRun> advance(const Batch& batch);

 private:
  struct Slot {
    int position = 0;  // after the sure tokens; 0 if it was never written
    int drafted = 0;
  };

  bool has(int slot) const { return slot >= 0 && size_t(slot) < slots_.size(); }
  float* data(int slot) const { return reinterpret_cast<float*>(memory_.data()) + slot * slot_floats_; }
  void check_moves(const Batch& batch) const;
  StateRun run_of(const Batch& batch, const Batch::Sequence& sequence) const;

  size_t slot_floats_;
  int max_draft_;
  Mapping memory_;
  std::vector<Slot> slots_;
};

}  // namespace headrace
