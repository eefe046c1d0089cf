#include "linear/products.h"

#include "linear/panels.h"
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

// One panel times a task's rows from `first_row`, while the share of the next panel that matches those rows is fetched.
void multiply_part(const Cut& cut, int panel, int first_row, bool fetches, const RoundedRows& inputs,
                   Scratch& scratch) {
  const Product& whole = *cut.product;
  const Product part = whole.part(first_row, cut.task_rows);
  const Tile tile = tile_of(part, inputs.blocks(), panel, 1, 1, scratch);
  const uint8_t* next = panel + 1 < whole.matrix->layout().panels() ? whole.matrix->panel(panel + 1) : cut.following;
  const size_t row_bytes = fetches ? ceil_div(tile.weight_step, whole.rows) : 0;
  multiply_panel(part, tile, inputs, {next + first_row * row_bytes, part.rows * row_bytes});
}

void run_task(const Cut& cut, int task, bool fetches, const RoundedRows& inputs, Scratch& scratch) {
  const Product& product = *cut.product;
  if (cut.streams == 1) {
    const int splits = ceil_div(product.rows, cut.task_rows);
    return multiply_part(cut, task / splits, task % splits * cut.task_rows, fetches, inputs, scratch);
  }
  // A core reads several streams of memory faster than one. A panel that the parts leave over is a task of its own.
  const MatrixLayout& layout = product.matrix->layout();
  const int part = layout.panels() / cut.streams;
  if (task >= part) return multiply_part(cut, task + part * (cut.streams - 1), 0, fetches, inputs, scratch);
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
    const bool has_streams = product.rows <= kFewRows && all_panels * product.rows / kVectorRows >= 2 * threads;
    const int streams = has_streams ? kVectorRows / product.rows : 1;
    const int task_rows = round_up(ceil_div(product.rows, splits), kBundleRows);
    if (!cuts.empty()) cuts.back().following = product.matrix->panel(0);
    cuts.push_back({&product, product.matrix->panel(panels), tasks, streams, task_rows});
    tasks += (panels / streams + panels % streams) * ceil_div(product.rows, task_rows);
  }
  return tasks;
}

}  // namespace

std::vector<Product> in_bands(const std::vector<Product>& products, int most_rows) {
  std::vector<Product> bands;
  for (const Product& product : products) {
    const int rows = round_up(ceil_div(product.rows, ceil_div(product.rows, most_rows)), kBundleRows);
    for (int row = 0; row < product.rows; row += rows) bands.push_back(product.part(row, rows));
  }
  if (bands.size() > products.size()) std::ranges::stable_sort(bands, {}, &Product::first_slot);
  return bands;
}

int band_rows(const MatrixLayout& form) {
  constexpr int kBandBytes = 1 << 20;  // of its inputs: half of a core's own cache
  return std::clamp(kBandBytes / form.inputs, kMostBandRows / 2, kMostBandRows) / kBundleRows * kBundleRows;
}

void multiply(ThreadPool& pool, const RoundedRows& inputs, std::vector<Product> products) {
  if (products.empty()) return;
  // Tile registers read their inputs too fast for any cache but the core's own.
  if (kMatrixTiles) products = in_bands(products, band_rows(inputs.layout()));
  std::vector<Cut> cuts;
  cuts.reserve(products.size());
  const int tasks = cut_into_tasks(products, pool.size(), cuts);
  pool.run(tasks, [&](int task, Scratch& scratch) {
    const auto has_begun = [task](const Cut& cut) { return cut.first_task <= task; };
    const Cut& cut = *(std::partition_point(cuts.begin(), cuts.end(), has_begun) - 1);
    // What follows a thread's run of tasks is another's. On CPUs with AMX, fetching it fills only this core's cache.
    const auto owner = [&](int64_t index) { return index * pool.size() / tasks; };
    const bool fetches = !kMatrixTiles || owner(task + 1) == owner(task);
    run_task(cut, task - cut.first_task, fetches, inputs, scratch);
  });
}

}  // namespace headrace
