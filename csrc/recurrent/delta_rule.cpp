#include "recurrent/delta_rule.h"

#include "recurrent/delta_tiles.h"
#include "simd/rows.h"
#include "simd/spans.h"

namespace headrace {
namespace {

constexpr float kLengthEps = 1e-6f;
constexpr float kLeastDecay = 1e-20f;  // less would fill a state with subnormal numbers, which some CPUs are slow at

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

int token_count(const StateRun& run) { return run.accepted + run.rows(); }

void read_at_length(const float* head, int size, int width, float length, float* out) {
  copy_padded(head, size, width, out);
  const float gain = length / std::sqrt(sum_of_squares(out, width) + kLengthEps);
  for (int i = 0; i < width; i += kLanes) store(out + i, load<F32>(out + i) * gain);
}

}  // namespace

DeltaRule::DeltaRule(DeltaHeads heads, BufferPtr qkv, BufferPtr decay, BufferPtr strength, BufferPtr output, int slots,
                     int max_draft)
    : heads_(std::move(heads)),
      qkv_(std::move(qkv)),
      decay_(std::move(decay)),
      strength_(std::move(strength)),
      output_(std::move(output)),
      max_draft_(max_draft),
      slots_(slots, slot_floats(head_count(), heads_.key_size, heads_.value_size, max_draft), max_draft) {
  const auto [lowest, highest] = std::minmax_element(heads_.key_head_of.begin(), heads_.key_head_of.end());
  require(*lowest >= 0 && *highest < head_count(), "a value head names a key head that is not there");
  key_heads_ = *highest + 1;
  require(output_->width() == head_count() * heads_.value_size, "the output's width is not the values'");
  require(qkv_->width() == 2 * key_heads_ * heads_.key_size + output_->width(), "the input's width is not the heads'");
  require(decay_->width() == head_count() && strength_->width() == head_count() &&
              int(heads_.decay_rates.size()) == head_count(),
          "each value head needs a decay, a rate and a strength");
  require(int(heads_.norm_weight.size()) == heads_.value_size, "the norm's width is not a head's");
  heads_.norm_weight.resize(round_up(heads_.value_size, kStateStrip));
}

size_t DeltaRule::slot_floats(int heads, int key_size, int value_size, int max_draft) {
  require(
      std::min({heads, key_size, value_size}) > 0 && std::max({heads, key_size, value_size}) <= 4096 && max_draft >= 0,
      "a delta net's shape is out of range");
  const DeltaToken shape = DeltaToken::in(nullptr, key_size, value_size);
  return heads * (size_t(key_size) * shape.value_width + size_t(max_draft) * shape.update_floats());
}

void DeltaRule::run(ThreadPool& pool, Batch& batch) {
  require(batch.size() <= std::min({qkv_->rows(), decay_->rows(), strength_->rows(), output_->rows()}),
          "a buffer has too few rows");
  const std::vector<StateRun> runs = slots_.advance(batch);
  const int heads = static_cast<int>(runs.size()) * head_count();
  if (heads < pool.size()) return run_by_strips(pool, runs);
  pool.run(heads,
           [&](int task, Scratch& scratch) { run_head(runs[task / head_count()], task % head_count(), scratch); });
}

void DeltaRule::run_head(const StateRun& run, int head, Scratch& scratch) const {
  DeltaToken tokens = token_shape();
  float* spare_strip = scratch.get<float>(strip_floats() + size_t(token_count(run)) * tokens.floats());
  tokens.data = spare_strip + strip_floats();
  read_tokens(run, head, tokens);
  for (int column = 0; column < tokens.value_width; column += kStateStrip) {
    run_strip(run, head, column, tokens, spare_strip);
  }
  write_results(run, head, tokens);
}

// With fewer heads than threads, each stage of run_head is a job, so that a task can be one strip.
void DeltaRule::run_by_strips(ThreadPool& pool, const std::vector<StateRun>& runs) const {
  struct Head {
    const StateRun& run;
    int index;
    int first_token;
  };
  std::vector<Head> heads;
  int all_tokens = 0;
  for (const StateRun& run : runs) {
    for (int index = 0; index < head_count(); ++index) {
      heads.push_back({run, index, all_tokens});
      all_tokens += token_count(run);
    }
  }
  DeltaToken tokens = token_shape();
  tokens.data = pool.shared_scratch().get<float>(size_t(all_tokens) * tokens.floats());

  const auto for_each_head = [&](int tasks_of_each, auto stage) {
    pool.run(static_cast<int>(heads.size()) * tasks_of_each, [&](int task, Scratch& scratch) {
      const Head& head = heads[task / tasks_of_each];
      stage(head, tokens.after(head.first_token), task % tasks_of_each, scratch);
    });
  };
  for_each_head(1, [&](const Head& head, DeltaToken own, int, Scratch&) { read_tokens(head.run, head.index, own); });
  for_each_head(tokens.value_width / kStateStrip, [&](const Head& head, DeltaToken own, int strip, Scratch& scratch) {
    run_strip(head.run, head.index, strip * kStateStrip, own, scratch.get<float>(strip_floats()));
  });
  for_each_head(1, [&](const Head& head, DeltaToken own, int, Scratch&) { write_results(head.run, head.index, own); });
}

// The drafted tokens that were accepted, and then the run's own. Those that are drafted now go into the slot too.
void DeltaRule::read_tokens(const StateRun& run, int head, const DeltaToken& tokens) const {
  const int update_floats = tokens.update_floats();
  const size_t state_floats = size_t(heads_.key_size) * tokens.value_width;
  const size_t drafts_at = head_count() * state_floats + size_t(head) * max_draft_ * update_floats;

  // The accepted tokens' results were given in the last step, so they need no query.
  for (int i = 0; i < run.accepted; ++i) {
    copy_padded(run.source + drafts_at + i * update_floats, update_floats, tokens.floats(), tokens.after(i).data);
  }
  for (int i = 0; i < run.rows(); ++i) read_token(run.first_row + i, head, tokens.after(run.accepted + i));
  const DeltaToken drafted = tokens.after(run.accepted + run.sure);
  for (int i = 0; i < run.drafted; ++i) {
    copy_span(drafted.after(i).data, update_floats, run.target + drafts_at + i * update_floats);
  }
}

void DeltaRule::run_strip(const StateRun& run, int head, int column, const DeltaToken& tokens,
                          float* spare_strip) const {
  const int key_size = heads_.key_size;
  const int remembered = run.accepted + run.sure;
  const int count = token_count(run);
  const size_t strip_at = (size_t(head) * tokens.value_width + column) * key_size;

  if (!run.source) std::fill_n(spare_strip, strip_floats(), 0.0f);
  const float* from = run.source ? run.source + strip_at : spare_strip;
  // The next strip follows this one, in the next head too.
  const float* next_strip = run.source ? from + strip_floats() : run.target + strip_at;
  StripRow recalled = recall(from, tokens.key(), key_size, next_strip);
  for (int i = 0; i < count; ++i) {
    float* to = i < remembered ? run.target + strip_at : spare_strip;
    const float* next_key = tokens.after(std::min(i + 1, count - 1)).key();
    const float* ahead = i == count - 1 ? next_strip + strip_floats() / 2 : to;
    update_strip(from, to, tokens.after(i), column, key_size, next_key, recalled, ahead);
    from = to;
  }
}

void DeltaRule::write_results(const StateRun& run, int head, const DeltaToken& tokens) const {
  for (int i = 0; i < run.rows(); ++i) {
    float* result = tokens.after(run.accepted + i).value();
    rms_norm(result, heads_.norm_weight.data(), heads_.norm_eps, heads_.value_size, tokens.value_width, result);
    copy_span(result, heads_.value_size, output_->row(run.first_row + i) + head * heads_.value_size);
  }
}

DeltaToken DeltaRule::token_shape() const { return DeltaToken::in(nullptr, heads_.key_size, heads_.value_size); }

int DeltaRule::strip_floats() const { return heads_.key_size * kStateStrip; }

void DeltaRule::read_token(int row, int head, const DeltaToken& token) const {
  const int key_size = heads_.key_size;
  const float* query = qkv_->row(row) + heads_.key_head_of[head] * key_size;
  const float* key = query + key_heads_ * key_size;
  const float* value = qkv_->row(row) + 2 * key_heads_ * key_size + head * heads_.value_size;
  read_at_length(query, key_size, token.key_width, 1 / std::sqrt(float(key_size)), token.query());
  read_at_length(key, key_size, token.key_width, 1, token.key());
  copy_padded(value, heads_.value_size, token.value_width, token.value());

  const float decay = std::exp(-heads_.decay_rates[head] * softplus(decay_->row(row)[head]));
  token.decay() = decay < kLeastDecay ? 0 : decay;
  token.strength() = 1 / (1 + std::exp(-strength_->row(row)[head]));
}

}  // namespace headrace
