#include "linear/linear.h"

namespace headrace {

Projections::Projections(std::vector<Projection> projections, std::vector<int> order, std::vector<float> gains)
    : projections_(std::move(projections)), order_(std::move(order)), gains_(std::move(gains)) {
  require(!projections_.empty(), "a linear operation needs a matrix");
  require(order_.empty() || int(order_.size()) == input_form().inputs, "the order's length is not the matrix's");
  if (!order_.empty()) order_.resize(input_form().padded_inputs(), -1);
  require(gains_.empty() || int(gains_.size()) == input_form().inputs, "there is not one gain for each input");
  if (!gains_.empty()) gains_.resize(input_form().padded_inputs());
  for (Projection& projection : projections_) {
    const MatrixLayout& layout = projection.matrix->layout();
    require(same_input_form(layout, input_form()), "the matrices need their input in different forms");
    require(projection.sink.buffer->width() == layout.outputs, "the output's width is not the matrix's");
    require(projection.bias.empty() || int(projection.bias.size()) == layout.outputs,
            "the bias's width is not the matrix's");
    if (!projection.bias.empty()) projection.bias.resize(layout.panels() * kPanelWidth);
  }
}

bool Projections::fills(const RowSource& source) const {
  std::vector<const Buffer*> wanted = {source.gate(), source.buffer()};
  std::erase(wanted, nullptr);
  return std::ranges::equal(projections_, wanted, [](const Projection& projection, const Buffer* buffer) {
    return projection.sink.buffer.get() == buffer && !projection.sink.adds;
  });
}

void Projections::check_source(const RowSource& source) const {
  require(!order_.empty() || source.width() == input_form().inputs, "the input's width is not the matrix's");
  for (int column : order_)
    require(column >= -1 && column < source.width(), "the order names a column that is not there");
}

void Projections::check_room(int rows) const {
  for (const Projection& projection : projections_) {
    require(rows <= projection.sink.buffer->rows(), "an output has too few rows");
  }
}

void Projections::round_row(const RowSource& source, int row, const RoundedRows& rounded, int slot,
                            Scratch& scratch) const {
  float* work = scratch.get<float>(source.padded_width() + order_.size());
  const float* values = source.row(row, work);
  if (!order_.empty()) {
    work += source.padded_width();
    for (size_t k = 0; k < order_.size(); ++k) work[k] = order_[k] < 0 ? 0 : values[order_[k]];
    values = work;
  }
  if (!gains_.empty()) {
    const float* gains = gains_.data();
    const int length = static_cast<int>(gains_.size());
    for (int k = 0; k < length; k += kLanes) store(work + k, load<F32>(values + k) * load<F32>(gains + k));
    values = work;
  }
  rounded.write(slot, values, work);
}

void Projections::list_products(int first_slot, int rows, std::vector<Product>& products) const {
  for (const auto& [matrix, sink, bias] : projections_) {
    products.push_back({.matrix = matrix.get(),
                        .bias = bias.empty() ? nullptr : bias.data(),
                        .first_slot = first_slot,
                        .rows = rows,
                        .out = sink.buffer->row(first_slot),
                        .out_stride = sink.buffer->stride(),
                        .scale = sink.scale,
                        .adds = sink.adds});
  }
}

void LinearOp::run(ThreadPool& pool, Batch& batch) {
  std::vector<Product> all = products(batch);
  if (!all.empty()) multiply(pool, round(pool, batch), std::move(all));
}

Linear::Linear(RowSource source, Projections projections)
    : LinearOp(std::move(source)), projections_(std::move(projections)) {
  projections_.check_source(this->source());
}

void Linear::apply(ThreadPool& pool, int first, int rows) const {
  std::vector<Product> all = products(first, rows);
  if (!all.empty()) multiply(pool, round(pool, first, rows), std::move(all));
}

std::vector<Product> Linear::products(int first, int rows) const {
  require(first >= 0 && rows >= 0 && rows <= source().rows() - first, "the input has too few rows");
  projections_.check_room(rows);
  std::vector<Product> products;
  if (rows > 0) projections_.list_products(0, rows, products);
  return products;
}

RoundedRows Linear::round(ThreadPool& pool, int first, int rows) const {
  const RoundedRows rounded(input_form(), rows, pool.shared_scratch());
  pool.run_rows(rows, kVectorRows, [&](int row, Scratch& scratch) {
    projections_.round_row(source(), first + row, rounded, row, scratch);
  });
  return rounded;
}

}  // namespace headrace
