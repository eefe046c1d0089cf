// The gated delta rule, token by token, so that the order of every sum depends on a token's position alone.
//
// The columns of a head's state do not mix. So it is kept in strips of columns, and each strip goes through all of a
// chunk's tokens while it is in the nearest cache: memory sees one read and one write of the state in a step.
#pragma once

#include "recurrent/state_slots.h"
#include "runtime/program.h"

namespace headrace {

struct DeltaToken;

// models/blocks/recurrent.py has the arithmetic.
struct DeltaHeads {
  std::vector<int> key_head_of;    // for each value head
  std::vector<float> decay_rates;  // for each value head
  int key_size, value_size;
  std::vector<float> norm_weight;  // of the RMS norm over each head's result
  float norm_eps;
};

class DeltaRule final : public Op {
 public:
  // `qkv` has been convolved. `decay` and `strength` have a column for each value head, before softplus and sigmoid.
  DeltaRule(DeltaHeads heads, BufferPtr qkv, BufferPtr decay, BufferPtr strength, BufferPtr output, int slots,
            int max_draft);
  void run(ThreadPool& pool, Batch& batch) override;

  // A slot is each head's state, [strips][key_size][columns of a strip], and then each head's drafted updates.
  static size_t slot_floats(int heads, int key_size, int value_size, int max_draft);

 private:
  int head_count() const { return static_cast<int>(heads_.key_head_of.size()); }
  DeltaToken token_shape() const;
  int strip_floats() const;

  void run_head(const StateRun& run, int head, Scratch& scratch) const;
  void run_by_strips(ThreadPool& pool, const std::vector<StateRun>& runs) const;

  void read_tokens(const StateRun& run, int head, const DeltaToken& tokens) const;
  void run_strip(const StateRun& run, int head, int column, const DeltaToken& tokens, float* spare_strip) const;
  void write_results(const StateRun& run, int head, const DeltaToken& tokens) const;
  void read_token(int row, int head, const DeltaToken& token) const;

  DeltaHeads heads_;
  int key_heads_;
  BufferPtr qkv_, decay_, strength_, output_;
  int max_draft_;
  StateSlots slots_;
};

}  // namespace headrace
