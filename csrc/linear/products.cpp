#include "linear/products.h"

#include "linear/tiles.h"

namespace headrace {
namespace {

constexpr int kTasksPerThread = 16;  // enough that the last task to finish leaves the others idle only briefly
// Up to this many rows wait on memory alone, and read it as several streams. With AVX-512 one stream is faster.
constexpr int kFewRows = kLanes < 16 ? 2 : 0;

// How one product is cut into tasks.
struct Cut {
  const Product* product;
  const uint8_t* following;  // the weights that are likely to be read after its own
  int first_task;
  int streams;    // if more than 1, the matrix is in this many parts, and a task is a panel of each
  int task_rows;  // otherwise a task is this many rows of one panel
};

// The tile of the product's first row and `count` panels, which are `step` apart from `panel` on.
Tile tile_of(const Product& product, int blocks, int panel, int count, int step, Scratch& scratch) {
  const Matrix& matrix = *product.matrix;
  const MatrixLayout& layout = matrix.layout();
  const size_t weight_step = matrix.panel(step) - matrix.panel(0), output = panel * kPanelWidth;
  Tile tile{.blocks = blocks,
            .weights = matrix.weights(panel),
            .weight_step = weight_step,
            .table = matrix.code_table(),
            .scales = reinterpret_cast<const float*>(matrix.panel(panel)),
            .offsets = nullptr,
            .factor_step = weight_step / sizeof(float),
            .bias = product.bias ? product.bias + output : nullptr,
            .out = product.out + output,
            .out_step = size_t(step) * kPanelWidth,
            .out_stride = product.out_stride,
            .out_scale = product.scale,
            .accumulate = product.adds,
            .prefetcher = {matrix.weights(panel), 1, 0}};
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

// One panel times a task's rows from `first_row`, while the share of the next panel that matches those rows is fetched.
template <typename Block>
void multiply_panel(const Cut& cut, int panel, int first_row, const RoundedRows& inputs, Scratch& scratch) {
  const Product& product = *cut.product;
  const Matrix& matrix = *product.matrix;
  const int blocks = inputs.blocks();
  Tile tile = tile_of(product, blocks, panel, 1, 1, scratch);

  const uint8_t* next = panel + 1 < matrix.layout().panels() ? matrix.panel(panel + 1) : cut.following;
  const int bytes_per_block = ceil_div(tile.weight_step, size_t(blocks) * ceil_div(product.rows, kTileRows));
  const int fetches = ceil_div(bytes_per_block, kCacheLine), step = ceil_div(bytes_per_block, fetches);
  tile.prefetcher = {next + size_t(first_row / kTileRows) * blocks * fetches * step, fetches, step};

  float* out = tile.out;
  const int end_row = std::min(product.rows, first_row + cut.task_rows);
  for (int row = first_row; row < end_row; row += kTileRows) {
    tile.out = out + row * tile.out_stride;
    with_constant<kTileRows>(end_row - row, [&](auto count) {
      multiply_tile<count, 1>(matrix.layout(), tile, inputs.first_block<Block>(product.first_slot + row));
    });
  }
}

// A core reads several streams of memory faster than one. A panel that the parts leave over is a task of its own.
template <int Rows, typename Block>
void multiply_streams(const Cut& cut, int task, const RoundedRows& inputs, Scratch& scratch) {
  constexpr int kStreams = kTileRows / Rows;
  const Product& product = *cut.product;
  const MatrixLayout& layout = product.matrix->layout();
  const int part = layout.panels() / kStreams;
  if (task >= part) return multiply_panel<Block>(cut, task + part * (kStreams - 1), 0, inputs, scratch);
  Tile tile = tile_of(product, inputs.blocks(), task, kStreams, part, scratch);
  multiply_tile<Rows, kStreams>(layout, tile, inputs.first_block<Block>(product.first_slot));
}

template <typename Block>
void run_task(const Cut& cut, int task, const RoundedRows& inputs, Scratch& scratch) {
  if constexpr (kFewRows > 0) {
    if (cut.streams > 1) {
      return with_constant<kFewRows>(cut.product->rows,
                                     [&](auto rows) { multiply_streams<rows, Block>(cut, task, inputs, scratch); });
    }
  }
  const int splits = ceil_div(cut.product->rows, cut.task_rows);
  multiply_panel<Block>(cut, task / splits, task % splits * cut.task_rows, inputs, scratch);
}

// A task is a panel; where those are too few to balance the threads, it is some of the rows of one.
// Returns the number of tasks.
int cut_into_tasks(const std::vector<Product>& products, int threads, std::vector<Cut>& cuts) {
  int all_panels = 0;
  for (const Product& product : products) all_panels += product.matrix->layout().panels();
  const int splits = ceil_div(kTasksPerThread * threads, all_panels);

  int tasks = 0;
  for (const Product& product : products) {
    const int panels = product.matrix->layout().panels();
    const bool has_streams = product.rows <= kFewRows && all_panels * product.rows / kTileRows >= 2 * threads;
    const int streams = has_streams ? kTileRows / product.rows : 1;
    const int task_rows = round_up(ceil_div(product.rows, splits), kTileRows);
    if (!cuts.empty()) cuts.back().following = product.matrix->panel(0);
    cuts.push_back({&product, product.matrix->panel(panels), tasks, streams, task_rows});
    tasks += (panels / streams + panels % streams) * ceil_div(product.rows, task_rows);
  }
  return tasks;
}

}  // namespace

void multiply(ThreadPool& pool, const RoundedRows& inputs, const std::vector<Product>& products) {
  if (products.empty()) return;
  std::vector<Cut> cuts;
  cuts.reserve(products.size());
  const int tasks = cut_into_tasks(products, pool.size(), cuts);
  with_block_type(inputs.layout(), [&]<typename Block>(Block*) {
    pool.run(tasks, [&](int task, Scratch& scratch) {
      const auto has_begun = [task](const Cut& cut) { return cut.first_task <= task; };
      const Cut& cut = *(std::partition_point(cuts.begin(), cuts.end(), has_begun) - 1);
      run_task<Block>(cut, task - cut.first_task, inputs, scratch);
    });
  });
}

}  // namespace headrace
