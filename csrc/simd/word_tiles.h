// Exact products of int16 matrices on AMX's tiles, which multiply only bytes: each value is split into a signed high
// byte and an unsigned low one, and the four products are put together again.
#pragma once

#include "simd/tile_registers.h"

namespace headrace {

constexpr int kSplitDepth = 64;  // how many values of a row and of a column one step multiplies

// Each lane has two int16 in `first` and two in `second`, and gets four bytes in `high` and four in `low`.
HEADRACE_INLINE void split_bytes(I32 first, I32 second, I32& high, I32& low) {
  constexpr __mmask64 kEven = 0x5555555555555555;
  const __m512i swap = _mm512_set4_epi32(0x0e0f0c0d, 0x0a0b0809, 0x06070405, 0x02030001);
  high = (I32)_mm512_mask_shuffle_epi8((__m512i)second, kEven, (__m512i)first, swap);
  low = (I32)_mm512_mask_shuffle_epi8((__m512i)first, ~kEven, (__m512i)second, swap);
}

// kSplitDepth values of one row of the left matrix.
struct SplitRow {
  I32 high, low;

  HEADRACE_INLINE void set(const int16_t* values) {
    split_bytes(load<I32>(values), load<I32>(values + kSplitDepth / 2), high, low);
  }
};

// kSplitDepth values of kLanes columns of the right matrix.
struct SplitColumns {
  static constexpr int kPairs = kSplitDepth / 2;

  I32 high[kPairs / 2], low[kPairs / 2];

  // pair_of(i) has values 2i and 2i + 1 of each column, in its lane.
  template <typename Pairs>
  HEADRACE_INLINE void set(Pairs&& pair_of) {
    unroll<kPairs / 2>(HEADRACE_LAMBDA(auto i) { split_bytes(pair_of(i), pair_of(i + kPairs / 2), high[i], low[i]); });
  }
};

// The sums of kTileHeight rows times kLanes columns, by the place value of their bytes' products.
struct SplitSums {
  I32 low[kTileHeight], middle[kTileHeight], high[kTileHeight];

  // low + (middle << 8) + (high << 16), which wraps. Shifts would take the one port that multiplies floats meanwhile.
  HEADRACE_INLINE I32 row(int r) const {
    const __m512i one_byte_up = _mm512_set4_epi32(0x0e0d0c80, 0x0a090880, 0x06050480, 0x02010080);
    const __m512i sum = _mm512_add_epi32(_mm512_shuffle_epi8((__m512i)middle[r], one_byte_up), (__m512i)low[r]);
    const __m512i two_bytes_up =
        load<__m512i>(reinterpret_cast<const uint8_t*>(this) + offsetof(SplitSums, high) + r * sizeof(I32) - 2);
    return (I32)_mm512_mask_add_epi16(sum, 0xaaaaaaaa, sum, two_bytes_up);
  }
};

// A matrix of SplitRow times one of SplitColumns.
struct SplitProduct {
  const SplitRow* rows;  // [depth][row_stride]; read up to a multiple of kTileHeight rows
  int row_count, row_stride;
  const SplitColumns* columns;  // [column_count][depth]
  int column_count;
  int depth;  // in steps of kSplitDepth

  // One tile of the result.
  struct Place {
    int row, column;
  };

  // Calls take(place, for_each_row) for each place, row by row. That must call for_each_row(use, between) once, which
  // calls use(r, sums) for each of the tile's rows and between(quarter) for each quarter of a whole tile. The tiles
  // must have the shape of shape_tiles<kSplitDepth>().
  //
  // Three places are under way at once, with their steps interleaved: one is multiplied, one stored and one taken.
  template <typename Take>
  HEADRACE_INLINE void run(Take&& take) const {
    SplitSums buffers[2];
    SplitSums *stored = &buffers[0], *ready = &buffers[1];
    const auto nothing = [](auto) {};
    advance({0, 0}, nullptr, nothing);
    advance(after({0, 0}), ready, nothing);

    for (Place at{0, 0}; at.row < row_count; at = after(at), std::swap(stored, ready)) {
      const Place next = after(at);
      const int height = row_count - at.row;
      const auto for_each_row = HEADRACE_LAMBDA(auto&& use, auto&& between) {
        const auto use_quarter = HEADRACE_LAMBDA(auto quarter) {
          unroll<kTileHeight / 4>(HEADRACE_LAMBDA(auto i) {
            constexpr int r = quarter * kTileHeight / 4 + i;
            if (r < height) use(r, ready->row(r));
          });
          between(quarter);
        };
        advance(after(next), next.row < row_count ? stored : nullptr, use_quarter);
      };
      take(at, for_each_row);
    }
  }

