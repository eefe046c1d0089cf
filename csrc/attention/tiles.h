// The inner kernel of attention: folds one block of keys and values into the running softmax of a few queries.
#pragma once

#include "attention/plan.h"
#include "attention/softmaxes.h"
#include "simd/simd.h"

namespace headrace {

constexpr int kColumnTile = kRegisters >= 32 && kLanes == 16 ? 4 : 2;  // in vectors
constexpr int kRun = kPageSize;  // channels of keys, or positions of values, in one unrolled run
constexpr int kBlockVectors = kBlockSize / kLanes;

struct Queries {
  int width, count;
  int window;            // how many positions each sees
  float cap;             // of a score in bits; 0 if there is none
  const int16_t* codes;  // [width / kRun][count][kRun], so that a tile's rows are a constant distance apart
  const float* scales;   // turn a dot product with a scaled key into a score in bits
  const int* positions;

  Queries from(int query) const {
    return {width, count, window, cap, codes + query * kRun, scales + query, positions + query};
  }
};

struct KvBlock {
  int start;  // position
  int page_count;
  KvRecord records[kBlockPages];
};

// Fetches the next block while this one is in use. A core reads several streams of memory faster than one, so it takes
// a line of each page in turn.
struct Lookahead {
  const KvRecord* records;  // [kBlockPages]
  size_t at = 0;

