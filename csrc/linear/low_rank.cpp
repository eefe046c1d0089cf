#include "linear/low_rank.h"

#include "linear/rounded_rows.h"

namespace headrace {
namespace {

constexpr int kAhead = 2048;  // how many weights ahead to fetch: an adapter's matrices lie in the order of their use

// Each sum goes over the inputs in ascending order, so a row's result does not depend on the rows beside it.
template <int Rows, int Vectors, typename Finish>
HEADRACE_INLINE void multiply_panel(const ThinMatrix& matrix, int first_vector, const float* const* rows,
                                    Finish& finish) {
  F32 sums[Rows][Vectors];
  clear(sums);
  const uint16_t* weights = matrix.panel_at(first_vector);
  const int inputs = matrix.inputs();
  for (int k = 0; k < inputs; ++k, weights += Vectors * kLanes) {
    prefetch(weights + kAhead);
    F32 w[Vectors];
    unroll<Vectors>(HEADRACE_LAMBDA(auto v) { w[v] = load_float16(weights + v * kLanes); });
    unroll<Rows>(HEADRACE_LAMBDA(auto r) {
      const F32 x = splat(rows[r][k]);
      unroll<Vectors>(HEADRACE_LAMBDA(auto v) { sums[r][v] = fma(w[v], x, sums[r][v]); });
    });
  }
  unroll<Rows>(HEADRACE_LAMBDA(auto r) {
    unroll<Vectors>(HEADRACE_LAMBDA(auto v) { finish(r, (first_vector + v) * kLanes, sums[r][v]); });
  });
}

// Calls finish(row, first output, sums) for each vector of the product.
template <int Rows, typename Finish>
void multiply(const ThinMatrix& matrix, const float* const* rows, Finish finish) {
  int vector = 0;
  for (; vector + kPanelVectors <= matrix.vectors(); vector += kPanelVectors) {
    multiply_panel<Rows, kPanelVectors>(matrix, vector, rows, finish);
  }
  if (vector < matrix.vectors()) multiply_panel<Rows, 1>(matrix, vector, rows, finish);
}

}  // namespace

size_t ThinMatrix::bytes(int outputs, int inputs) {
  return round_up(size_t(round_up(outputs, kLanes)) * inputs * sizeof(uint16_t), kCacheLine);
}

ThinMatrix::ThinMatrix(int outputs, int inputs, const uint16_t* values, std::shared_ptr<Arena> arena)
    : outputs_(outputs), inputs_(inputs), arena_(std::move(arena)) {
  require(outputs > 0 && inputs > 0, "a matrix is empty");
  data_ = reinterpret_cast<uint16_t*>(arena_->allocate(bytes(outputs, inputs)));
  for (int output = 0; output < outputs; ++output) {
    const int first = output - output % kPanelWidth;
    const int width = std::min(kPanelWidth, vectors() * kLanes - first);
    uint16_t* lane = data_ + size_t(first) * inputs + (output - first);
    for (int k = 0; k < inputs; ++k) lane[size_t(k) * width] = values[size_t(output) * inputs + k];
  }
}

AddLowRank::AddLowRank(RowSource source, std::vector<RowSink> sinks, int places)
    : source_(std::move(source)), sinks_(std::move(sinks)) {
  require(places > 0, "there is no place for an adapter");
  places_.resize(places);
  for (const RowSink& sink : sinks_) require(!source_.reads(*sink.buffer), "an output is an input too");
}

void AddLowRank::set(int place, std::optional<LowRank> matrices) {
  require(place >= 0 && place < int(places_.size()), "there is no such place for an adapter");
  if (matrices) {
    require(matrices->down.inputs() == source_.width(), "the input's width is not the matrix's");
    int ranks = 0;
    for (const UpProjection& up : matrices->ups) {
      require(up.sink >= 0 && up.sink < int(sinks_.size()), "there is no such output");
      require(up.matrix.outputs() == sinks_[up.sink].buffer->width(), "the output's width is not the matrix's");
      ranks += up.matrix.inputs();
    }
    require(ranks == matrices->down.outputs(), "the ranks do not add up");
  }
  places_[place] = std::move(matrices);
}

// The rows are sorted by their adapter, and a task is a tile of one adapter's.
void AddLowRank::run(ThreadPool& pool, Batch& batch) {
  if (!batch.has_adapters) return;
  require(batch.size() <= source_.rows(), "the input has too few rows");
  for (const RowSink& sink : sinks_) require(batch.size() <= sink.buffer->rows(), "an output has too few rows");

  std::vector<PlacedRow> rows;
  for (const Batch::Sequence& sequence : batch.sequences) {
    if (!sequence.adapter || !places_.at(*sequence.adapter)) continue;
    for (int row = sequence.first_row; row < sequence.end_row; ++row) rows.push_back({*sequence.adapter, row});
  }
  std::sort(rows.begin(), rows.end());

  std::vector<std::span<const PlacedRow>> tiles;
  for (size_t first = 0, end = 0; first < rows.size(); first = end) {
    while (end < rows.size() && end - first < kVectorRows && rows[end].place == rows[first].place) ++end;
    tiles.emplace_back(&rows[first], end - first);
  }
  pool.run(static_cast<int>(tiles.size()), [&](int tile, Scratch& scratch) { add_tile(tiles[tile], scratch); });
}

void AddLowRank::add_tile(std::span<const PlacedRow> rows, Scratch& scratch) const {
  const LowRank& matrices = *places_[rows[0].place];
  const int ranks = matrices.down.vectors() * kLanes;
  float* reduced = scratch.get<float>(kVectorRows * size_t(ranks + source_.padded_width()));
  float* work = reduced + kVectorRows * ranks;

  with_constant<kVectorRows>(static_cast<int>(rows.size()), [&](auto count) {
    const float* inputs[count];
    for (int r = 0; r < count; ++r) inputs[r] = source_.row(rows[r].row, work + r * source_.padded_width());
    multiply<count>(matrices.down, inputs,
                    [=](int r, int rank, F32 sums) HEADRACE_FORCED { store(reduced + r * ranks + rank, sums); });

    int first_rank = 0;
    for (const UpProjection& up : matrices.ups) {
      const RowSink& sink = sinks_[up.sink];
      float* outputs[count];
      for (int r = 0; r < count; ++r) {
        inputs[r] = reduced + r * ranks + first_rank;
        outputs[r] = sink.buffer->row(rows[r].row);
      }
      const float gain = up.gain * sink.scale;
      multiply<count>(up.matrix, inputs, [&outputs, gain](int r, int output, F32 sums) HEADRACE_FORCED {
        store(outputs[r] + output, fma(sums, splat(gain), load<F32>(outputs[r] + output)));
      });
      // A row that is not finite must not spoil later ones through the padding.
      for (float* row : outputs) std::fill(row + up.matrix.outputs(), row + up.matrix.vectors() * kLanes, 0.0f);
      first_rank += up.matrix.inputs();
    }
  });
}

}  // namespace headrace
