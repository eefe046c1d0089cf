#include "attention/rope.h"

#include "simd/rows.h"

namespace headrace {

RopeAngles::RopeAngles(std::vector<float> frequencies, float gain, BufferPtr output)
    : frequencies_(std::move(frequencies)), gain_(gain), output_(std::move(output)) {
  require(size_t(output_->width()) == 2 * frequencies_.size(), "the output needs two columns for each frequency");
}

void RopeAngles::run(ThreadPool& pool, Batch& batch) {
  require(batch.size() <= output_->rows(), "the output has too few rows");
  pool.run_rows(batch.size(), 8, [&](int row, Scratch&) {
    float *cosines = output_->row(row), *sines = cosines + frequencies_.size();
    for (size_t i = 0; i < frequencies_.size(); ++i) {
      const float angle = batch.rows[row].position * frequencies_[i];
      cosines[i] = std::cos(angle) * gain_;
      sines[i] = std::sin(angle) * gain_;
    }
  });
}

RotaryHeads::RotaryHeads(BufferPtr source, BufferPtr angles, std::vector<float> norm_weight, float norm_eps)
    : source_(std::move(source)),
      angles_(std::move(angles)),
      norm_weight_(std::move(norm_weight)),
      norm_eps_(norm_eps) {
  require(source_->width() % head_size() == 0, "the source is not a whole number of heads");
  require(norm_weight_.empty() || int(norm_weight_.size()) == head_size(), "the norm's width is not a head's");
  if (!norm_weight_.empty()) norm_weight_.resize(angles_->padded_width());
}

float RotaryHeads::quantize(int row, int head, int width, float* work, int16_t* out) const {
  const int size = head_size(), half = size / 2;
  const float* x = source_->row(row) + head * size;
  if (!norm_weight_.empty()) {
    float* normed = work + width;
    std::fill(std::copy_n(x, size, normed), normed + width, 0.0f);
    rms_norm(normed, norm_weight_.data(), norm_eps_, size, width, normed);
    x = normed;
  }

  const float *cosines = angles_->row(row), *sines = cosines + half;
  const auto turn = HEADRACE_LAMBDA(int i, auto like) {
    using T = decltype(like);
    const T a = load<T>(x + i), b = load<T>(x + half + i), cosine = load<T>(cosines + i), sine = load<T>(sines + i);
    store(work + i, a * cosine - b * sine);
    store(work + half + i, b * cosine + a * sine);
  };
  int i = 0;
  for (; i + kLanes <= half; i += kLanes) turn(i, F32{});
  for (; i < half; ++i) turn(i, float{});
  std::fill(work + size, work + width, 0.0f);

  const float length = std::max(std::sqrt(sum_of_squares(work, width)), 1e-15f), gain = kKeyLength / length;
  for (i = 0; i < width; i += kLanes) store_int16(out + i, round_to_int(load<F32>(work + i) * gain));
  return length * (1 / kKeyLength);
}

}  // namespace headrace
