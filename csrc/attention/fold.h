// The inner kernels of causal attention, which fold one block of keys and values into some queries' running softmaxes.
//
// One uses vectors, and one tile registers. Their integer sums are exact and their float arithmetic is shared
// (weighing.h), so both give the same bits.
#pragma once

#include <optional>

#include "attention/kv_record.h"
#include "attention/softmaxes.h"

namespace headrace {

struct SplitColumns;
struct SplitRow;

// How many queries each kernel takes at once.
constexpr int kVectorQueries = 6, kMatrixQueries = 16;

constexpr int kRun = kPageSize;  // channels of keys, or positions of values, in one unrolled run

struct Queries {
  int width, count;
  int window;            // how many positions each sees
  float cap;             // of a score in bits; 0 if there is none
  const int16_t* codes;  // [width / kRun][count][kRun], so that a tile's rows are a constant distance apart
  const float* scales;   // turn a dot product with a scaled key into a score in bits
  const int* positions;  // a vector may be loaded from any of them

  Queries from(int query) const {
    return {width, count, window, cap, codes + query * kRun, scales + query, positions + query};
  }
};

struct KvBlock {
  int start;  // position
  int page_count;
  KvRecord records[kBlockPages];
};

// Fetches a block's worth of later ones while this one is in use. A core reads several streams of memory faster than
// one, so it takes a line of each in turn.
struct Lookahead {
  static constexpr int kStreams = 2 * kBlockPages;

  const uint8_t* streams[kStreams];
  size_t bytes;  // of each
};

// How far a lookahead has come.
struct Fetcher {
  const Lookahead& ahead;
  size_t at = 0;

  bool is_done() const { return at >= ahead.bytes; }
  HEADRACE_INLINE void fetch(int line) const {
    prefetch(ahead.streams[line % Lookahead::kStreams] + at + line / Lookahead::kStreams * kCacheLine);
  }
  HEADRACE_INLINE void skip(int lines) { at += lines / Lookahead::kStreams * kCacheLine; }
  HEADRACE_INLINE void fetch_up_to(size_t end) {
    for (; at < end; at += kCacheLine) unroll<Lookahead::kStreams>(HEADRACE_LAMBDA(auto line) { fetch(line); });
  }
};

// Folds `block` into the softmaxes of the first `count` queries, each of which must see at least one of its positions.
void fold_in_vectors(const Queries& queries, int count, const Softmaxes& softmaxes, const KvBlock& block,
                     const Lookahead& ahead);

// The same on matrix tiles, which must first split the block into bytes. It exists only with kMatrixTiles.
class MatrixFold {
 public:
  static size_t floats(int width, int count);

  // Takes the queries in as tiles need them. `memory` has floats(width, count).
  MatrixFold(const Queries& queries, float* memory);

  // For the queries from `begin` to `end`, and their softmaxes.
  void fold(int begin, int end, const Softmaxes& softmaxes, const KvBlock& block, const Lookahead& ahead) const;

 private:
  void split_keys(const KvBlock& block) const;
  void weigh_keys(int begin, int end, Softmaxes softmaxes, const KvBlock& block, const Lookahead& ahead) const;
  void split_values(const KvBlock& block) const;
  void add_values(int count, Softmaxes softmaxes, const Lookahead& ahead) const;

  Queries queries_;
  int depth_;
  SplitRow* split_queries_;  // [depth_][count]
  SplitRow* weights_;        // [count]
  SplitColumns* columns_;    // the block's keys, and then its values
  float* gains_;
};

// Gives each visit of a task to the kernel that is faster for it.
class Folder {
 public:
  static size_t floats(int width, int count) {
    if constexpr (kMatrixTiles) return MatrixFold::floats(width, count);
    return 0;
  }

  Folder(const Queries& queries, float* memory) : queries_(queries) {
    if constexpr (kMatrixTiles) {
      if (queries.count >= kManyQueries) matrix_ = MatrixFold(queries, memory);
    }
  }

  // `softmaxes` are those of all the task's queries.
  void fold(int begin, int end, const Softmaxes& softmaxes, const KvBlock& block, const Lookahead& ahead) const {
    if constexpr (kMatrixTiles) {
      if (end - begin >= kManyQueries) return matrix_->fold(begin, end, softmaxes.from(begin), block, ahead);
    }
    fold_in_vectors(queries_.from(begin), end - begin, softmaxes.from(begin), block, ahead);
  }

 private:
  static constexpr int kManyQueries = 2 * kVectorQueries + 1;

  Queries queries_;
  std::optional<MatrixFold> matrix_;
};

}  // namespace headrace
