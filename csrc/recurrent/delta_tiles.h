// The inner kernel of the delta rule: one token's pass over one strip of a head's state, [key_size][kStateStrip].
#pragma once

#include "runtime/common.h"
#include "simd/simd.h"

namespace headrace {

constexpr int kStateStrip = 32;  // columns; with keys of 128, a strip is 16 KiB
constexpr int kStateVectors = kStateStrip / kLanes;
constexpr int kLineFloats = kCacheLine / sizeof(float);

// What one token brings to one head. Its update comes first, and is what a slot keeps of a drafted token.
struct DeltaToken {
  float* data;
  int key_width, value_width;  // the sizes, padded

  static DeltaToken in(float* data, int key_size, int value_size) {
    return {data, round_up(key_size, kLineFloats), round_up(value_size, kStateStrip)};
  }

  float& decay() const { return data[0]; }
  float& strength() const { return data[1]; }
  float* key() const { return data + kLineFloats; }
  float* value() const { return key() + key_width; }  // its result takes its place
  float* query() const { return value() + value_width; }

  int update_floats() const { return kLineFloats + key_width + value_width; }
  int floats() const { return update_floats() + key_width; }
  DeltaToken after(int tokens) const { return {data + size_t(tokens) * floats(), key_width, value_width}; }
};

// A product of a key or a query with a strip.
struct StripRow {
  F32 vectors[kStateVectors];
};

// key @ strip. Like update_strip, it fetches `key_size` cache lines from `ahead` meanwhile: half a strip.
inline StripRow recall(const float* strip, const float* key, int key_size, const float* ahead) {
  F32 sums[1][kStateVectors];
  clear(sums);
  for (int i = 0; i < key_size; ++i) {
    prefetch(ahead + i * kLineFloats);
    unroll<kStateVectors>(HEADRACE_LAMBDA(auto v) {
      sums[0][v] = fma(splat(key[i]), load<F32>(strip + i * kStateStrip + v * kLanes), sums[0][v]);
    });
  }
  StripRow recalled;
  unroll<kStateVectors>(HEADRACE_LAMBDA(auto v) { recalled.vectors[v] = sums[0][v]; });
  return recalled;
}

// Takes the token into the strip that starts at `column`, and writes its result. `recalled` comes as
// recall(from, its key), and leaves as recall(to, next_key), to the bit: so a token needs only this one pass.
[[gnu::noinline]] inline void update_strip(const float* from, float* to, const DeltaToken token, int column,
                                           int key_size, const float* next_key, StripRow& recalled,
                                           const float* ahead) {
  const F32 decay = splat(token.decay());
  const float* key = token.key();
  const float* query = token.query();
  float* value = token.value() + column;

  F32 deltas[kStateVectors];
  unroll<kStateVectors>(HEADRACE_LAMBDA(auto v) {
    deltas[v] = (load<F32>(value + v * kLanes) - decay * recalled.vectors[v]) * token.strength();
  });
  F32 results[1][kStateVectors], next[1][kStateVectors];
  clear(results);
  clear(next);
  for (int i = 0; i < key_size; ++i) {
    prefetch(ahead + i * kLineFloats);
    const F32 own_key = splat(key[i]), own_query = splat(query[i]), later_key = splat(next_key[i]);
    unroll<kStateVectors>(HEADRACE_LAMBDA(auto v) {
      const F32 state = fma(own_key, deltas[v], load<F32>(from + i * kStateStrip + v * kLanes) * decay);
      store(to + i * kStateStrip + v * kLanes, state);
      results[0][v] = fma(own_query, state, results[0][v]);
      next[0][v] = fma(later_key, state, next[0][v]);
    });
  }
  unroll<kStateVectors>(HEADRACE_LAMBDA(auto v) {
    store(value + v * kLanes, results[0][v]);
    recalled.vectors[v] = next[0][v];
  });
}

}  // namespace headrace
