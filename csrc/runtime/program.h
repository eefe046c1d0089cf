// A list of operations that Python has put together, run as one call.
#pragma once

#include <chrono>
#include <cstring>
#include <memory>
#include <vector>

#include "runtime/batch.h"
#include "runtime/thread_pool.h"

namespace headrace {

using BufferPtr = std::shared_ptr<Buffer>;

// Row i of an operation's buffers belongs to row i of the batch.
class Op {
 public:
  virtual ~Op() = default;
  virtual void run(ThreadPool& pool, Batch& batch) = 0;
};

class Program {
 public:
  explicit Program(std::vector<std::shared_ptr<Op>> ops)
      : ops_(std::move(ops)), seconds_(ops_.size()), jobs_(ops_.size()) {}

  void run(ThreadPool& pool, Batch& batch) {
    auto began = std::chrono::steady_clock::now();
    for (size_t index = 0; index < ops_.size() && batch.size() > 0; ++index) {
      ops_[index]->run(pool, batch);
      const auto ended = std::chrono::steady_clock::now();
      seconds_[index] += std::chrono::duration<double>(ended - began).count();
      jobs_[index] = pool.take_trace();
      began = ended;
    }
  }

  const std::vector<double>& seconds() const { return seconds_; }      // spent in each operation so far
  const std::vector<std::vector<Job>>& jobs() const { return jobs_; }  // of each one's last run, if that was traced

 private:
  std::vector<std::shared_ptr<Op>> ops_;
  std::vector<double> seconds_;
  std::vector<std::vector<Job>> jobs_;
};

// Drops the rows whose logits nobody wants, from the batch and from the buffers that later operations read.
class KeepRows final : public Op {
 public:
  explicit KeepRows(std::vector<BufferPtr> buffers) : buffers_(std::move(buffers)) {}

  void run(ThreadPool&, Batch& batch) override {
    for (const BufferPtr& buffer : buffers_) {
      require(batch.size() <= buffer->rows(), "the batch has more rows than a buffer");
      for (int row = 0, kept = 0; row < batch.size(); ++row) {
        if (!batch.rows[row].kept) continue;
        if (kept != row) std::memcpy(buffer->row(kept), buffer->row(row), buffer->padded_width() * sizeof(float));
        ++kept;
      }
    }
    batch.drop_unkept_rows();
  }

 private:
  std::vector<BufferPtr> buffers_;
};

}  // namespace headrace
