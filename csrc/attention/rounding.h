// Turns a head of floats into the integers that paged attention multiplies. `width` is a multiple of kLanes.
#pragma once

#include <algorithm>

#include "attention/kv_record.h"
#include "simd/rows.h"

namespace headrace {

constexpr float kLeastMagnitude = 1e-15f;  // so that a head of zeros has a finite gain

HEADRACE_INLINE void round_head(const float* head, int width, float gain, int16_t* out) {
  for (int i = 0; i < width; i += kLanes) store_int16(out + i, round_to_int(load<F32>(head + i) * gain));
}

HEADRACE_INLINE float length_of(const float* head, int width) {
  return std::max(std::sqrt(sum_of_squares(head, width)), kLeastMagnitude);
}

// For a key. Returns the scale: head = integers * scale.
inline float round_to_key_length(const float* head, int width, int16_t* out) {
  const float length = length_of(head, width);
  round_head(head, width, kKeyLength / length, out);
  return length * (1 / kKeyLength);
}

// For a value. Returns the gain: integers = head * gain.
inline float round_to_value_range(const float* head, int width, int16_t* out) {
  const float gain = kValueRange / std::max(max_magnitude(head, width), kLeastMagnitude);
  round_head(head, width, gain, out);
  return gain;
}

}  // namespace headrace
