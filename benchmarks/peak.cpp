// The machine's ceilings in one instruction set: multiply-adds and bytes read a second. kernels.py builds and runs it.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "runtime/cpu_features.h"
#include "runtime/memory.h"
#include "simd/simd.h"
#include "simd/tile_registers.h"

using namespace headrace;

constexpr int kChains = 12;  // independent sums, to hide the latency
constexpr int kStreams = 8;  // for each thread, to keep its prefetchers busy
constexpr int kRounds = 10'000'000;

#ifdef __aarch64__
#define OPAQUE(x) asm volatile("" : "+w"(x))
#else
#define OPAQUE(x) asm volatile("" : "+x"(x))
#endif

template <typename Vector, typename Step>
void repeat(Step step) {
  Vector sums[kChains] = {}, a{}, b{};
  OPAQUE(b);
  for (int round = 0; round < kRounds; ++round) {
    unroll<kChains>(HEADRACE_LAMBDA(auto chain) {
      OPAQUE(a);
      sums[chain] = step(sums[chain], a, b);
    });
  }
  unroll<kChains>(HEADRACE_LAMBDA(auto chain) { OPAQUE(sums[chain]); });
}

template <typename Work>
double best_seconds(int threads, Work work, int attempts = 9) {
  double best = 1e9;
  for (int attempt = 0; attempt < attempts; ++attempt) {
    const auto began = std::chrono::steady_clock::now();
    std::vector<std::thread> others;
    for (int thread = 1; thread < threads; ++thread) others.emplace_back(work, thread);
    work(0);
    for (std::thread& other : others) other.join();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count());
  }
  return best;
}

// Of multiplying alone, with nothing loaded or stored.
template <bool HasTiles>
double tile_products_per_second(int threads) {
  if constexpr (HasTiles) {
    supported_instruction_sets();  // asks the system for the registers
    constexpr int kSums = 4, kTileRounds = kRounds / 100;
    const double seconds = best_seconds(
        threads,
        [](int) {
          alignas(kCacheLine) static const int8_t bytes[kTileHeight][kTileBytes] = {{1}};
          shape_tiles<kTileBytes>();
          load_tile<kLeftTile>(bytes, kTileBytes);
          load_tile<kRightTile>(bytes, kTileBytes);
          for (int round = 0; round < kTileRounds; ++round) {
            unroll<kSums>(HEADRACE_LAMBDA(auto sum) { dot_tiles<kSumTile + sum, kLeftTile, kRightTile>(); });
          }
        },
        100);
    return 1.0 * threads * kTileRounds * kSums * kTileHeight * kTileHeight * kTileBytes / seconds;
  }
  return 0;
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  const auto lanes_per_second = [&]<typename Vector>(Vector, auto step) {
    return 1.0 * threads * kRounds * kChains * kLanes / best_seconds(threads, [&](int) { repeat<Vector>(step); });
  };
  const double floats = lanes_per_second(F32{}, [](F32 sum, F32 a, F32 b) { return fma(a, b, sum); });
  const double pairs = 2 * lanes_per_second(I32{}, [](I32 sum, I32 a, I32 b) { return dot_pairs(sum, a, b); });
  const double tiles = tile_products_per_second<HAS_TILES>(threads);
  const double bytes = 4 * lanes_per_second(I32{}, [](I32 sum, I32 a, I32 b) { return dot_bytes(sum, a, b); });

  const Mapping memory(size_t{1} << 29, true);
  std::memset(memory.data(), 1, memory.size());
  const size_t stream =
      (memory.size() / threads / kStreams / kCacheLine - 5) * kCacheLine;  // not in the same cache sets
  const double seconds = best_seconds(threads, [&](int thread) {
    const uint8_t* from = memory.data() + kStreams * stream * thread;
    I32 sum{};
    for (size_t at = 0; at < stream; at += sizeof(I32)) {
      unroll<kStreams>(HEADRACE_LAMBDA(auto part) { sum ^= load<I32>(from + part * stream + at); });
    }
    OPAQUE(sum);
  });
  std::printf(R"({"float32": %g, "int16": %g, "int8": %g, "tiles": %g, "bytes": %g})", floats, pairs, bytes, tiles,
              memory.size() / seconds);
}
