#include "linear/linear.h"

#include "linear/tiles.h"

namespace headrace {
namespace {

constexpr int kTasksPerThread = 16;  // enough that the last task to finish leaves the others idle only briefly
// Up to this many rows wait on memory alone, and read it as several streams. With AVX-512 one stream is faster.
constexpr int kFewRows = kLanes < 16 ? 2 : 0;

// The tile of row 0 and `count` panels, which are `step` apart from `panel` on.
Tile tile_of(const Projection& projection, int blocks, int panel, int count, int step, Scratch& scratch) {
  const Matrix& matrix = *projection.matrix;
  const MatrixLayout& layout = matrix.layout();
  const size_t weight_step = matrix.panel(step) - matrix.panel(0), output = panel * kPanelWidth;
  Tile tile{.blocks = blocks,
            .weights = matrix.weights(panel),
            .weight_step = weight_step,
            .scales = reinterpret_cast<const float*>(matrix.panel(panel)),
            .offsets = nullptr,
            .factor_step = weight_step / sizeof(float),
            .bias = projection.bias.empty() ? nullptr : &projection.bias[output],
            .out = projection.output->row(0) + output,
            .out_step = size_t(step) * kPanelWidth,
            .out_stride = projection.output->stride(),
            .accumulate = projection.accumulate,
            .prefetcher = {}};
  if (layout.is_coded()) {
    tile.factor_step = blocks * kPanelWidth;
    float *scales = scratch.get<float>(2 * count * tile.factor_step), *offsets = scales + count * tile.factor_step;
    for (int i = 0; i < count; ++i) {
      matrix.expand_factor(false, panel + i * step, scales + i * tile.factor_step);
      if (layout.offset) matrix.expand_factor(true, panel + i * step, offsets + i * tile.factor_step);
    }
    tile.scales = scales;
    tile.offsets = offsets;
  }
  return tile;
}

// One panel times `rows` rows from `first_row`, while the share of the next panel that matches those rows is fetched.
template <typename Block>
void multiply_panel(const Projection& projection, int panel, const Block* inputs, int first_row, int rows, int all_rows,
                    Scratch& scratch) {
  const Matrix& matrix = *projection.matrix;
  const int blocks = matrix.layout().padded_inputs() / Block::kSize;
  Tile tile = tile_of(projection, blocks, panel, 1, 1, scratch);

  const int bytes_per_block = ceil_div(tile.weight_step, size_t(blocks) * ceil_div(all_rows, kTileRows));
  const int fetches = ceil_div(bytes_per_block, kCacheLine), step = ceil_div(bytes_per_block, fetches);
  tile.prefetcher = {matrix.panel(panel + 1) + size_t(first_row / kTileRows) * blocks * fetches * step, fetches, step};

  float* out = tile.out;
  for (int row = first_row; row < first_row + rows; row += kTileRows) {
    tile.out = out + row * tile.out_stride;
    with_constant<kTileRows>(first_row + rows - row, [&](auto count) {
      multiply_tile<count, 1>(matrix.layout(), tile, inputs + size_t(row) * blocks);
    });
  }
}

// Calls body(projection, task, scratch) for each of the tasks_of(projection) tasks of every projection, as one job.
template <typename Count, typename Body>
void run_tasks(ThreadPool& pool, const std::vector<Projection>& projections, Count tasks_of, Body body) {
  int tasks = 0;
  for (const Projection& projection : projections) tasks += tasks_of(projection);
  pool.run(tasks, [&](int task, Scratch& scratch) {
    const Projection* projection = projections.data();
    for (; task >= tasks_of(*projection); ++projection) task -= tasks_of(*projection);
    body(*projection, task, scratch);
  });
}

int panels_of(const Projection& projection) { return projection.matrix->layout().panels(); }

// A task is a panel; where those are too few to balance the threads, it is some of the rows of one.
template <typename Block>
void multiply_rows(ThreadPool& pool, const std::vector<Projection>& projections, int panels, const Block* inputs,
                   int rows) {
  const int task_rows = round_up(ceil_div(rows, ceil_div(kTasksPerThread * pool.size(), panels)), kTileRows);
  const int splits = ceil_div(rows, task_rows);
  run_tasks(
      pool, projections, [&](const Projection& projection) { return panels_of(projection) * splits; },
      [&](const Projection& projection, int task, Scratch& scratch) {
        const int first_row = task % splits * task_rows;
        multiply_panel(projection, task / splits, inputs, first_row, std::min(task_rows, rows - first_row), rows,
                       scratch);
      });
}

// A core reads several streams of memory faster than one, so the matrix is cut into parts, and a task is a panel of
// each. A panel that is left over is a task of its own.
template <int Rows, typename Block>
void multiply_few_rows(ThreadPool& pool, const std::vector<Projection>& projections, const Block* inputs) {
  constexpr int kParts = kTileRows / Rows;
  run_tasks(
      pool, projections, [](const Projection& each) { return panels_of(each) / kParts + panels_of(each) % kParts; },
      [&](const Projection& projection, int task, Scratch& scratch) {
        const MatrixLayout& layout = projection.matrix->layout();
        const int part = layout.panels() / kParts;
        if (task >= part) return multiply_panel(projection, task + part * (kParts - 1), inputs, 0, Rows, Rows, scratch);
        Tile tile = tile_of(projection, layout.padded_inputs() / Block::kSize, task, kParts, part, scratch);
        multiply_tile<Rows, kParts>(layout, tile, inputs);
      });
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
  for (const Projection& projection : projections_) panels += panels_of(projection);
  if constexpr (kFewRows > 0) {
    if (rows <= kFewRows && panels * rows / kTileRows >= 2 * pool.size())
      return with_constant<kFewRows>(rows, [&](auto count) { multiply_few_rows<count>(pool, projections_, inputs); });
  }
  multiply_rows(pool, projections_, panels, inputs, rows);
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
