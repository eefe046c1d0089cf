#include "sampling/greedy_head.h"

#include "linear/panels.h"
#include "sampling/logits.h"
#include "sampling/sampler.h"

namespace headrace {
namespace {

constexpr int kStretch = 512;           // tokens
constexpr int kStride = kStretch + 16;  // an odd number of cache lines, so rows use all cache sets
static_assert(kStretch % Buffer::kPadding == 0 && Buffer::kPadding % kPanelWidth == 0);

struct Best {
  float logit;  // NaN if any is not finite
  int token;
};

// Writes [rows][kStride] logits, of `count` tokens from `first_token` on.
void multiply_stretch(const Product& product, const RoundedRows& inputs, int first_token, int count, float* logits) {
  Scratch factors;
  for (int column = 0; column < count; column += kPanelWidth) {
    const int panel = (first_token + column) / kPanelWidth;
    Tile tile = tile_of(product, inputs.blocks(), panel, 1, 1, factors);
    tile.out = logits + column;
    tile.out_stride = kStride;
    multiply_panel(product, tile, inputs, {product.matrix->panel(panel + 1), tile.weight_step});
  }
}

// `logits` has `count` of them, from that of `first_token` on, and room to pad them.
Best best_of(float* logits, int first_token, int count) {
  const Row row(logits, round_up(count, Buffer::kPadding));
  std::fill(row.begin() + count, row.end(), kExcluded);
  const float peak = highest(row);
  return {peak, std::isnan(peak) ? kNoToken : first_token + index_of(row, peak)};
}

// Of equals, the earlier.
Best better(Best earlier, Best later) {
  return later.logit > earlier.logit || std::isnan(later.logit) ? later : earlier;
}

}  // namespace

std::vector<int> GreedyHead::tokens(ThreadPool& pool, int first, int rows, int vocabulary) const {
  require(rows > 0 && rows <= kMostBandRows, "the rows must make one band");
  require(vocabulary > 0 && vocabulary <= head_->input_form().outputs, "the vocabulary is wider than the head");
  const std::vector<Product> products = head_->products(first, rows);
  require(products.size() == 1 && !products.front().adds, "a head is one matrix, whose results replace the old");
  const RoundedRows rounded = head_->round(pool, first, rows);

  const int stretches = ceil_div(vocabulary, kStretch);
  std::vector<Best> bests(size_t(stretches) * rows);
  pool.run(stretches, [&](int stretch, Scratch& scratch) {
    const int first_token = stretch * kStretch;
    const int count = std::min(kStretch, vocabulary - first_token);
    float* logits = scratch.get<float>(size_t(rows) * kStride);
    multiply_stretch(products.front(), rounded, first_token, count, logits);
    for (int row = 0; row < rows; ++row) {
      bests[stretch * rows + row] = best_of(logits + row * kStride, first_token, count);
    }
  });

  std::vector<int> tokens(rows);
  for (int row = 0; row < rows; ++row) {
    Best best{kExcluded, kNoToken};
    for (int stretch = 0; stretch < stretches; ++stretch) best = better(best, bests[stretch * rows + row]);
    tokens[row] = best.token;
  }
  return tokens;
}

}  // namespace headrace