 private:
  static constexpr int kHighSums = kSumTile, kMiddleSums = kSumTile + 1, kLowSums = kSumTile + 2;
  static constexpr int kHighRows = kLeftTile, kLowRows = kLeftTile + 1;
  static constexpr int kHighColumns = kRightTile, kLowColumns = kRightTile + 1;

  Place after(Place at) const {
    return at.column + 1 < column_count ? Place{at.row, at.column + 1} : Place{at.row + kTileHeight, 0};
  }

  // Moves the sums of the place before `at` to `last`, unless that is null, and multiplies those of `at`, unless that
  // is past the end. Calls between(0) to between(3) among the steps.
  template <typename Between>
  HEADRACE_INLINE void advance(Place at, SplitSums* last, Between&& between) const {
    const bool exists = at.row < row_count;
    const bool has_new_rows = exists && (depth > 1 || at.column == 0);
    const SplitRow* left = rows + at.row;
    const SplitColumns* right = columns + at.column * depth;

    if (has_new_rows) load_tile<kHighRows>(&left->high, sizeof(SplitRow));
    if (exists) load_tile<kHighColumns>(right->high, kTileBytes);
    if (last) store_tile<kHighSums>(last->high, kTileBytes);
    clear_tile<kHighSums>();
    if (exists) dot_tiles<kHighSums, kHighRows, kHighColumns, int8_t, int8_t>();
    between(std::integral_constant<int, 0>{});

    if (has_new_rows) load_tile<kLowRows>(&left->low, sizeof(SplitRow));
    if (exists) load_tile<kLowColumns>(right->low, kTileBytes);
    if (last) store_tile<kMiddleSums>(last->middle, kTileBytes);
    clear_tile<kMiddleSums>();
    if (exists) dot_tiles<kMiddleSums, kLowRows, kHighColumns, uint8_t, int8_t>();
    between(std::integral_constant<int, 1>{});

    if (exists) dot_tiles<kMiddleSums, kHighRows, kLowColumns, int8_t, uint8_t>();
    between(std::integral_constant<int, 2>{});

    if (last) store_tile<kLowSums>(last->low, kTileBytes);
    clear_tile<kLowSums>();
    if (exists) dot_tiles<kLowSums, kLowRows, kLowColumns, uint8_t, uint8_t>();
    for (int step = 1; exists && step < depth; ++step) add_step(left[step * row_stride], right[step]);
    between(std::integral_constant<int, 3>{});
  }

  HEADRACE_INLINE static void add_step(const SplitRow& left, const SplitColumns& right) {
    load_tile<kHighRows>(&left.high, sizeof(SplitRow));
    load_tile<kHighColumns>(right.high, kTileBytes);
    dot_tiles<kHighSums, kHighRows, kHighColumns, int8_t, int8_t>();
    load_tile<kLowRows>(&left.low, sizeof(SplitRow));
    dot_tiles<kMiddleSums, kLowRows, kHighColumns, uint8_t, int8_t>();
    load_tile<kLowColumns>(right.low, kTileBytes);
    dot_tiles<kMiddleSums, kHighRows, kLowColumns, int8_t, uint8_t>();
    dot_tiles<kLowSums, kLowRows, kLowColumns, uint8_t, uint8_t>();
  }
};

}  // namespace headrace
