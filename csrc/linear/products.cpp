#include "linear/products.h"

#include "linear/matrix_tiles.h"
#include "linear/vector_tiles.h"

namespace headrace {
namespace {

// Enough that the last task to finish leaves the others idle only briefly. Tile registers need many rows in each.
constexpr int kTasksPerThread = kMatrixTiles ? 4 : 16;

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
            .prefetcher = {matrix.weights(panel)}};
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
void multiply_panel(const Cut& cut, int panel, int first_row, const RoundedRows& inputs, Scratch& scratch) {
  const Product& product = *cut.product;
  const Matrix& matrix = *product.matrix;
  const MatrixLayout& layout = matrix.layout();
  const int blocks = inputs.blocks(), rows = std::min(cut.task_rows, product.rows - first_row);
  const bool in_tile_registers = suits_tile_registers(layout, product.rows);
  const auto turns = [&](int count) {
    return blocks * (in_tile_registers ? ceil_div(count, kBundleRows) : vector_tiles(count));
  };

  Tile tile = tile_of(product, blocks, panel, 1, 1, scratch);
  tile.out += first_row * tile.out_stride;
  const uint8_t* next = panel + 1 < layout.panels() ? matrix.panel(panel + 1) : cut.following;
  tile.prefetcher = Prefetcher::over(next, tile.weight_step, turns(product.rows), turns(first_row));
  (in_tile_registers ? multiply_in_tile_registers : multiply_in_vectors)(layout, tile, inputs,
                                                                         product.first_slot + first_row, rows);
}

void run_task(const Cut& cut, int task, const RoundedRows& inputs, Scratch& scratch) {
  const Product& product = *cut.product;
  if (cut.streams == 1) {
    const int splits = ceil_div(product.rows, cut.task_rows);
    return multiply_panel(cut, task / splits, task % splits * cut.task_rows, inputs, scratch);
  }
  // A core reads several streams of memory faster than one. A panel that the parts leave over is a task of its own.
  const MatrixLayout& layout = product.matrix->layout();
  const int part = layout.panels() / cut.streams;
  if (task >= part) return multiply_panel(cut, task + part * (cut.streams - 1), 0, inputs, scratch);
  const Tile tile = tile_of(product, inputs.blocks(), task, cut.streams, part, scratch);
  multiply_streams(layout, tile, inputs, product.first_slot, product.rows);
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
    const int task_rows = round_up(ceil_div(product.rows, splits), kBundleRows);
    if (!cuts.empty()) cuts.back().following = product.matrix->panel(0);
    cuts.push_back({&product, product.matrix->panel(panels), tasks, streams, task_rows});
    tasks += (panels / streams + panels % streams) * ceil_div(product.rows, task_rows);
  }
  return tasks;
}

// Tile registers read their inputs too fast for any cache but the core's own. So all panels go by one band of rows
// before the next band begins.
std::vector<Product> in_bands(const std::vector<Product>& products, const MatrixLayout& form) {
  constexpr int kBandBytes = 1 << 20;
  const int most_rows = std::clamp(kBandBytes / form.inputs, 64, 128);
  std::vector<Product> bands;
  for (const Product& product : products) {
    const int band_rows = round_up(ceil_div(product.rows, ceil_div(product.rows, most_rows)), kBundleRows);
    for (int row = 0; row < product.rows; row += band_rows) bands.push_back(product.part(row, band_rows));
  }
  if (bands.size() > products.size()) std::ranges::stable_sort(bands, {}, &Product::first_slot);
  return bands;
}

}  // namespace

void multiply(ThreadPool& pool, const RoundedRows& inputs, std::vector<Product> products) {
  if (products.empty()) return;
  if (kMatrixTiles) products = in_bands(products, inputs.layout());
  std::vector<Cut> cuts;
  cuts.reserve(products.size());
  const int tasks = cut_into_tasks(products, pool.size(), cuts);
  pool.run(tasks, [&](int task, Scratch& scratch) {
    const auto has_begun = [task](const Cut& cut) { return cut.first_task <= task; };
    const Cut& cut = *(std::partition_point(cuts.begin(), cuts.end(), has_begun) - 1);
    run_task(cut, task - cut.first_task, inputs, scratch);
  });
}

}  // namespace headrace
