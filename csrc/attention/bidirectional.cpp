#include "attention/bidirectional.h"

#include "attention/float_tiles.h"
#include "simd/spans.h"

namespace headrace {
namespace {

constexpr int kMaxSpan = 256;  // queries; a task reads its input's keys and values once for them all
constexpr int kTasksPerThread = 4;

}  // namespace

struct AttendBothWays::Workspace {
  int width;
  float* keys;    // [kKeyBlock][width]
  float* values;  // [kKeyBlock][width]
  float* heads;   // [kLanes][width], on their way to or from a strip
  float* biases;  // [kKeyBlock + kMaxSpan]
  float* strips;

  Workspace(Scratch& scratch, int width, int queries) : width(width) {
    const int strip_floats = ceil_div(queries, kStrip) * QueryStrip::floats(width);
    keys = scratch.get<float>((2 * kKeyBlock + kLanes) * width + kKeyBlock + kMaxSpan + strip_floats);
    values = keys + kKeyBlock * width;
    heads = values + kKeyBlock * width;
    biases = heads + kLanes * width;
    strips = biases + kKeyBlock + kMaxSpan;
  }

  QueryStrip strip_of(int query) const {
    return QueryStrip::in(strips + query / kStrip * QueryStrip::floats(width), width);
  }
};

AttendBothWays::AttendBothWays(Heads queries, Heads keys, Heads values, float score_scale,
                               std::vector<float> distance_bias, BufferPtr output)
    : queries_(std::move(queries)),
      keys_(std::move(keys)),
      values_(std::move(values)),
      score_scale_(score_scale),
      distance_bias_(std::move(distance_bias)),
      output_(std::move(output)) {
  require(values_.size() == keys_.size() && values_.count() == keys_.count(), "the values' shape is not the keys'");
  require(queries_.size() == keys_.size() && queries_.count() % keys_.count() == 0,
          "the queries' shape does not suit the keys");
  require(output_->width() == queries_.count() * queries_.size(), "the output's width is not the queries'");
  require(distance_bias_.empty() || distance_bias_.size() % (2 * queries_.count()) == size_t(queries_.count()),
          "each head needs a bias for an odd number of distances");
}

void AttendBothWays::run(ThreadPool& pool, Batch& batch) {
  require(batch.size() <= std::min({queries_.rows(), keys_.rows(), values_.rows(), output_->rows()}),
          "a buffer has too few rows");
  const std::vector<Span> all = spans(batch, pool.size());
  const int heads = queries_.count();
  const int tasks = static_cast<int>(all.size()) * heads;
  pool.run(tasks, [&](int task, Scratch& scratch) {
    if (task + 1 < tasks) fetch_start(all[(task + 1) / heads], (task + 1) % heads);
    attend(all[task / heads], task % heads, scratch);
  });
}

std::vector<AttendBothWays::Span> AttendBothWays::spans(const Batch& batch, int threads) const {
  const int for_balance = ceil_div(batch.size() * queries_.count(), threads * kTasksPerThread);
  const int most = std::min(round_up(for_balance, kStrip), kMaxSpan);
  std::vector<Span> all;
  for (const Batch::Sequence& input : batch.sequences) {
    const int length = input.end_row - input.first_row;
    require(length == 0 || batch.rows[input.first_row].position == 0, "an encoder needs each input whole");
    for (int begin = 0; begin < length; begin += most) {
      all.push_back({input.first_row, length, begin, std::min(begin + most, length)});
    }
  }
  return all;
}

void AttendBothWays::attend(const Span& span, int head, Scratch& scratch) const {
  const int count = span.end - span.begin;
  const int kv_head = head / (queries_.count() / keys_.count());
  const Workspace work(scratch, queries_.width(), count);
  read_queries(span, head, work);

  for (int first_key = 0; first_key < span.length; first_key += kKeyBlock) {
    const FloatBlock block{std::min(kKeyBlock, span.length - first_key), keys_.size(), work.width, work.keys,
                           work.values};
    for (int key = 0; key < block.count; ++key) {
      keys_.read(span.first_row + first_key + key, kv_head, work.keys + key * work.width);
      values_.read(span.first_row + first_key + key, kv_head, work.values + key * work.width);
    }
    fetch_block(span, kv_head, first_key + kKeyBlock);
    if (!distance_bias_.empty()) read_biases(span, head, first_key, work);
    for (int query = 0; query < count; query += kStrip) {
      const float* biases = distance_bias_.empty() ? nullptr : work.biases + kKeyBlock + query;
      with_constant<kStripVectors>(ceil_div(count - query, kLanes),
                                   [&](auto vectors) { fold_floats<vectors>(work.strip_of(query), block, biases); });
    }
  }
  write_outputs(span, head, work);
}

// A head is a few cache lines of each row, which the CPU does not foresee.
void AttendBothWays::fetch_block(const Span& span, int kv_head, int first_key) const {
  for (int key = first_key; key < std::min(first_key + kKeyBlock, span.length); ++key) {
    for (int i = 0; i < keys_.size(); i += kCacheLine / sizeof(float)) {
      prefetch(keys_.raw(span.first_row + key, kv_head) + i);
      prefetch(values_.raw(span.first_row + key, kv_head) + i);
    }
  }
}

// What a task reads first, and for a short input all that it reads and writes.
void AttendBothWays::fetch_start(const Span& span, int head) const {
  fetch_block(span, head / (queries_.count() / keys_.count()), 0);
  for (int query = span.begin; query < std::min(span.begin + kKeyBlock, span.end); ++query) {
    for (int i = 0; i < queries_.size(); i += kCacheLine / sizeof(float)) {
      prefetch(queries_.raw(span.first_row + query, head) + i);
      prefetch(output_->row(span.first_row + query) + head * queries_.size() + i);
    }
  }
}

// Also empties their softmaxes.
void AttendBothWays::read_queries(const Span& span, int head, const Workspace& work) const {
  const int count = span.end - span.begin;
  const float to_bits = score_scale_ * kLog2E;
  for (int first = 0; first < count; first += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const int query = std::min(first + lane, count - 1);  // spare lanes repeat the last
      queries_.read(span.first_row + span.begin + query, head, work.heads + lane * work.width);
    }
    const QueryStrip strip = work.strip_of(first);
    const int column = first % kStrip;
    for (int channel = 0; channel < work.width; channel += kLanes) {
      copy_transposed(work.heads + channel, work.width, strip.queries + channel * kStrip + column, kStrip);
    }
    for (int at = column; at < work.width * kStrip; at += kStrip) {
      store(strip.queries + at, load<F32>(strip.queries + at) * to_bits);
      store(strip.sums + at, F32{});
    }
    store(strip.peaks + column, splat(kUnseen));
    store(strip.weights + column, F32{});
  }
}

