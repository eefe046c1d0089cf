// The machine's ceilings in one instruction set: multiply-adds and bytes read a second. kernels.py builds and runs it.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "runtime/memory.h"
#include "simd/simd.h"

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
double best_seconds(int threads, Work work) {
  double best = 1e9;
  for (int attempt = 0; attempt < 9; ++attempt) {
    const auto began = std::chrono::steady_clock::now();
    std::vector<std::thread> others;
    for (int thread = 1; thread < threads; ++thread) others.emplace_back(work, thread);
    work(0);
    for (std::thread& other : others) other.join();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count());
  }
  return best;
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  const auto lanes_per_second = [&]<typename Vector>(Vector, auto step) {
    return 1.0 * threads * kRounds * kChains * kLanes / best_seconds(threads, [&](int) { repeat<Vector>(step); });
  };
  const double floats = lanes_per_second(F32{}, [](F32 sum, F32 a, F32 b) { return fma(a, b, sum); });
  const double pairs = 2 * lanes_per_second(I32{}, [](I32 sum, I32 a, I32 b) { return dot_pairs(sum, a, b); });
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
  std::printf(R"({"float32": %g, "int16": %g, "int8": %g, "bytes": %g})", floats, pairs, bytes,
              memory.size() / seconds);
}
