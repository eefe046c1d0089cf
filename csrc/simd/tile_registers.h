// AMX's eight registers, which each hold a tile: up to 16 rows of 64 bytes. Only for code under `kMatrixTiles`.
//
// The CPU does not rename them, so a kernel takes turns between registers to overlap its steps. While they are in use,
// it does one vector operation a cycle rather than two.
#pragma once

#include <cstddef>

#include "simd/simd.h"

namespace headrace {

constexpr int kTileHeight = 16, kTileBytes = 64;

// Registers 0 to 3 hold sums, [16][16] int32. Then come two each of left sides, [16][depth] bytes, and of right sides,
// [depth / 4][16][4] bytes.
constexpr int kSumTile = 0, kLeftTile = 4, kRightTile = 6;

// Gives this thread's registers those shapes. Setting them takes 300 cycles, so that is skipped if they are still set.
template <int Depth>
HEADRACE_INLINE void shape_tiles() {
  struct alignas(64) Shapes {
    uint8_t palette[16];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static constexpr Shapes kWanted{
      {1}, {64, 64, 64, 64, Depth, Depth, 64, 64}, {16, 16, 16, 16, 16, 16, Depth / 4, Depth / 4}};
  Shapes current;
  asm volatile("sttilecfg %0" : "=m"(current));
  if (any(load<I32>(&current) != load<I32>(&kWanted))) asm volatile("ldtilecfg %0" : : "m"(kWanted));
}

// In assembly because GCC's intrinsics take no template's argument, and do not say which memory they touch.
// A load is several times slower if its rows cross cache lines.
template <int Tile>
HEADRACE_INLINE void load_tile(const void* from, size_t stride) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(Tile), "r"(from), "r"(stride) : "memory");
}

// For what is read once, and should not push the rest out of the first cache.
template <int Tile>
HEADRACE_INLINE void stream_tile(const void* from, size_t stride) {
  asm volatile("tileloaddt1 (%1,%2,1), %%tmm%c0" : : "i"(Tile), "r"(from), "r"(stride) : "memory");
}

template <int Tile>
HEADRACE_INLINE void store_tile(void* to, size_t stride) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(Tile), "r"(to), "r"(stride) : "memory");
}

template <int Tile>
HEADRACE_INLINE void clear_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

// Sum += Left @ Right, where the bytes of each side are int8_t or uint8_t.
template <int Sum, int Left, int Right, typename LeftByte = int8_t, typename RightByte = int8_t>
HEADRACE_INLINE void dot_tiles() {
#define HEADRACE_DOT_TILES(name) asm volatile(name " %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sum), "i"(Left), "i"(Right))
  if constexpr (std::is_signed_v<LeftByte> && std::is_signed_v<RightByte>)
    HEADRACE_DOT_TILES("tdpbssd");
  else if constexpr (std::is_signed_v<LeftByte>)
    HEADRACE_DOT_TILES("tdpbsud");
  else if constexpr (std::is_signed_v<RightByte>)
    HEADRACE_DOT_TILES("tdpbusd");
  else
    HEADRACE_DOT_TILES("tdpbuud");
#undef HEADRACE_DOT_TILES
}

}  // namespace headrace
