// The steps that a buffer's rows go through on their way into an operation.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/memory.h"

namespace headrace {

struct Activation {
  enum class Kind { kSilu, kGelu, kGeluTanh, kRelu, kSigmoid, kTanh, kClampedGate };

  Kind kind;
  // A clamped gate is (clip(up, -limit, limit) + 1) * g * sigmoid(slope * g), where g is min(gate, limit).
  float limit = 0, slope = 0;

  // out = activation(gate) * values, or without a gate activation(values). `length` is padded as a buffer's rows are.
  void apply(const float* gate, const float* values, int length, float* out) const;
};

// An RMS norm, or with a bias a layer norm.
class Norm {
 public:
  Norm(std::vector<float> weight, std::vector<float> bias, float eps);

  int width() const { return width_; }

  // Both rows are padded as a buffer's are. They may be the same.
  void apply(const float* row, float* out) const;

 private:
  int width_;
  std::vector<float> weight_, bias_;
  float eps_;
};

// norm(activation(gate) * buffer), or without a gate norm(activation(buffer)). A gate of one column gates all columns.
class RowSource {
 public:
  RowSource(std::shared_ptr<Buffer> buffer, std::shared_ptr<Buffer> gate, std::optional<Activation> activation,
            std::optional<Norm> norm);

  int rows() const;
  int width() const { return buffer_->width(); }
  int padded_width() const { return buffer_->padded_width(); }
  bool reads(const Buffer& buffer) const { return &buffer == buffer_.get() || &buffer == gate_.get(); }

  const Buffer* buffer() const { return buffer_.get(); }
  const Buffer* gate() const { return gate_.get(); }
  const std::optional<Activation>& activation() const { return activation_; }
  bool has_norm() const { return norm_.has_value(); }

  // The result is the buffer's own row or `work`, which has room for one.
  const float* row(int index, float* work) const;

 private:
  std::shared_ptr<Buffer> buffer_, gate_;
  std::optional<Activation> activation_;
  std::optional<Norm> norm_;
};

}  // namespace headrace
