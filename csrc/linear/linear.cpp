#include "linear/linear.h"

#include "linear/tiles.h"

namespace headrace {
namespace {

constexpr int kTasksPerThread = 16;  // enough that the last task to finish leaves the others idle only briefly

// One panel times `rows` rows from `first_row`, while the share of the next panel that matches those rows is fetched.
template <typename Block>
void multiply_panel(const Projection& projection, int panel, const Block* inputs, int first_row, int rows, int all_rows,
                    Scratch& scratch) {
  const Matrix& matrix = *projection.matrix;
  const MatrixLayout& layout = matrix.layout();
  const int blocks = layout.padded_inputs() / Block::kSize;
  const uint8_t *weights = matrix.panel(panel) + layout.weights_at(), *next = matrix.panel(panel + 1);

  const float *scales = reinterpret_cast<const float*>(matrix.panel(panel)), *offsets = scales;
  if (layout.is_coded()) {
    float* expanded = scratch.get<float>(2 * blocks * kPanelWidth);
    matrix.expand_factor(false, panel, expanded);
    if (layout.offset) matrix.expand_factor(true, panel, expanded + blocks * kPanelWidth);
    scales = expanded;
    offsets = expanded + blocks * kPanelWidth;
  }

  const int lane_bytes = layout.is_float() ? float_bytes(layout.storage) : 4;
  const int blocks_per_tile = blocks * (kPanelWidth / kTileWidth);
  const int lines =
      ceil_div((next - matrix.panel(panel)) / kCacheLine, blocks_per_tile * ceil_div(all_rows, kTileRows));
  Prefetcher prefetcher{next + size_t(first_row / kTileRows) * blocks_per_tile * lines * kCacheLine, lines};

  for (int row = first_row; row < first_row + rows; row += kTileRows) {
    for (int column = 0; column < kPanelWidth; column += kTileWidth) {
      const int output = panel * kPanelWidth + column;
      Tile tile{blocks,
                weights + column * lane_bytes,
                scales + column,
                offsets + column,
                projection.bias.empty() ? nullptr : &projection.bias[output],
                projection.output->row(row) + output,
                projection.output->stride(),
                projection.accumulate,
                prefetcher};
      with_constant<kTileRows>(first_row + rows - row,
                               [&](auto count) { multiply_tile<count>(layout, tile, inputs + size_t(row) * blocks); });
      prefetcher = tile.prefetcher;
    }
  }
}

}  // namespace

bool same_input_form(const MatrixLayout& a, const MatrixLayout& b) {
  if (a.inputs != b.inputs) return false;
  return (a.is_float() && b.is_float()) || (a.storage == b.storage && a.block() == b.block() && a.zero == b.zero);
}

Linear::Linear(LinearInput input, std::vector<Projection> projections)
    : input_(std::move(input)), projections_(std::move(projections)) {
  require(!projections_.empty(), "a linear operation needs a matrix");
  const MatrixLayout& first = projections_[0].matrix->layout();
  const int width = input_.source->width();
  require(first.inputs == (input_.order.empty() ? width : int(input_.order.size())),
          "the input's width is not the matrix's");
  require(!input_.gate || input_.gate->width() == width, "the gate's width is not the input's");
  require(input_.norm_weight.empty() || int(input_.norm_weight.size()) == width, "the norm's width is not the input's");
  for (int column : input_.order) require(column >= -1 && column < width, "the order names a column that is not there");
  if (!input_.norm_weight.empty()) input_.norm_weight.resize(input_.source->padded_width());
  if (!input_.order.empty()) input_.order.resize(first.padded_inputs(), -1);

  for (Projection& projection : projections_) {
    const MatrixLayout& layout = projection.matrix->layout();
    require(same_input_form(layout, first), "the matrices need their input in different forms");
    require(projection.output->width() == layout.outputs, "the output's width is not the matrix's");
    require(projection.bias.empty() || int(projection.bias.size()) == layout.outputs,
            "the bias's width is not the matrix's");
    if (!projection.bias.empty()) projection.bias.resize(layout.panels() * kPanelWidth);
  }
}

const float* Linear::input_row(int row, Scratch& scratch) const {
  const MatrixLayout& layout = projections_[0].matrix->layout();
  const int length = input_.source->padded_width(), inputs = layout.padded_inputs();
  float* work = scratch.get<float>(length + inputs);
  const float* values = input_.source->row(row);
  if (input_.gate) {
    swiglu(input_.gate->row(row), values, length, work);
    values = work;
  }
  if (!input_.norm_weight.empty()) {
    rms_norm(values, input_.norm_weight.data(), input_.norm_eps, input_.source->width(), length, work);
    values = work;
  }
  if (!input_.order.empty()) {
    work += length;
    for (int k = 0; k < inputs; ++k) work[k] = input_.order[k] < 0 ? 0 : values[input_.order[k]];
    values = work;
  }
  if (layout.storage == Storage::kRotated8) {
    rotate(values, inputs, work);
    values = work;
  }
  return values;
}

void Linear::apply(ThreadPool& pool, int first, int rows) const {
  require(first >= 0 && rows >= 0 && rows <= input_.source->rows() - first, "the input has too few rows");
  require(!input_.gate || rows <= input_.gate->rows() - first, "the gate has too few rows");
  for (const Projection& projection : projections_)
    require(rows <= projection.output->rows(), "an output has too few rows");
  if (rows == 0) return;

  const MatrixLayout& layout = projections_[0].matrix->layout();
  with_block_type(layout, [&]<typename Block>(Block*) {
    const size_t blocks = layout.padded_inputs() / Block::kSize;
    Block* inputs = pool.shared_scratch().get<Block>(round_up(rows, kTileRows) * blocks);
    pool.run_rows(rows, kTileRows, [&](int row, Scratch& scratch) {
      const float* values = input_row(first + row, scratch);
      Block* out = inputs + row / kTileRows * kTileRows * blocks + row % kTileRows;
      for (size_t block = 0; block < blocks; ++block)
        out[block * kTileRows].fill(values + block * Block::kSize, layout.zero);
    });
    multiply(pool, inputs, rows);
  });
}

template <typename Block>
void Linear::multiply(ThreadPool& pool, const Block* inputs, int rows) const {
  int panels = 0;
  for (const Projection& projection : projections_) panels += projection.matrix->layout().panels();
  // A task is a panel; where those are too few to balance the threads, it is some of the rows of one.
  const int task_rows = round_up(ceil_div(rows, ceil_div(kTasksPerThread * pool.size(), panels)), kTileRows);
  const int splits = ceil_div(rows, task_rows);

  pool.run(panels * splits, [&](int task, Scratch& scratch) {
    const Projection* projection = projections_.data();
    int panel = task / splits;
    for (; panel >= projection->matrix->layout().panels(); ++projection) panel -= projection->matrix->layout().panels();
    const int first_row = task % splits * task_rows;
    multiply_panel(*projection, panel, inputs, first_row, std::min(task_rows, rows - first_row), rows, scratch);
  });
}

Embed::Embed(std::shared_ptr<Matrix> table, BufferPtr output) : table_(std::move(table)), output_(std::move(output)) {
  require(output_->width() == table_->layout().inputs, "the output's width is not the table's");
}

void Embed::run(ThreadPool& pool, Batch& batch) {
  require(batch.size() <= output_->rows(), "the output has too few rows");
  for (const Batch::Row& row : batch.rows) {
    require(row.token >= 0 && row.token < table_->layout().outputs, "a token is not in the vocabulary");
  }
  pool.run_rows(batch.size(), 4, [&](int row, Scratch&) {
    std::fill(output_->row(row) + output_->width(), output_->row(row) + output_->padded_width(), 0.0f);
    table_->read_row(batch.rows[row].token, output_->row(row));
  });
}

}  // namespace headrace
