#include "recurrent/convolve.h"

#include "simd/functions.h"
#include "simd/spans.h"

namespace headrace {
namespace {

constexpr int kMostTaskChannels = 512;
constexpr int kMaxTaps = 64;

}  // namespace

Convolve::Convolve(Convolution convolution, int slots, int max_draft)
    : convolution_(std::move(convolution)),
      tap_count_(static_cast<int>(convolution_.taps.size()) / convolution_.input->width()),
      stride_(convolution_.input->padded_width()),
      slots_(slots, slot_floats(convolution_.input->width(), tap_count_, max_draft), max_draft) {
  const Buffer& input = *convolution_.input;
  require(convolution_.taps.size() % input.width() == 0, "the taps' width is not the input's");
  require(convolution_.output && convolution_.output != convolution_.input, "the output must not be the input");
  for (const BufferPtr& buffer : {convolution_.input_gate, convolution_.output_gate, convolution_.output}) {
    require(!buffer || (buffer->width() == input.width() && buffer->rows() >= input.rows()),
            "a gate's or the output's shape is not the input's");
  }
  taps_.resize(tap_count_ * stride_);
  for (int tap = 0; tap < tap_count_; ++tap) {
    std::copy_n(convolution_.taps.data() + tap * input.width(), input.width(), taps_.data() + tap * stride_);
  }
}

size_t Convolve::slot_floats(int channels, int taps, int max_draft) {
  require(channels > 0 && taps > 0 && taps <= kMaxTaps && max_draft >= 0, "a convolution's shape is out of range");
  return size_t(std::max(taps - 1 + max_draft, 1)) * round_up(channels, Buffer::kPadding);
}

void Convolve::run(ThreadPool& pool, Batch& batch) {
  require(batch.size() <= convolution_.input->rows(), "the input has too few rows");
  const std::vector<StateRun> runs = slots_.advance(batch);
  const int run_count = static_cast<int>(runs.size());
  const int for_each_thread = stride_ * run_count / pool.size() / Buffer::kPadding * Buffer::kPadding;
  const int channels = std::clamp(for_each_thread, Buffer::kPadding, kMostTaskChannels);
  const int tasks = ceil_div(stride_, channels);
  pool.run(run_count * tasks, [&](int task, Scratch& scratch) {
    const int first = task % tasks * channels;
    convolve(runs[task / tasks], first, std::min(channels, stride_ - first), scratch);
  });
}

void Convolve::convolve(const StateRun& run, int first_channel, int count, Scratch& scratch) const {
  const int past = tap_count_ - 1;

  // The past inputs are copied, as the target may be the source.
  float* history = scratch.get<float>(past * count);
  if (!run.source) std::fill_n(history, past * count, 0.0f);
  for (int i = 0; run.source && i < past; ++i) {
    copy_span(run.source + (run.accepted + i) * stride_ + first_channel, count, history + i * count);
  }
  // The past inputs, then the chunk's own.
  const auto input = [&](int index) {
    if (index < past) return history + index * count;
    return convolution_.input->row(run.first_row + index - past) + first_channel;
  };

  for (int token = 0; token < run.rows(); ++token) {
    const int row = run.first_row + token;
    if (convolution_.input_gate) {
      const float* gate = convolution_.input_gate->row(row) + first_channel;
      float* own = input(past + token);
      for (int i = 0; i < count; i += kLanes) store(own + i, load<F32>(own + i) * load<F32>(gate + i));
    }
    const float* inputs[kMaxTaps];
    for (int tap = 0; tap < tap_count_; ++tap) inputs[tap] = input(token + tap);
    write_row(row, first_channel, count, inputs);
  }

  for (int i = 0; i < past + run.drafted; ++i) {
    copy_span(input(run.sure + i), count, run.target + i * stride_ + first_channel);
  }
}

// `inputs` has a row for each tap.
void Convolve::write_row(int row, int first_channel, int count, const float* const* inputs) const {
  constexpr int kVectors = 4;  // side by side, as one vector's chain of operations would leave the CPU idle
  static_assert(Buffer::kPadding % (kVectors * kLanes) == 0);
  const float* gate = convolution_.output_gate ? convolution_.output_gate->row(row) + first_channel : nullptr;
  float* output = convolution_.output->row(row) + first_channel;

  for (int first = 0; first < count; first += kVectors * kLanes) {
    F32 sums[1][kVectors];
    clear(sums);
    for (int tap = 0; tap < tap_count_; ++tap) {
      const float* weights = taps_.data() + tap * stride_ + first_channel + first;
      unroll<kVectors>(HEADRACE_LAMBDA(auto v) {
        sums[0][v] = fma(load<F32>(weights + v * kLanes), load<F32>(inputs[tap] + first + v * kLanes), sums[0][v]);
      });
    }
    unroll<kVectors>(HEADRACE_LAMBDA(auto v) {
      F32 x = sums[0][v];
      if (convolution_.silu) x = silu(x);
      if (gate) x *= load<F32>(gate + first + v * kLanes);
      store(output + first + v * kLanes, x);
    });
  }
}

}  // namespace headrace
