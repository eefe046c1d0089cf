// Keys and values, as 16-bit integers with a scale for each token and head.
//
// Integers halve the cost of attention against floats, and at this width they are no less precise than float16.
#pragma once

#include <cstddef>
#include <cstdint>

namespace headrace {

constexpr int kPageSize = 16;
constexpr int kBlockPages = 4;  // how many pages attention takes in at once
constexpr int kBlockSize = kBlockPages * kPageSize;

// Queries and keys are scaled to this Euclidean length, so that no dot product of two can overflow.
constexpr float kKeyLength = 32700;
// Values are scaled to this magnitude, so that a block of them times 12-bit weights cannot.
constexpr float kValueRange = 8191;

// One head of one layer of one page. `width` is the head's size, padded.
struct KvRecord {
  struct Scales {
    float key[kPageSize];         // key = integers * this
    float value_gain[kPageSize];  // integers = value * this. Finite, so that a weight of 0 hides a stale slot
    float value_log2[kPageSize];  // -log2(value_gain)
  };

  static constexpr size_t key_bytes(int width) { return kPageSize * width * sizeof(int16_t); }  // and of the values
  static constexpr size_t bytes(int width) { return sizeof(Scales) + 2 * key_bytes(width); }

  Scales& scales() const { return *reinterpret_cast<Scales*>(data); }
  int16_t* keys() const { return reinterpret_cast<int16_t*>(data + sizeof(Scales)); }  // [width / 2][kPageSize][2]
  int16_t* values(int width) const { return keys() + kPageSize * width; }              // [kPageSize / 2][width][2]

  uint8_t* data;
};

}  // namespace headrace
