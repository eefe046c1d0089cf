#include "attention/attend.h"

#include "attention/rounding.h"
#include "attention/tiles.h"
#include "simd/spans.h"

namespace headrace {
namespace {

constexpr int kNoWindow = 1 << 30;

// What Attend::read_queries needs: one head as floats and as integers, then every query's codes, scale and position.
size_t query_floats(int width, int count) { return 2 * width + count * width / 2 + round_up(2 * count, 16); }

// Where a segment of a split bundle leaves its softmaxes.
int partial_index(const AttentionPlan& plan, const AttentionPlan::Bundle& bundle, int kv_head, int segment) {
  return kv_head * plan.partials + bundle.first_partial + (segment - bundle.first_segment) * plan.queries(bundle);
}

}  // namespace

Attend::Attend(std::shared_ptr<KvCache> cache, int layer, Heads queries, Scoring scoring, BufferPtr output, int window)
    : cache_(std::move(cache)),
      layer_(cache_->layer(layer)),
      queries_(std::move(queries)),
      scoring_(std::move(scoring)),
      output_(std::move(output)),
      window_(window > 0 ? std::min(window, kNoWindow) : kNoWindow) {
  require(queries_.size() == layer_.head_size && queries_.count() % layer_.heads == 0,
          "the queries' shape does not suit the cache");
  require(output_->width() == queries_.count() * queries_.size(), "the output's width is not the queries'");
  require(cache_->window() == 0 || window_ <= cache_->window(), "the window is wider than the cache's");
  require(scoring_.sinks.empty() || int(scoring_.sinks.size()) == queries_.count(), "each head needs one sink");
  require(scoring_.cap >= 0 && scoring_.growth_period > 0, "the cap or the period of growth is out of range");
}

void Attend::run(ThreadPool& pool, Batch& batch) {
  require(batch.size() <= std::min(queries_.rows(), output_->rows()), "the queries or the output have too few rows");
  const int kv_heads = layer_.heads;
  const int group = queries_.count() / kv_heads;
  const AttentionPlan& plan =
      AttentionPlan::of(batch, {cache_.get(), window_, kv_heads, group, batch.size(), pool.size()});

  const int partial_count = kv_heads * plan.partials;
  float* shared = pool.shared_scratch().get<float>(Softmaxes::floats(layer_.width(), partial_count));
  const Softmaxes partials = Softmaxes::in(shared, layer_.width(), partial_count);

  const int whole = static_cast<int>(plan.whole_bundles.size());
  const int tasks = whole + static_cast<int>(plan.parts.size());
  pool.run(kv_heads * tasks, [&](int index, Scratch& scratch) {
    const int kv_head = index / tasks;
    const int task = index % tasks;
    if (task < whole) return attend_whole({batch, plan, plan.bundles[plan.whole_bundles[task]], kv_head}, scratch);
    const AttentionPlan::Part& part = plan.parts[task - whole];
    attend_part({batch, plan, plan.bundles[part.bundle], kv_head}, part.segment, partials, scratch);
  });

  const int split = static_cast<int>(plan.split_bundles.size());
  pool.run(kv_heads * split, [&](int index, Scratch&) {
    merge_parts({batch, plan, plan.bundles[plan.split_bundles[index % split]], index / split}, partials);
  });
}

void Attend::attend_whole(const Task& task, Scratch& scratch) const {
  const int width = layer_.width();
  const size_t softmax_floats = Softmaxes::floats(width, task.count());
  float* memory = scratch.get<float>(2 * softmax_floats + query_floats(width, task.count()));
  const Softmaxes total = Softmaxes::in(memory, width, task.count());
  const Softmaxes part = Softmaxes::in(memory + softmax_floats, width, task.count());
  const Queries queries = read_queries(task, memory + 2 * softmax_floats);

  // Merging into an empty softmax copies exactly, so the first segment needs no merge.
  fold_segment(task, task.bundle.first_segment, queries, total);
  for (int segment = task.bundle.first_segment + 1; segment < task.bundle.end_segment; ++segment) {
    fold_segment(task, segment, queries, part);
    merge_segment(task, segment, part, total);
  }
  write_outputs(task, total);
}

void Attend::attend_part(const Task& task, int segment, Softmaxes partials, Scratch& scratch) const {
  const Queries queries = read_queries(task, scratch.get<float>(query_floats(layer_.width(), task.count())));
  fold_segment(task, segment, queries, partials.from(partial_index(task.plan, task.bundle, task.kv_head, segment)));
}

void Attend::merge_parts(const Task& task, Softmaxes partials) const {
  const auto part = [&](int segment) {
    return partials.from(partial_index(task.plan, task.bundle, task.kv_head, segment));
  };
  const Softmaxes total = part(task.bundle.first_segment);
  for (int segment = task.bundle.first_segment + 1; segment < task.bundle.end_segment; ++segment) {
    merge_segment(task, segment, part(segment), total);
  }
  write_outputs(task, total);
}

Queries Attend::read_queries(const Task& task, float* memory) const {
  const int width = layer_.width();
  const int count = task.count();
  float* floats = memory;
  int16_t* integers = reinterpret_cast<int16_t*>(memory + width);
  int16_t* codes = reinterpret_cast<int16_t*>(memory + 2 * width);
  float* scales = reinterpret_cast<float*>(codes + count * width);
  int* positions = reinterpret_cast<int*>(scales + count);

  for (int query = 0; query < count; ++query) {
    queries_.read(task.row(query), task.head(query), floats);
    positions[query] = task.position(query);
    scales[query] = score_factor(positions[query]) * round_to_key_length(floats, width, integers);
    for (int channel = 0; channel < width; channel += kRun) {
      std::memcpy(codes + channel * count + query * kRun, integers + channel, kRun * sizeof(int16_t));
    }
  }
  return {width, count, window_, scoring_.cap * kLog2E, codes, scales, positions};
}

// Turns the dot product of a query and a key into a score in bits.
float Attend::score_factor(int position) const {
  const float factor = scoring_.scale * kLog2E;
  if (scoring_.growth_rate == 0) return factor;
  return factor * (1 + scoring_.growth_rate * std::log1p(float(position / scoring_.growth_period)));
}

void Attend::fold_segment(const Task& task, int segment, const Queries& queries, Softmaxes softmaxes) const {
  const AttentionPlan& plan = task.plan;
  softmaxes.reset(queries.count);

  // Visits past the segment's last run on into those of the next task, which this thread is likely to take.
  const auto block_of = [&](size_t index) {
    const bool wraps = index == plan.visits.size();
    const AttentionPlan::Visit& visit = plan.visits[wraps ? 0 : index];
    const int head = wraps ? std::min(task.kv_head + 1, layer_.heads - 1) : task.kv_head;
    KvBlock block{visit.block * kBlockSize, visit.page_count, {}};
    for (int page = 0; page < kBlockPages; ++page) block.records[page] = layer_.record(visit.pages[page], head);
    return block;
  };
  KvBlock next = block_of(plan.segments[segment].first_visit);
  for (int index = plan.segments[segment].first_visit; index < plan.segments[segment].end_visit; ++index) {
    const KvBlock block = std::exchange(next, block_of(index + 1));
    for (const KvRecord& record : next.records) {
      for (size_t at = 0; at < sizeof(KvRecord::Scales); at += kCacheLine) prefetch(record.data + at);
    }
    const int begin = (plan.visits[index].begin - task.bundle.begin) * plan.key.group;
    const int end = (plan.visits[index].end - task.bundle.begin) * plan.key.group;
    for (int query = begin; query < end; query += kQueryTile) {
      with_constant<kQueryTile>(end - query, [&](auto rows) {
        if (query == begin)
          fold_block<rows, true>(queries.from(query), softmaxes.from(query), block, next);
        else
          fold_block<rows, false>(queries.from(query), softmaxes.from(query), block, next);
      });
    }
  }
}

void Attend::merge_segment(const Task& task, int segment, Softmaxes part, Softmaxes total) const {
  const int start = task.plan.segments[segment].start;
  for (int query = 0; query < task.count(); ++query) {
    const int position = task.position(query);
    const bool sees_it = position >= start && position - window_ + 1 < start + kSegmentSize;
    if (sees_it) total.from(query).merge(part.from(query));
  }
}

void Attend::write_outputs(const Task& task, Softmaxes total) const {
  const int size = layer_.head_size;
  for (int query = 0; query < task.count(); ++query) {
    const int row = task.row(query);
    const int head = task.head(query);
    const Softmaxes softmax = total.from(query);
    float weight = softmax.weight();
    if (!scoring_.sinks.empty()) weight += softmax.weight_of(scoring_.sinks[head] * kLog2E);
    const float inverse = 1 / weight;
    for (int i = 0; i < size; i += kLanes) store(softmax.sums + i, load<F32>(softmax.sums + i) * inverse);
    copy_span(softmax.sums, size, output_->row(row) + head * size);
  }
}

}  // namespace headrace
