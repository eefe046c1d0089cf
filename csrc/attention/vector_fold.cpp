// Folds a block into the softmaxes of a few queries at a time, whose sums fit in the vector registers.
#include "attention/weighing.h"

namespace headrace {
namespace {

constexpr int kColumnTile = kRegisters >= 32 && kLanes == 16 ? 4 : 2;  // in vectors
constexpr int kPaddedQueries = round_up(kVectorQueries, kLanes);

// dots[r][c] += the product of kRun values of row r with the vectors of pairs at columns[c] + pair * stride.
// With Fetch, as much as that reads is fetched meanwhile.
template <bool Fetch, int Rows, int Columns>
HEADRACE_INLINE void dot_run(I32 (&dots)[Rows][Columns], const int16_t* rows, int row_stride,
                             const int16_t* (&columns)[Columns], ptrdiff_t stride, Fetcher& fetcher) {
  constexpr int kPairBytes = std::max<int>(Columns * sizeof(I32), kCacheLine);
  constexpr bool kEndsEarly = kPairBytes > Columns * sizeof(I32);  // even one line for each pair is more than is read
#pragma GCC unroll 8                                               // which compiles several times faster than `unroll`
  for (int pair = 0; pair < kRun / 2; ++pair) {
    I32 vectors[Columns];
    unroll<Columns>(HEADRACE_LAMBDA(auto c) {
      vectors[c] = load<I32>(columns[c] + pair * stride);
      if constexpr (Fetch && c * sizeof(I32) % kCacheLine == 0) {
        if (!kEndsEarly || !fetcher.is_done()) fetcher.fetch((pair * kPairBytes + c * sizeof(I32)) / kCacheLine);
      }
    });
    unroll<Rows>(HEADRACE_LAMBDA(auto r) {
      const I32 x = splat(load<int32_t>(rows + r * row_stride + 2 * pair));
      unroll<Columns>(HEADRACE_LAMBDA(auto c) { dots[r][c] = dot_pairs(dots[r][c], vectors[c], x); });
    });
  }
  if constexpr (Fetch) fetcher.skip(kRun / 2 * kPairBytes / kCacheLine);
}

template <int Rows, bool Fetch>
HEADRACE_INLINE void score_block(const Queries& queries, const KvBlock& block, Fetcher& fetcher,
                                 Scores (&scores)[Rows]) {
  for (int first = 0; first < kBlockVectors; first += kColumnTile) {
    const auto page = HEADRACE_LAMBDA(int c) { return (first + c) * kLanes / kPageSize; };
    const auto slot = HEADRACE_LAMBDA(int c) { return (first + c) * kLanes % kPageSize; };
    I32 dots[Rows][kColumnTile];
    clear(dots);
    for (int channel = 0; channel < (page(0) < block.page_count ? queries.width : 0); channel += kRun) {
      const int16_t* keys[kColumnTile];
      unroll<kColumnTile>(
          HEADRACE_LAMBDA(auto c) { keys[c] = block.records[page(c)].keys() + channel * kPageSize + 2 * slot(c); });
      dot_run<Fetch>(dots, queries.codes + channel * queries.count, kRun, keys, 2 * kPageSize, fetcher);
    }
    unroll<kColumnTile>(HEADRACE_LAMBDA(auto c) {
      const KeyFactors factors(queries, block, first + c);
      unroll<Rows>(HEADRACE_LAMBDA(auto r) { scores[r][first + c] = factors.score(dots[r][c], queries.scales[r]); });
    });
  }
}

[[gnu::noinline]] void weigh_rows(const Queries& queries, int count, const Softmaxes& softmaxes, const KvBlock& block,
                                  Scores* scores, Weights* weights, float* gains) {
  alignas(F32) float peaks[kPaddedQueries];
  for (int r = 0; r < count; r += kLanes) {
    find_peaks<std::min(kVectorQueries, kLanes)>(queries.from(r), std::min(count - r, kLanes), softmaxes.from(r), block,
                                                 scores + r, peaks + r, gains + r);
  }
  const Weigher weigher(block);
#pragma GCC unroll 1
  for (int r = 0; r < count; ++r) weigher.weigh(scores[r], peaks[r], gains[r], softmaxes.from(r), weights[r]);
}

// Adds the weighted values of Columns vectors of channels, from `channel`.
template <int Rows, int Columns, bool Fetch>
HEADRACE_INLINE void add_values(const Softmaxes& softmaxes, const KvBlock& block, Fetcher& fetcher, int channel,
                                const Weights* weights, const float* gains) {
  I32 dots[Rows][Columns];
  clear(dots);
  for (int page = 0; page < block.page_count; ++page) {
    const int16_t* values[Columns];
    unroll<Columns>(HEADRACE_LAMBDA(auto c) {
      values[c] = block.records[page].values(softmaxes.width) + 2 * (channel + c * kLanes);
    });
    dot_run<Fetch>(dots, weights[0] + page * kPageSize, kBlockSize, values, 2 * softmaxes.width, fetcher);
  }
  unroll<Rows * Columns>(HEADRACE_LAMBDA(auto i) {
    constexpr int r = i / Columns, c = i % Columns;
    softmaxes.from(r).add(channel + c * kLanes, to_float(dots[r][c]), gains[r]);
  });
}

template <int Rows, bool Fetch>
[[gnu::noinline]] void fold_tile(const Queries& queries, const Softmaxes& softmaxes, const KvBlock& block,
                                 const Lookahead& ahead) {
  Scores scores[Rows];
  Fetcher fetcher{ahead};
  score_block<Rows, Fetch>(queries, block, fetcher, scores);

  alignas(F32) Weights weights[Rows];
  alignas(F32) float gains[kPaddedQueries];
  weigh_rows(queries, Rows, softmaxes, block, scores, weights, gains);

  int channel = 0;
  for (; channel + kColumnTile * kLanes <= queries.width; channel += kColumnTile * kLanes) {
    add_values<Rows, kColumnTile, Fetch>(softmaxes, block, fetcher, channel, weights, gains);
  }
  for (; channel < queries.width; channel += kLanes) {
    add_values<Rows, 1, false>(softmaxes, block, fetcher, channel, weights, gains);
  }
  if constexpr (Fetch) fetcher.fetch_up_to(ahead.bytes);
}

}  // namespace

void fold_in_vectors(const Queries& queries, int count, const Softmaxes& softmaxes, const KvBlock& block,
                     const Lookahead& ahead) {
  for (int first = 0; first < count; first += kVectorQueries) {
    with_constant<kVectorQueries>(count - first, [&](auto rows) {
      if (first == 0)
        fold_tile<rows, true>(queries, softmaxes, block, ahead);
      else
        fold_tile<rows, false>(queries.from(first), softmaxes.from(first), block, ahead);
    });
  }
}

}  // namespace headrace
