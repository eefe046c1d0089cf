// The operations that work on each row by itself, and multiply no matrix.
#pragma once

#include "linear/matrix.h"
#include "linear/sink.h"
#include "linear/source.h"
#include "runtime/program.h"

namespace headrace {

// gain * table[token] + positions[position] + segments[segment]. The last two may be null.
class Embed final : public Op {
 public:
  Embed(std::shared_ptr<Matrix> table, BufferPtr output, float gain, BufferPtr positions, BufferPtr segments);

  void check(const Batch& batch) const;  // that every row has something to look up
  void run(ThreadPool& pool, Batch& batch) override;

 private:
  std::shared_ptr<Matrix> table_;
  RowSink sink_;
  BufferPtr positions_, segments_;
};

// Stores a source's rows. It may work in place.
class Transfer final : public Op {
 public:
  Transfer(RowSource source, RowSink sink);

  void run(ThreadPool& pool, Batch& batch) override { apply(pool, 0, batch.size()); }

  // Takes `rows` of the source's rows from `first` to the sink's first rows.
  void apply(ThreadPool& pool, int first, int rows) const;

 private:
  RowSource source_;
  RowSink sink_;
};

// outputs[i] = norm(slice i of `normed`) + slice i of `added`
class SplitSlices final : public Op {
 public:
  SplitSlices(BufferPtr normed, Norm norm, BufferPtr added, std::vector<BufferPtr> outputs);
  void run(ThreadPool& pool, Batch& batch) override;

 private:
  BufferPtr normed_;
  Norm norm_;
  BufferPtr added_;
  std::vector<BufferPtr> outputs_;
};

}  // namespace headrace
