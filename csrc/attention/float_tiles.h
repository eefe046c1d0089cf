// The inner kernel of bidirectional attention: folds a block of keys and values into the softmaxes of a strip of
// queries. Every array of a strip has a query in each of its kStrip columns.
#pragma once

#include "attention/softmaxes.h"
#include "simd/simd.h"

namespace headrace {

constexpr int kStripVectors = 2;
constexpr int kStrip = kStripVectors * kLanes;
constexpr int kKeyBlock = 64;

struct QueryStrip {
  float* queries;  // [width][kStrip], scaled so that a score is in bits
  float* sums;     // [width][kStrip], of weighted values
  float* peaks;    // the highest scores, which the weights are relative to
  float* weights;  // the sums of the weights

  static int floats(int width) { return (2 * width + 2) * kStrip; }
  static QueryStrip in(float* memory, int width) {
    return {memory, memory + width * kStrip, memory + 2 * width * kStrip, memory + (2 * width + 1) * kStrip};
  }
};

struct FloatBlock {
  int count;            // at most kKeyBlock
  int size, width;      // of a head
  const float* keys;    // [count][width]
  const float* values;  // [count][width]
};

// Row i becomes column i. Each round exchanges the blocks off the diagonal of every square of 2 * Distance.
template <int Distance = kLanes / 2>
HEADRACE_INLINE void transpose(F32 (&square)[kLanes]) {
  unroll<kLanes>(HEADRACE_LAMBDA(auto row) {
    if constexpr ((row & Distance) == 0) {
      const I32 is_left = (lane_indices() & Distance) == 0;
      const F32 upper = square[row], lower = square[row + Distance];
      square[row] = is_left ? upper : swap_lanes<Distance>(lower);
      square[row + Distance] = is_left ? swap_lanes<Distance>(upper) : lower;
    }
  });
  if constexpr (Distance > 1) transpose<Distance / 2>(square);
}

// Copies kLanes rows of kLanes floats, transposed.
inline void copy_transposed(const float* from, int from_stride, float* to, int to_stride) {
  F32 square[kLanes];
  unroll<kLanes>(HEADRACE_LAMBDA(auto row) { square[row] = load<F32>(from + row * from_stride); });
  transpose(square);
  unroll<kLanes>(HEADRACE_LAMBDA(auto row) { store(to + row * to_stride, square[row]); });
}

// For each of `rows` rows r and each vector v of the strip, calls finish(r, v, sum), where sum adds up
// scalars[r * row_step + i * inner_step] * strip[i] for i below `inner`.
template <int Vectors, typename Finish>
HEADRACE_INLINE void multiply_strip(const float* scalars, int rows, int row_step, int inner, int inner_step,
                                    const float* strip, Finish&& finish) {
  for (int first = 0, height; first < rows; first += height) {
    height = rows - first == 8 ? 4 : std::min(rows - first, 6);  // two rows alone would wait on their own sums
    with_constant<6>(
        height, HEADRACE_LAMBDA(auto tile_rows) {
          constexpr int kRows = tile_rows;
          F32 sums[kRows][Vectors];
          clear(sums);
          const float* column = scalars + first * row_step;
#pragma GCC unroll 2
          for (int i = 0; i < inner; ++i, column += inner_step) {
            F32 vectors[Vectors];
            unroll<Vectors>(HEADRACE_LAMBDA(auto v) { vectors[v] = load<F32>(strip + i * kStrip + v * kLanes); });
            unroll<kRows>(HEADRACE_LAMBDA(auto r) {
              const F32 x = splat(column[r * row_step]);
              unroll<Vectors>(HEADRACE_LAMBDA(auto v) { sums[r][v] = fma(x, vectors[v], sums[r][v]); });
            });
          }
          unroll<kRows * Vectors>(
              HEADRACE_LAMBDA(auto i) { finish(first + i / Vectors, i % Vectors, sums[i / Vectors][i % Vectors]); });
        });
  }
}

// Turns the scores of Keys keys into weights, and adds them to `totals`.
template <int Keys, int Vectors>
HEADRACE_INLINE void weigh_keys(float* scores, const F32 (&peaks)[Vectors], F32 (&totals)[Vectors]) {
  const auto score = HEADRACE_LAMBDA(int i) { return scores + i / Vectors * kStrip + i % Vectors * kLanes; };
  F32 powers[Keys * Vectors];
  // A weight far below the floor would only make subnormal products, which some CPUs are slow at.
  unroll<Keys * Vectors>(
      HEADRACE_LAMBDA(auto i) { powers[i] = max(splat(-60.0f), load<F32>(score(i)) - peaks[i % Vectors]); });
  exp2(powers);
  unroll<Keys * Vectors>(HEADRACE_LAMBDA(auto i) {
    store(score(i), powers[i]);
    totals[i % Vectors] += powers[i];
  });
}

// Uses the strip's first Vectors vectors. Key k and query q have the bias `biases[q - k]`, unless that is null.
template <int Vectors>
[[gnu::noinline]] void fold_floats(const QueryStrip strip, const FloatBlock block, const float* biases) {
  alignas(F32) float scores[kKeyBlock * kStrip];
  multiply_strip<Vectors>(
      block.keys, block.count, block.width, block.size, 1, strip.queries, HEADRACE_LAMBDA(int key, int v, F32 score) {
        if (biases) score += load<F32>(biases + v * kLanes - key);
        store(scores + key * kStrip + v * kLanes, score);
      });

  F32 peaks[Vectors], keep[Vectors], totals[Vectors];
  unroll<Vectors>(HEADRACE_LAMBDA(auto v) { peaks[v] = load<F32>(strip.peaks + v * kLanes); });
  for (int key = 0; key < block.count; ++key) {
    unroll<Vectors>(
        HEADRACE_LAMBDA(auto v) { peaks[v] = max(peaks[v], load<F32>(scores + key * kStrip + v * kLanes)); });
  }
  unroll<Vectors>(HEADRACE_LAMBDA(auto v) {
    keep[v] = exp2(max(splat(-60.0f), load<F32>(strip.peaks + v * kLanes) - peaks[v]));
    totals[v] = load<F32>(strip.weights + v * kLanes) * keep[v];
    store(strip.peaks + v * kLanes, peaks[v]);
  });
  int key = 0;
  for (; key + 2 <= block.count; key += 2) weigh_keys<2>(scores + key * kStrip, peaks, totals);
  if (key < block.count) weigh_keys<1>(scores + key * kStrip, peaks, totals);
  unroll<Vectors>(HEADRACE_LAMBDA(auto v) { store(strip.weights + v * kLanes, totals[v]); });

  multiply_strip<Vectors>(
      block.values, block.size, 1, block.count, block.width, scores, HEADRACE_LAMBDA(int channel, int v, F32 sum) {
        float* old = strip.sums + channel * kStrip + v * kLanes;
        store(old, fma(load<F32>(old), keep[v], sum));
      });
}

}  // namespace headrace
