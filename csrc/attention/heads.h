// Rotary position embedding, and what is done to a head of queries, keys or values before it is used.
#pragma once

#include "runtime/program.h"

namespace headrace {

// A head's size as the kernels hold it, with zeros at its end: a whole number of any instruction set's vectors.
constexpr int head_width(int size) { return round_up(size, 16); }

constexpr int kRowsAhead = 2;  // how early a row's heads are fetched, which are often in another core's cache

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

// The queries, the keys or the values of a batch.
class Heads {
 public:
  // `source` is [rows, heads * size]. Each head gets an RMS norm, unless `norm_weight` is empty. Then as many of its
  // first channels are turned as `angles` has columns, unless that is null.
  Heads(BufferPtr source, int size, BufferPtr angles, std::vector<float> norm_weight, float norm_eps);

  int size() const { return size_; }
  int width() const { return head_width(size_); }
  int count() const { return source_->width() / size_; }
  int rows() const { return angles_ ? std::min(source_->rows(), angles_->rows()) : source_->rows(); }

  const float* raw(int row, int head) const { return source_->row(row) + head * size_; }

  // Writes one head as width() floats.
  void read(int row, int head, float* out) const;
  void prefetch(int row, int head) const;

 private:
  void turn(int row, float* head) const;

  BufferPtr source_;
  int size_;
  BufferPtr angles_;
  std::vector<float> norm_weight_;
  float norm_eps_;
};

}  // namespace headrace
