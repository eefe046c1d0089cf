// A causal convolution of each channel with a few taps. Its state is its last inputs.
#pragma once

#include "recurrent/state_slots.h"
#include "runtime/program.h"

namespace headrace {

// output = output_gate * activation(convolution(input_gate * input)), where either gate may be null.
struct Convolution {
  std::vector<float> taps;  // [taps][channels]; the last meets the token itself
  bool silu;                // or no activation
  BufferPtr input;          // an input gate is multiplied into it
  BufferPtr input_gate, output_gate, output;
};

class Convolve final : public Op {
 public:
  Convolve(Convolution convolution, int slots, int max_draft);
  void run(ThreadPool& pool, Batch& batch) override;

  // A slot is [taps - 1 + max_draft][channels]: the inputs of the last sure tokens, then of the drafted ones.
  static size_t slot_floats(int channels, int taps, int max_draft);

 private:
  void convolve(const StateRun& run, int first_channel, int count, Scratch& scratch) const;
  void write_row(int row, int first_channel, int count, const float* const* inputs) const;

  Convolution convolution_;
  int tap_count_;
  int stride_;               // the channels, padded
  std::vector<float> taps_;  // [tap_count_][stride_]
  StateSlots slots_;
};

}  // namespace headrace
