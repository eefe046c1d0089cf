// Folds a block into the softmaxes of many queries, on matrix tiles.
#include "simd/simd.h"

#ifdef HEADRACE_MATRIX_TILES

#include "attention/weighing.h"
#include "simd/word_tiles.h"

namespace headrace {
namespace {

static_assert(kPageSize == kLanes && kBlockSize == kSplitDepth && kMatrixQueries == kTileHeight);

int depth_of(int width) { return ceil_div(width, kSplitDepth); }

// A tile loads kMatrixQueries rows, from any query on.
int padded(int count) { return round_up(count, kMatrixQueries) + kMatrixQueries; }

// Fetches one half of a lookahead in equal shares, one for each quarter of a product's tiles.
struct PacedFetcher {
  PacedFetcher(const Lookahead& ahead, int half, const SplitProduct& product)
      : fetcher{ahead, half * ahead.bytes / 2},
        due(fetcher.at),
        end(due + ahead.bytes / 2),
        share(ceil_div(end - due, 4 * ceil_div(product.row_count, kTileHeight) * product.column_count)) {}

  HEADRACE_INLINE void advance() {
    due += share;
    fetcher.fetch_up_to(std::min(due, end));
  }

  Fetcher fetcher;
  size_t due, end, share;
};

}  // namespace

size_t MatrixFold::floats(int width, int count) {
  const size_t rows = (depth_of(width) + 1) * padded(count) * sizeof(SplitRow);
  const size_t columns = kBlockPages * depth_of(width) * sizeof(SplitColumns);
  return (rows + columns) / sizeof(float) + padded(count);
}

MatrixFold::MatrixFold(const Queries& queries, float* memory)
    : queries_(queries),
      depth_(depth_of(queries.width)),
      split_queries_(reinterpret_cast<SplitRow*>(memory)),
      weights_(split_queries_ + depth_ * padded(queries.count)),
      columns_(reinterpret_cast<SplitColumns*>(weights_ + padded(queries.count))),
      gains_(reinterpret_cast<float*>(columns_ + kBlockPages * depth_)) {
  shape_tiles<kSplitDepth>();
  const auto codes_of = [&](int step, int query) {
    return reinterpret_cast<int16_t*>(split_queries_ + step * queries.count + query);
  };
  for (int channel = 0; channel < depth_ * kSplitDepth; channel += kRun) {
    for (int query = 0; query < queries.count; ++query) {
      int16_t* run = codes_of(channel / kSplitDepth, query) + channel % kSplitDepth;
      if (channel < queries.width)
        std::memcpy(run, queries.from(query).codes + channel * queries.count, kRun * sizeof(int16_t));
      else
        std::fill_n(run, kRun, 0);
    }
  }
  for (int row = 0; row < depth_ * queries.count; ++row) split_queries_[row].set(codes_of(0, row));
}

void MatrixFold::fold(int begin, int end, const Softmaxes& softmaxes, const KvBlock& block,
                      const Lookahead& ahead) const {
  split_keys(block);
  weigh_keys(begin, end, softmaxes, block, ahead);
  split_values(block);
  add_values(end - begin, softmaxes, ahead);
}

void MatrixFold::split_keys(const KvBlock& block) const {
  for (int page = 0; page < kBlockPages; ++page) {
    for (int step = 0; step < depth_; ++step) {
      const int16_t* keys = block.records[page].keys() + step * kSplitDepth * kPageSize;
      const int pairs = (queries_.width - step * kSplitDepth) / 2;
      columns_[page * depth_ + step].set(
          HEADRACE_LAMBDA(int pair) { return pair < pairs ? load<I32>(keys + 2 * pair * kPageSize) : I32{}; });
    }
  }
}

// Each tile of queries is weighed while the next is multiplied, as tile registers that fall idle are slow to start.
void MatrixFold::weigh_keys(int begin, int end, const Softmaxes softmaxes, const KvBlock& block,
                            const Lookahead& ahead) const {
  const Queries queries = queries_.from(begin);
  const int count = end - begin;
  const SplitProduct product{split_queries_ + begin, count, queries.count, columns_, kBlockPages, depth_};
  PacedFetcher fetcher(ahead, 0, product);

  Scores buffers[2][kMatrixQueries];
  Scores *scoring = buffers[0], *scored = buffers[1];
  alignas(F32) float peaks[kMatrixQueries];
  const Weigher weigher(block);
  SplitRow* const weights = weights_;
  float* const gains = gains_;
  int weighed = 0;
  const auto weigh_next = HEADRACE_LAMBDA() {
    const int r = weighed % unsigned{kMatrixQueries};
    alignas(I32) Weights row;
    weigher.weigh(scored[r], peaks[r], gains[weighed], softmaxes.from(weighed), row);
    weights[weighed++].set(row);
  };

  product.run(HEADRACE_LAMBDA(SplitProduct::Place at, auto&& for_each_row) {
    const KeyFactors factors(queries, block, at.column);
    const float* scales = queries.scales + at.row;
    for_each_row(
        HEADRACE_LAMBDA(int r, I32 dots) { scoring[r][at.column] = factors.score(dots, scales[r]); },
        HEADRACE_LAMBDA(int) {
          if (at.row > 0) weigh_next();
          fetcher.advance();
        });
    if (at.column < kBlockPages - 1) return;
    const int height = std::min(count - at.row, kMatrixQueries);
    find_peaks<kMatrixQueries>(queries.from(at.row), height, softmaxes.from(at.row), block, scoring, peaks,
                               gains + at.row);
    std::swap(scoring, scored);
  });
  while (weighed < count) weigh_next();
}

void MatrixFold::split_values(const KvBlock& block) const {
  constexpr int kPagePairs = kPageSize / 2;
  const int width = queries_.width;
  const int16_t* values[kBlockPages];
  unroll<kBlockPages>(HEADRACE_LAMBDA(auto page) { values[page] = block.records[page].values(width); });
  for (int channel = 0; channel < width; channel += kLanes) {
    columns_[channel / kLanes].set(HEADRACE_LAMBDA(int pair) {
      return load<I32>(values[pair / kPagePairs] + 2 * (pair % kPagePairs * width + channel));
    });
  }
}

void MatrixFold::add_values(int count, const Softmaxes softmaxes, const Lookahead& ahead) const {
  const SplitProduct product{weights_, count, count, columns_, softmaxes.width / kLanes, 1};
  PacedFetcher fetcher(ahead, 1, product);
  product.run(HEADRACE_LAMBDA(SplitProduct::Place at, auto&& for_each_row) {
    Softmaxes softmax = softmaxes.from(at.row);
    const float* gains = gains_ + at.row;
    const auto add_row = HEADRACE_LAMBDA(int r, I32 dots) {
      softmax.add(at.column * kLanes, to_float(dots), gains[r]);
      softmax = softmax.from(1);
    };
    for_each_row(add_row, HEADRACE_LAMBDA(int) { fetcher.advance(); });
  });
}

}  // namespace headrace

#endif
