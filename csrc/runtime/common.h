// Argument checks and integer rounding.
#pragma once

#include <stdexcept>

namespace headrace {

// For everything that comes from Python, where it is raised as ValueError. Kernels trust what has been checked.
inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

template <typename T>
constexpr T ceil_div(T value, int divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
constexpr T round_up(T value, int multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace headrace
