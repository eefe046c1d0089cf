#include "linear/source.h"

#include <algorithm>

#include "simd/functions.h"
#include "simd/rows.h"

namespace headrace {
namespace {

constexpr int kRun = 4;  // vectors at a time, as one's chain of operations is too long to keep the CPU busy
static_assert(Buffer::kPadding % (kRun * kLanes) == 0);

// The sum of term(first column) over a row's vectors.
template <typename Term>
HEADRACE_INLINE float sum_over(int length, Term term) {
  F32 sums[1][kRun];
  clear(sums);
  for (int i = 0; i < length; i += kRun * kLanes) {
    unroll<kRun>(HEADRACE_LAMBDA(auto v) { sums[0][v] += term(i + v * kLanes); });
  }
  return sum_lanes((sums[0][0] + sums[0][1]) + (sums[0][2] + sums[0][3]))[0];
}

void layer_norm(const float* row, const float* weight, const float* bias, float eps, int width, int length,
                float* out) {
  const float mean = sum_over(length, HEADRACE_LAMBDA(int i) { return load<F32>(row + i); }) / width;
  const float squares = sum_over(
      length, HEADRACE_LAMBDA(int i) {
        const F32 centered = lane_indices() + i < width ? load<F32>(row + i) - mean : F32{};
        return centered * centered;
      });
  const float inverse = 1 / std::sqrt(squares / width + eps);
  for (int i = 0; i < length; i += kLanes) {
    store(out + i, fma((load<F32>(row + i) - mean) * inverse, load<F32>(weight + i), load<F32>(bias + i)));
  }
}

// out = activation(gate) * up, where up_at(first column) gives a vector of `up`.
template <typename Up>
void activate(const Activation& activation, const float* gate, Up up_at, int length, float* out) {
  const auto each = HEADRACE_LAMBDA(auto function) {
    for (int i = 0; i < length; i += kLanes) store(out + i, function(load<F32>(gate + i), up_at(i)));
  };
  switch (activation.kind) {
    case Activation::Kind::kSilu:
      return each([](F32 x, F32 up) { return times_sigmoid(x * up, x); });
    case Activation::Kind::kGeluTanh:  // (1 + tanh(y)) / 2 is sigmoid(2 y), and the first number is 2 sqrt(2 / pi)
      return each([](F32 x, F32 up) { return times_sigmoid(x * up, 1.59576912f * x * (1.0f + 0.044715f * x * x)); });
    case Activation::Kind::kRelu:
      return each([](F32 x, F32 up) { return max(F32{}, x) * up; });
    case Activation::Kind::kSigmoid:
      return each([](F32 x, F32 up) { return times_sigmoid(up, x); });
    case Activation::Kind::kTanh:
      return each([](F32 x, F32 up) { return tanh(x) * up; });
    case Activation::Kind::kClampedGate:
      return each([limit = splat(activation.limit), slope = activation.slope](F32 x, F32 up) {
        const F32 clamped = min(limit, x);
        return times_sigmoid((max(-limit, min(limit, up)) + 1.0f) * clamped, slope * clamped);
      });
    case Activation::Kind::kGelu:
      for (int i = 0; i < length; i += kRun * kLanes) {
        F32 x[kRun];
        unroll<kRun>(HEADRACE_LAMBDA(auto v) { x[v] = load<F32>(gate + i + v * kLanes); });
        gelu(x);
        unroll<kRun>(HEADRACE_LAMBDA(auto v) { store(out + i + v * kLanes, x[v] * up_at(i + v * kLanes)); });
      }
  }
}

}  // namespace

void Activation::apply(const float* gate, const float* values, int length, float* out) const {
  if (gate) return activate(*this, gate, [values](int i) { return load<F32>(values + i); }, length, out);
  activate(*this, values, [](int) { return splat(1.0f); }, length, out);
}

Norm::Norm(std::vector<float> weight, std::vector<float> bias, float eps)
    : width_(static_cast<int>(weight.size())), weight_(std::move(weight)), bias_(std::move(bias)), eps_(eps) {
  require(bias_.empty() || bias_.size() == weight_.size(), "a norm's bias is not as wide as its weight");
  weight_.resize(round_up(width_, Buffer::kPadding));
  if (!bias_.empty()) bias_.resize(weight_.size());
}

void Norm::apply(const float* row, float* out) const {
  const int length = static_cast<int>(weight_.size());
  if (bias_.empty()) return rms_norm(row, weight_.data(), eps_, width_, length, out);
  layer_norm(row, weight_.data(), bias_.data(), eps_, width_, length, out);
}

RowSource::RowSource(std::shared_ptr<Buffer> buffer, std::shared_ptr<Buffer> gate, std::optional<Activation> activation,
                     std::optional<Norm> norm)
    : buffer_(std::move(buffer)), gate_(std::move(gate)), activation_(activation), norm_(std::move(norm)) {
  require(!gate_ || activation_, "a gate needs an activation");
  require(!gate_ || gate_->width() == width() || gate_->width() == 1, "the gate's width is not the input's");
  require(!norm_ || norm_->width() == width(), "the norm's width is not the input's");
}

int RowSource::rows() const { return gate_ ? std::min(gate_->rows(), buffer_->rows()) : buffer_->rows(); }

const float* RowSource::row(int index, float* work) const {
  const int length = padded_width();
  const float* values = buffer_->row(index);
  if (activation_) {
    const float* gate = gate_ ? gate_->row(index) : nullptr;
    if (gate && gate_->width() != width()) {
      std::fill_n(work, length, gate[0]);
      gate = work;
    }
    activation_->apply(gate, values, length, work);
    std::fill(work + width(), work + length, 0.0f);
    values = work;
  }
  if (!norm_) return values;
  norm_->apply(values, work);
  return work;
}

}  // namespace headrace
