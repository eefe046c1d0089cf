#include "linear/fused_mlp.h"

#include "linear/panels.h"
#include "linear/vector_tiles.h"

namespace headrace {
namespace {

constexpr int kTasksPerThread = 4;  // at least, where there are rows enough
constexpr int kStripPanels = kStripWidth / kPanelWidth;

using Strip = float[kMostBandRows][kStripWidth];

// A band's products: its gate if it has one, and then its up.
using Band = std::span<const Product>;

// `following` is the weights that the next task is likely to start with.
void multiply_strip(Band band, int strip, const RoundedRows& inputs, const uint8_t* following, Strip* results,
                    Scratch& scratch) {
  const int first_panel = strip * kStripPanels, panels = int(band.size()) * kStripPanels;
  const auto weights_of = [&](int index) {
    return index < panels ? band[index / kStripPanels].matrix->panel(first_panel + index % kStripPanels) : following;
  };
  for (int index = 0; index < panels; ++index) {
    const Product& product = band[index / kStripPanels];
    Tile tile = tile_of(product, inputs.blocks(), first_panel + index % kStripPanels, 1, 1, scratch);
    tile.out = results[index / kStripPanels][0] + index % kStripPanels * kPanelWidth;
    tile.out_stride = kStripWidth;
    multiply_panel(product, tile, inputs, {weights_of(index + 1), tile.weight_step});
  }
}

// A bundle at a time, so that it stays in the first cache.
void round_strip(Band band, int strip, const Activation& activation, Strip* results, const RoundedRows& units) {
  const Product& up = band.back();
  for (int row = 0; row < up.rows; row += kBundleRows) {
    const int rows = std::min(kBundleRows, up.rows - row);
    const float* gate = band.size() > 1 ? results[0][row] : nullptr;
    float* values = results[band.size() - 1][row];
    activation.apply(gate, values, rows * kStripWidth, values);
    units.write_strip(up.first_slot + row, rows, strip, values);
  }
}

}  // namespace

bool FusedMlp::fits(const LinearOp& up, const LinearOp& down) {
  const RowSource& units = down.source();
  if (!units.activation() || units.has_norm() || units.width() % kStripWidth != 0) return false;
  if (units.gate() && units.gate()->width() != units.width()) return false;
  return std::ranges::equal(up.groups(), down.groups(), [&](const Projections* ups, const Projections* downs) {
    return ups && downs ? ups->fills(units) && !downs->changes_input() : ups == downs;
  });
}

FusedMlp::FusedMlp(std::shared_ptr<LinearOp> up, std::shared_ptr<LinearOp> down)
    : up_(std::move(up)), down_(std::move(down)) {
  require(fits(*up_, *down_), "the two operations are not an MLP that can be fused");
}

void FusedMlp::run(ThreadPool& pool, Batch& batch) {
  const RowSource& source = down_->source();
  const size_t matrices = source.gate() ? 2 : 1;
  const int strips = source.width() / kStripWidth;
  std::vector<Product> ups = up_->products(batch), downs = down_->products(batch);
  if (ups.empty()) return;

  // Few rows are better served by tasks of one panel, or by streams.
  const int splits = ceil_div(kTasksPerThread * pool.size(), strips * int(ups.size() / matrices));
  if (batch.size() <= (splits > 1 ? kVectorRows : kFewRows)) {
    up_->run(pool, batch);
    return down_->run(pool, batch);
  }

  const RoundedRows inputs = up_->round(pool, batch);
  thread_local Scratch units_memory;  // the pool's holds the inputs meanwhile
  const RoundedRows units(down_->input_form(), std::max(up_->slots(batch), down_->slots(batch)), units_memory);
  const int shared_rows = round_up(ceil_div(batch.size(), splits), kBundleRows);
  ups = in_bands(ups, std::min(shared_rows, band_rows(inputs.layout())));
  const int tasks = int(ups.size() / matrices) * strips;
  const auto band_of = [&](int task) { return Band(ups).subspan(task / strips * matrices, matrices); };
  pool.run(tasks, [&](int task, Scratch& scratch) {
    const int next = task + 1;
    const Matrix& following = *(next < tasks ? band_of(next)[0] : downs[0]).matrix;
    alignas(kCacheLine) Strip results[2];
    multiply_strip(band_of(task), task % strips, inputs, following.panel(next % strips * kStripPanels), results,
                   scratch);
    round_strip(band_of(task), task % strips, *source.activation(), results, units);
  });
  multiply(pool, units, std::move(downs));
}

}  // namespace headrace
