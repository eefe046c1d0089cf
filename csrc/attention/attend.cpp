#include "attention/attend.h"

#include "attention/fold.h"
#include "attention/rounding.h"
#include "attention/walk.h"
#include "simd/prefetch.h"

namespace headrace {
namespace {

constexpr int kNoWindow = 1 << 30;

// What Attend::read_queries needs: one head as floats, every query's codes, scale and position, and the folder's part.
size_t own_floats(int width, int count) { return round_up(width + count * width / 2 + 2 * count + kLanes, 16); }
size_t query_floats(int width, int count) { return own_floats(width, count) + Folder::floats(width, count); }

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

  float* partials = pool.shared_scratch().get<float>(Softmaxes::floats(layer_.width(), kv_heads * plan.partials));

  pool.run(static_cast<int>(plan.tasks.size()), [&](int index, Scratch& scratch) {
    const auto [bundle, kv_head, first_segment, end_segment] = plan.tasks[index];
    const Task task{batch, plan, plan.bundles[bundle], kv_head};
    Walk walk(plan, layer_, index);
    if (end_segment - first_segment == task.bundle.end_segment - task.bundle.first_segment)
      attend_whole(task, walk, scratch);
    else
      attend_part(task, first_segment, walk, partials, scratch);
  });

  const int split = static_cast<int>(plan.split_bundles.size());
  pool.run(split * queries_.count(), [&](int index, Scratch&) {
    const int head = index / split;
    merge_parts({batch, plan, plan.bundles[plan.split_bundles[index % split]], head / group}, head % group, partials);
  });
}

void Attend::attend_whole(const Task& task, Walk& walk, Scratch& scratch) const {
  const int width = layer_.width();
  const size_t softmax_floats = Softmaxes::floats(width, task.count());
  float* memory = scratch.get<float>(2 * softmax_floats + query_floats(width, task.count()));
  const Softmaxes total = Softmaxes::in(memory, width, task.count());
  const Softmaxes part = Softmaxes::in(memory + softmax_floats, width, task.count());
  const Folder folder = read_queries(task, memory + 2 * softmax_floats);

  // Merging into an empty softmax copies exactly, so the first segment needs no merge.
  fold_segment(task, task.bundle.first_segment, walk, folder, total);
  for (int segment = task.bundle.first_segment + 1; segment < task.bundle.end_segment; ++segment) {
    fold_segment(task, segment, walk, folder, part);
    task.for_each_query([&](int query, int row, int) {
      if (sees(task, row, segment)) total.from(query).merge(part.from(query));
    });
  }
  task.for_each_query([&](int query, int row, int head) {
    if (const int later = query + kRowsAhead * task.plan.key.group; later < task.count()) {
      prefetch_span<true>(output_->row(task.row(later)) + head * layer_.head_size, layer_.head_size);
    }
    write_output(row, head, total.from(query));
  });
}

void Attend::attend_part(const Task& task, int segment, Walk& walk, float* partials, Scratch& scratch) const {
  const Folder folder = read_queries(task, scratch.get<float>(query_floats(layer_.width(), task.count())));
  fold_segment(task, segment, walk, folder, partial(task, segment, partials));
}

// For the query head that is number `member` of the task's group.
void Attend::merge_parts(const Task& task, int member, float* partials) const {
  const int group = task.plan.key.group;
  for (int query = member; query < task.count(); query += group) {
    const int row = task.row(query);
    const Softmaxes total = partial(task, task.bundle.first_segment, partials).from(query);
    for (int segment = task.bundle.first_segment + 1; segment < task.bundle.end_segment; ++segment) {
      if (sees(task, row, segment)) total.merge(partial(task, segment, partials).from(query));
    }
    write_output(row, task.kv_head * group + member, total);
  }
}

// Where a segment of a split bundle leaves its softmaxes.
Softmaxes Attend::partial(const Task& task, int segment, float* partials) const {
  const int first = task.kv_head * task.plan.partials + task.bundle.first_partial;
  const int index = first + (segment - task.bundle.first_segment) * task.count();
  return Softmaxes::in(partials + Softmaxes::floats(layer_.width(), index), layer_.width(), task.count());
}

Folder Attend::read_queries(const Task& task, float* memory) const {
  const int width = layer_.width();
  const int count = task.count();
  float* floats = memory;
  int16_t* codes = reinterpret_cast<int16_t*>(memory + width);
  float* scales = reinterpret_cast<float*>(codes + count * width);
  int* positions = reinterpret_cast<int*>(scales + count);

  task.for_each_query([&](int query, int row, int head) {
    if (const int later = query + kRowsAhead * task.plan.key.group; later < count) {
      queries_.prefetch(task.row(later), head);
    }
    queries_.read(row, head, floats);
    const float length = length_of(floats, width);
    for (int channel = 0; channel < width; channel += kRun) {
      round_head(floats + channel, kRun, kKeyLength / length, codes + channel * count + query * kRun);
    }
    positions[query] = task.batch.rows[row].position;
    scales[query] = score_factor(positions[query]) * (length * (1 / kKeyLength));
  });
  return {{width, count, window_, scoring_.cap * kLog2E, codes, scales, positions}, memory + own_floats(width, count)};
}

// Turns the dot product of a query and a key into a score in bits.
float Attend::score_factor(int position) const {
  const float factor = scoring_.scale * kLog2E;
  if (scoring_.growth_rate == 0) return factor;
  return factor * (1 + scoring_.growth_rate * std::log1p(float(position / scoring_.growth_period)));
}

void Attend::fold_segment(const Task& task, int segment, Walk& walk, const Folder& folder,
                          const Softmaxes& softmaxes) const {
  const AttentionPlan& plan = task.plan;
  softmaxes.reset(task.count());

  for (int index = plan.segments[segment].first_visit; index < plan.segments[segment].end_visit; ++index) {
    const int begin = (plan.visits[index].begin - task.bundle.begin) * plan.key.group;
    const int end = (plan.visits[index].end - task.bundle.begin) * plan.key.group;
    folder.fold(begin, end, softmaxes, walk.block(), walk.look_ahead());
    walk.advance();
  }
}

bool Attend::sees(const Task& task, int row, int segment) const {
  const int start = task.plan.segments[segment].start;
  const int position = task.batch.rows[row].position;
  return position >= start && position - window_ + 1 < start + kSegmentSize;
}

void Attend::write_output(int row, int head, const Softmaxes& softmax) const {
  const int size = layer_.head_size;
  float weight = softmax.weight();
  if (!scoring_.sinks.empty()) weight += softmax.weight_of(scoring_.sinks[head] * kLog2E);
  const float inverse = 1 / weight;
  float* output = output_->row(row) + head * size;
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) store(output + i, load<F32>(softmax.sums + i) * inverse);
  for (; i < size; ++i) output[i] = softmax.sums[i] * inverse;
}

}  // namespace headrace
