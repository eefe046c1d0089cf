// Rotary position embedding, and the steps that queries and keys both go through on their way to integers.
#pragma once

#include "attention/kv_cache.h"
#include "runtime/program.h"

namespace headrace {

// Writes each row's cosines, then its sines, once for all layers.
class RopeAngles final : public Op {
 public:
  RopeAngles(std::vector<float> frequencies, float gain, BufferPtr output);
  void run(ThreadPool& pool, Batch& batch) override;

 private:
  std::vector<float> frequencies_;
  float gain_;
  BufferPtr output_;
};

// The queries or the keys of a batch.
class RotaryHeads {
 public:
  // `source` is [rows, heads * head size]. An RMS norm over each head comes first, unless `norm_weight` is empty.
  RotaryHeads(BufferPtr source, BufferPtr angles, std::vector<float> norm_weight, float norm_eps);

  int head_size() const { return angles_->width(); }
  int heads() const { return source_->width() / head_size(); }
  int rows() const { return std::min(source_->rows(), angles_->rows()); }

  // Writes one head as `width` integers of length kKeyLength and returns their scale. `work` holds 2 * width floats.
  float quantize(int row, int head, int width, float* work, int16_t* out) const;

 private:
  BufferPtr source_, angles_;
  std::vector<float> norm_weight_;
  float norm_eps_;
};

}  // namespace headrace