  HEADRACE_INLINE void fetch(int line) const {
    prefetch(records[line % kBlockPages].data + at + line / kBlockPages * kCacheLine);
  }
  HEADRACE_INLINE void skip(int lines) { at += lines / kBlockPages * kCacheLine; }
};

// dots[r][c] += the product of kRun values of row r with the vectors of pairs at columns[c] + pair * stride.
// With Prefetch, as much as that reads is fetched meanwhile.
template <bool Prefetch, int Rows, int Columns>
HEADRACE_INLINE void dot_run(I32 (&dots)[Rows][Columns], const int16_t* rows, int row_stride,
                             const int16_t* (&columns)[Columns], ptrdiff_t stride, Lookahead& ahead) {
  constexpr int kLines = Prefetch ? kRun / 2 * Columns * sizeof(I32) / kCacheLine : 0;
  unroll<kRun / 2>(HEADRACE_LAMBDA(auto pair) {
    I32 vectors[Columns];
    unroll<Columns>(HEADRACE_LAMBDA(auto c) {
      constexpr int offset = (pair * Columns + c) * sizeof(I32);
      vectors[c] = load<I32>(columns[c] + pair * stride);
      if constexpr (Prefetch && offset % kCacheLine == 0) ahead.fetch(offset / kCacheLine);
    });
    unroll<Rows>(HEADRACE_LAMBDA(auto r) {
      const I32 x = splat(load<int32_t>(rows + r * row_stride + 2 * pair));
      unroll<Columns>(HEADRACE_LAMBDA(auto c) { dots[r][c] = dot_pairs(dots[r][c], vectors[c], x); });
    });
  });
  ahead.skip(kLines);
}

// A score includes log2 of its value's scale, so that the weight it gives applies to the value's integers.
// With a cap, cap_scores adds that.
template <int Rows, bool Prefetch>
HEADRACE_INLINE void score_block(const Queries& queries, const KvBlock& block, Lookahead& ahead,
                                 F32 (&scores)[Rows][kBlockVectors]) {
  for (int first = 0; first < kBlockVectors; first += kColumnTile) {
    const auto page = HEADRACE_LAMBDA(int c) { return (first + c) * kLanes / kPageSize; };
    const auto slot = HEADRACE_LAMBDA(int c) { return (first + c) * kLanes % kPageSize; };
    I32 dots[Rows][kColumnTile];
    clear(dots);
    for (int channel = 0; channel < (page(0) < block.page_count ? queries.width : 0); channel += kRun) {
      const int16_t* keys[kColumnTile];
      unroll<kColumnTile>(
          HEADRACE_LAMBDA(auto c) { keys[c] = block.records[page(c)].keys() + channel * kPageSize + 2 * slot(c); });
      dot_run<Prefetch>(dots, queries.codes + channel * queries.count, kRun, keys, 2 * kPageSize, ahead);
    }
    unroll<kColumnTile>(HEADRACE_LAMBDA(auto c) {
      const KvRecord::Scales& scales = block.records[page(c)].scales();
      const F32 key_scale = load<F32>(scales.key + slot(c));
      const F32 value_log2 = queries.cap > 0 ? F32{} : load<F32>(scales.value_log2 + slot(c));
      unroll<Rows>(HEADRACE_LAMBDA(auto r) {
        scores[r][first + c] = fma(to_float(dots[r][c]) * key_scale, splat(queries.scales[r]), value_log2);
      });
    });
  }
}

// One query's scores become cap * tanh(score / cap), plus log2 of their values' scales.
[[gnu::noinline]] inline void cap_scores(F32 (&scores)[kBlockVectors], const KvBlock& block, float cap) {
  const float to_exponent = 2 * kLog2E / cap;
  unroll<kBlockVectors / 4>(HEADRACE_LAMBDA(auto four) {
    F32 powers[4];
    unroll<4>(HEADRACE_LAMBDA(auto i) { powers[i] = min(splat(100.0f), scores[4 * four + i] * to_exponent); });
    exp2(powers);
    unroll<4>(HEADRACE_LAMBDA(auto i) {
      constexpr int v = 4 * four + i;
      const float* value_log2 = block.records[v * kLanes / kPageSize].scales().value_log2 + v * kLanes % kPageSize;
      scores[v] = fma((powers[i] - 1.0f) / (powers[i] + 1.0f), splat(cap), load<F32>(value_log2));
    });
  });
}

// Turns one query's scores into integer weights, relative to their own peak, which it returns. `total` receives the
// weights without the values' scales. With Masked, only slots `first` to `last` count; the others may hold anything.
template <bool Masked>
HEADRACE_INLINE float weigh_block(const F32 (&scores)[kBlockVectors], const KvBlock& block, int first, int last,
                                  int16_t* weights, F32& total) {
  const auto if_seen = HEADRACE_LAMBDA(int v, F32 x, float otherwise) {
    if constexpr (!Masked) return x;
    const I32 slots = lane_indices() + v * kLanes;
    return ((slots >= first) & (slots <= last)) ? x : splat(otherwise);
  };
  F32 peak = if_seen(0, scores[0], kUnseen);
  unroll<kBlockVectors - 1>(HEADRACE_LAMBDA(auto v) { peak = max(peak, if_seen(v + 1, scores[v + 1], kUnseen)); });
  peak = max_lanes(peak);

  total = F32{};
  unroll<kBlockVectors / 4>(HEADRACE_LAMBDA(auto four) {
    F32 powers[4];
    unroll<4>(HEADRACE_LAMBDA(auto i) { powers[i] = scores[4 * four + i] - peak + kWeightBits; });
    exp2(powers);
    unroll<4>(HEADRACE_LAMBDA(auto i) {
      constexpr int v = 4 * four + i;
      const float* gains = block.records[v * kLanes / kPageSize].scales().value_gain + v * kLanes % kPageSize;
      const F32 weight = if_seen(v, powers[i], 0);
      total = fma(weight, if_seen(v, load<F32>(gains), 0), total);
      store_int16(weights + v * kLanes, round_to_int(weight));
    });
  });
  return peak[0];
}

// sums = sums * keep + (weights times values) * gain, for Columns vectors of channels from `channel`.
template <int Rows, int Columns, bool Prefetch>
HEADRACE_INLINE void add_values(const Softmaxes& softmaxes, const KvBlock& block, Lookahead& ahead, int channel,
                                const int16_t* weights, const float* keep, const float* gain) {
  I32 dots[Rows][Columns];
  clear(dots);
  for (int page = 0; page < block.page_count; ++page) {
    const int16_t* values[Columns];
    unroll<Columns>(HEADRACE_LAMBDA(auto c) {
      values[c] = block.records[page].values(softmaxes.width) + 2 * (channel + c * kLanes);
    });
    dot_run<Prefetch>(dots, weights + page * kPageSize, kBlockSize, values, 2 * softmaxes.width, ahead);
  }
  unroll<Rows>(HEADRACE_LAMBDA(auto r) {
    unroll<Columns>(HEADRACE_LAMBDA(auto c) {
      float* sum = softmaxes.sums + r * softmaxes.stride() + channel + c * kLanes;
      store(sum, fma(to_float(dots[r][c]), splat(gain[r]), load<F32>(sum) * keep[r]));
    });
  });
}

// Each query must see at least one position of the block. With Prefetch, `next` is fetched meanwhile.
template <int Rows, bool Prefetch>
[[gnu::noinline]] void fold_block(const Queries queries, const Softmaxes softmaxes, const KvBlock& block,
                                  const KvBlock& next) {
  F32 scores[Rows][kBlockVectors];
  Lookahead ahead{next.records, sizeof(KvRecord::Scales)};
  score_block<Rows, Prefetch>(queries, block, ahead, scores);

  constexpr int kPadded = round_up(Rows, kLanes);
  alignas(F32) int16_t weights[Rows][kBlockSize];
  F32 totals[Rows], old_peaks[kPadded / kLanes] = {}, block_peaks[kPadded / kLanes] = {};
#pragma GCC unroll 1
  for (int r = 0; r < Rows; ++r) {
    if (queries.cap > 0) cap_scores(scores[r], block, queries.cap);
    const int last = queries.positions[r] - block.start;
    const int first = last - queries.window + 1;
    const float peak = first <= 0 && last >= kBlockSize - 1
                           ? weigh_block<false>(scores[r], block, first, last, weights[r], totals[r])
                           : weigh_block<true>(scores[r], block, first, last, weights[r], totals[r]);
    const I32 own_lane = lane_indices() == r % kLanes;
    block_peaks[r / kLanes] = own_lane ? splat(peak) : block_peaks[r / kLanes];
    old_peaks[r / kLanes] = own_lane ? splat(softmaxes.peaks[r]) : old_peaks[r / kLanes];
  }

  alignas(F32) float peaks[kPadded], keep[kPadded], gain[kPadded];
  unroll<kPadded / kLanes>(HEADRACE_LAMBDA(auto v) {
    const F32 peak = max(old_peaks[v], block_peaks[v]);
    store(peaks + v * kLanes, peak);
    store(keep + v * kLanes, exp2(old_peaks[v] - peak));
    store(gain + v * kLanes, exp2(block_peaks[v] - peak));
  });
  unroll<Rows>(HEADRACE_LAMBDA(auto r) {
    float* total = softmaxes.sums + r * softmaxes.stride() + queries.width;
    store(total, fma(totals[r], splat(gain[r]), load<F32>(total) * keep[r]));
    softmaxes.peaks[r] = peaks[r];
  });

  int channel = 0;
  for (; channel + kColumnTile * kLanes <= queries.width; channel += kColumnTile * kLanes) {
    add_values<Rows, kColumnTile, Prefetch>(softmaxes, block, ahead, channel, weights[0], keep, gain);
  }
  for (; channel < queries.width; channel += kLanes) {
    add_values<Rows, 1, Prefetch>(softmaxes, block, ahead, channel, weights[0], keep, gain);
  }
  // A block that is not full has fetched only a part of the next.
  for (; Prefetch && ahead.at < KvRecord::bytes(queries.width); ahead.skip(kBlockPages)) {
    unroll<kBlockPages>(HEADRACE_LAMBDA(auto line) { ahead.fetch(line); });
  }
}

}  // namespace headrace
