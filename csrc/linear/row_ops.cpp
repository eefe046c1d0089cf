#include "linear/row_ops.h"

namespace headrace {
namespace {

constexpr int kTaskRows = 4;

}  // namespace

Embed::Embed(std::shared_ptr<Matrix> table, BufferPtr output, float gain, BufferPtr positions, BufferPtr segments)
    : table_(std::move(table)),
      sink_{std::move(output), gain},
      positions_(std::move(positions)),
      segments_(std::move(segments)) {
  for (const BufferPtr& buffer : {sink_.buffer, positions_, segments_}) {
    require(!buffer || buffer->width() == table_->layout().inputs, "a buffer's width is not the table's");
  }
}

void Embed::check(const Batch& batch) const {
  require(batch.size() <= sink_.buffer->rows(), "the output has too few rows");
  for (const Batch::Row& row : batch.rows) {
    require(row.token >= 0 && row.token < table_->layout().outputs, "a token is not in the vocabulary");
    require(!positions_ || row.position < positions_->rows(), "a position is beyond those that the model has");
    require(!segments_ || row.segment < segments_->rows(), "the model has no segment for the second text of a pair");
  }
}

void Embed::run(ThreadPool& pool, Batch& batch) {
  check(batch);
  const RowSink sum{sink_.buffer, 1, true};
  pool.run_rows(batch.size(), kTaskRows, [&](int index, Scratch&) {
    const Batch::Row& row = batch.rows[index];
    float* out = sink_.buffer->row(index);
    table_->read_row(row.token, out);
    sink_.write(index, out);
    if (segments_) sum.write(index, segments_->row(row.segment));
    if (positions_) sum.write(index, positions_->row(row.position));
  });
}

Transfer::Transfer(RowSource source, RowSink sink) : source_(std::move(source)), sink_(std::move(sink)) {
  require(source_.width() == sink_.buffer->width(), "the output's width is not the input's");
}

void Transfer::apply(ThreadPool& pool, int first, int rows) const {
  require(first >= 0 && rows >= 0 && rows <= source_.rows() - first, "the input has too few rows");
  require(rows <= sink_.buffer->rows(), "the output has too few rows");
  pool.run_rows(rows, kTaskRows, [&](int row, Scratch& scratch) {
    sink_.write(row, source_.row(first + row, scratch.get<float>(source_.padded_width())));
  });
}

SplitSlices::SplitSlices(BufferPtr normed, Norm norm, BufferPtr added, std::vector<BufferPtr> outputs)
    : normed_(std::move(normed)), norm_(std::move(norm)), added_(std::move(added)), outputs_(std::move(outputs)) {
  const int width = norm_.width() * static_cast<int>(outputs_.size());
  require(normed_->width() == width && added_->width() == width, "the inputs are not as wide as all the slices");
  for (const BufferPtr& output : outputs_)
    require(output->width() == norm_.width(), "a slice's width is not the norm's");
}

void SplitSlices::run(ThreadPool& pool, Batch& batch) {
  require(batch.size() <= std::min(normed_->rows(), added_->rows()), "the input has too few rows");
  for (const BufferPtr& output : outputs_) require(batch.size() <= output->rows(), "an output has too few rows");
  const int width = norm_.width();
  pool.run_rows(batch.size(), kTaskRows, [&](int row, Scratch&) {
    for (size_t slice = 0; slice < outputs_.size(); ++slice) {
      float* out = outputs_[slice]->row(row);
      std::copy_n(normed_->row(row) + slice * width, width, out);
      norm_.apply(out, out);
      const float* added = added_->row(row) + slice * width;
      for (int i = 0; i < width; ++i) out[i] += added[i];
      std::fill(out + width, out + outputs_[slice]->padded_width(), 0.0f);
    }
  });
}

}  // namespace headrace