// Key k of the block and query q of the span get entry kKeyBlock + q - k.
void AttendBothWays::read_biases(const Span& span, int head, int first_key, const Workspace& work) const {
  const int distances = static_cast<int>(distance_bias_.size()) / queries_.count();
  const int reach = distances / 2;
  const float* by_distance = distance_bias_.data() + head * distances + reach;
  const int first = kKeyBlock + 1 - std::min(kKeyBlock, span.length - first_key);
  const int end = kKeyBlock + round_up(span.end - span.begin, kLanes);
  for (int i = first; i < end; ++i) {
    const int distance = first_key - span.begin + kKeyBlock - i;
    work.biases[i] = by_distance[std::clamp(distance, -reach, reach)] * kLog2E;
  }
}

void AttendBothWays::write_outputs(const Span& span, int head, const Workspace& work) const {
  const int count = span.end - span.begin;
  const int size = queries_.size();
  for (int first = 0; first < count; first += kLanes) {
    const QueryStrip strip = work.strip_of(first);
    const int column = first % kStrip;
    const F32 inverse = 1.0f / load<F32>(strip.weights + column);
    for (int at = column; at < size * kStrip; at += kStrip)
      store(strip.sums + at, load<F32>(strip.sums + at) * inverse);
    for (int channel = 0; channel < size; channel += kLanes) {
      copy_transposed(strip.sums + channel * kStrip + column, kStrip, work.heads + channel, work.width);
    }
    for (int lane = 0; lane < std::min(kLanes, count - first); ++lane) {
      float* output = output_->row(span.first_row + span.begin + first + lane) + head * size;
      copy_span(work.heads + lane * work.width, size, output);
    }
  }
}

}  // namespace headrace
