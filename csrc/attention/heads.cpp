#include "attention/heads.h"

#include "simd/prefetch.h"
#include "simd/rows.h"
#include "simd/spans.h"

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

Heads::Heads(BufferPtr source, int size, BufferPtr angles, std::vector<float> norm_weight, float norm_eps)
    : source_(std::move(source)),
      size_(size),
      angles_(std::move(angles)),
      norm_weight_(std::move(norm_weight)),
      norm_eps_(norm_eps) {
  require(size > 0 && source_->width() % size == 0, "the source is not a whole number of heads");
  require(!angles_ || (angles_->width() <= size && angles_->width() % 2 == 0), "the angles do not suit a head");
  require(norm_weight_.empty() || int(norm_weight_.size()) == size, "the norm's width is not a head's");
  if (!norm_weight_.empty()) norm_weight_.resize(width());
}

void Heads::read(int row, int head, float* out) const {
  copy_padded(raw(row, head), size_, width(), out);
  if (!norm_weight_.empty()) rms_norm(out, norm_weight_.data(), norm_eps_, size_, width(), out);
  if (angles_) turn(row, out);
}

void Heads::prefetch(int row, int head) const {
  prefetch_span<false>(raw(row, head), size_);
  if (angles_) prefetch_span<false>(angles_->row(row), angles_->width());
}

void Heads::turn(int row, float* head) const {
  const int half = angles_->width() / 2;
  const float* cosines = angles_->row(row);
  const float* sines = cosines + half;
  const auto turn_from = HEADRACE_LAMBDA(int i, auto like) {
    using T = decltype(like);
    const T a = load<T>(head + i), b = load<T>(head + half + i);
    const T cosine = load<T>(cosines + i), sine = load<T>(sines + i);
    store(head + i, a * cosine - b * sine);
    store(head + half + i, b * cosine + a * sine);
  };
  int i = 0;
  for (; i + kLanes <= half; i += kLanes) turn_from(i, F32{});
  for (; i < half; ++i) turn_from(i, float{});
}

}  // namespace headrace
