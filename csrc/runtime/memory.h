// Zeroed memory that costs nothing until it is touched.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "runtime/common.h"

namespace headrace {

constexpr int kHugePage = 2 << 20;

class Mapping {
 public:
  Mapping(size_t size, bool huge_pages);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  uint8_t* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  uint8_t* data_;
  size_t size_;
};

// Lays many allocations side by side, so that small ones get huge pages too.
class Arena {
 public:
  explicit Arena(size_t size) : memory_(size, true) {}
  uint8_t* allocate(size_t size);

 private:
  Mapping memory_;
  size_t used_ = 0;
};

// [rows, width] floats. Kernels may read and write each row up to a multiple of kPadding, and keep that part zero.
class Buffer {
 public:
  static constexpr int kPadding = 64;

  Buffer(int rows, int width);

  int rows() const { return rows_; }
  int width() const { return width_; }
  int padded_width() const { return round_up(width_, kPadding); }
  size_t stride() const { return padded_width() + 16; }  // an odd number of cache lines, so rows use all cache sets
  float* row(int index) const { return reinterpret_cast<float*>(memory_.data()) + index * stride(); }

 private:
  int rows_, width_;
  Mapping memory_;
};

// Working memory that only grows. Its contents do not outlast the next call of `get`.
class Scratch {
 public:
  template <typename T>
  T* get(size_t count) {
    const size_t lines = ceil_div(count * sizeof(T), sizeof(Line));
    if (lines_.size() < lines) lines_ = std::vector<Line>(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  std::vector<Line> lines_;
};

}  // namespace headrace
