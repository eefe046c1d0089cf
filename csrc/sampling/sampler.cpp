#include "sampling/sampler.h"

#include "sampling/logits.h"

namespace headrace {
namespace {

constexpr float kGreedyBelow = 1e-5f;
constexpr float kLeastWeight = 0x1p-120f;  // above what exp2 gives for an excluded token
constexpr float kLargestLogit = 1e30f;

// In [0, 1): SplitMix64 of the seed and a counter.
double uniform(const Draw& draw, int attempt) {
  uint64_t x = draw.seed + (uint64_t(draw.position) << 32 | uint32_t(attempt)) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return ((x ^ x >> 31) >> 11) * 0x1p-53;
}

bool adjusts_logits(const Draw& draw) {
  return !draw.bias.empty() || !draw.history.empty() || !draw.banned.empty() || !draw.allowed.empty();
}

// `counts` is working memory, one for each token.
void penalize(Row row, const Draw& draw, int32_t* counts) {
  for (int token : draw.history) counts[token] = 0;
  for (size_t i = draw.prompt_length; i < draw.history.size(); ++i) ++counts[draw.history[i]];
  for (int token : draw.history) {
    const int count = std::exchange(counts[token], -1);
    if (count < 0) continue;
    float logit = row[token];
    if (logit != 0) logit = logit > 0 ? logit / draw.repetition_penalty : logit * draw.repetition_penalty;
    logit -= draw.frequency_penalty * count + draw.presence_penalty * (count > 0);
    row[token] = std::clamp(logit, -kLargestLogit, kLargestLogit);
  }
}

void adjust(Row row, const Draw& draw, int32_t* counts) {
  for (const auto& [token, bias] : draw.bias) row[token] += bias;
  penalize(row, draw, counts);
  for (int token : draw.banned) row[token] = kExcluded;
  if (draw.allowed.empty()) return;
  for (size_t i = 0; i < row.size(); i += kLanes) {
    const auto byte = [&](size_t index) { return index < draw.allowed.size() ? uint8_t(draw.allowed[index]) : 0; };
    const int32_t bits = (byte(i / 8) | byte(i / 8 + 1) << 8) >> i % 8;
    store(&row[i], (splat(bits) >> lane_indices() & 1) != 0 ? load<F32>(&row[i]) : splat(kExcluded));
  }
}

// The weights of a row that are above some level, summed in runs so that a draw need not walk them all.
class Distribution {
 public:
  explicit Distribution(Row weights) : weights_(weights), runs_(ceil_div(weights.size(), kRun)) {}

  // Returns the sum of the weights that are left.
  double keep_above(float level) {
    level_ = level;
    total_ = 0;
    for (size_t run = 0; run < runs_.size(); ++run) {
      F32 sums[2] = {};
      for (size_t i = run * kRun; i < run_end(run); i += 2 * kLanes) {
        unroll<2>(HEADRACE_LAMBDA(auto v) {
          const F32 weight = load<F32>(&weights_[i + v * kLanes]);
          sums[v] += weight > level ? weight : F32{};
        });
      }
      total_ += runs_[run] = sum_lanes(sums[0] + sums[1])[0];
    }
    return total_;
  }

  // Where rounding carries `share` past the end of a run or of the row, it gives the last token there.
  int token_at(double share) const {
    double left = share * total_;
    size_t run = 0;
    for (size_t i = 0; i < runs_.size() && left >= 0; ++i) {
      if (runs_[i] > 0) left -= runs_[run = i];
    }
    left += runs_[run];
    int token = kNoToken;
    for (size_t i = run * kRun; i < run_end(run) && (left >= 0 || token == kNoToken); ++i) {
      if (weights_[i] > level_) left -= weights_[token = static_cast<int>(i)];
    }
    return token;
  }

 private:
  static constexpr int kRun = 512;
  size_t run_end(size_t run) const { return std::min(weights_.size(), (run + 1) * kRun); }

  Row weights_;
  std::vector<float> runs_;
  float level_ = 0;
  double total_ = 0;
};

int choose_at_random(Row row, float peak, const Draw& draw, Row weights) {
  float cutoff = kExcluded;
  if (draw.top_k > 0 && size_t(draw.top_k) < row.size()) cutoff = row[best_tokens(row, draw.top_k).back()];
  const float to_bits = kLog2E / draw.temperature, least = std::max(draw.min_p, kLeastWeight);
  for (size_t i = 0; i < row.size(); i += kLanes) {
    const F32 logit = load<F32>(&row[i]), weight = exp2((logit - peak) * to_bits);
    store(&weights[i], ((logit >= cutoff) & (weight >= least)) ? weight : F32{});
  }

  // top_p without sorting: a token is in the nucleus if those above it weigh less than top_p. If the drawn one is
  // not, neither is any below it, so draw again from those above.
  Distribution distribution(weights);
  const double nucleus = distribution.keep_above(0) * draw.top_p;
  for (int attempt = 0;; ++attempt) {
    const int token = distribution.token_at(uniform(draw, attempt));
    if (draw.top_p >= 1 || weights[token] == 1 || distribution.keep_above(weights[token]) < nucleus) return token;
  }
}

int choose(Row logits, float peak, const Draw& draw, Scratch& scratch) {
  const bool greedy = draw.temperature < kGreedyBelow;
  if (greedy && !adjusts_logits(draw)) return index_of(logits, peak);

  float* work = scratch.get<float>(2 * logits.size());
  Row row = logits;
  if (adjusts_logits(draw)) {
    if (draw.logprobs) row = Row(work + logits.size(), logits.size());  // those come from the logits as they were
    std::memmove(row.data(), logits.data(), logits.size_bytes());
    adjust(row, draw, reinterpret_cast<int32_t*>(work));
    peak = highest(row);
    if (!(peak > kExcluded)) return kNoToken;
  }
  return greedy ? index_of(row, peak) : choose_at_random(row, peak, draw, Row(work, logits.size()));
}

Drawn sample_row(Row row, const Draw& draw, Scratch& scratch) {
  Drawn drawn;
  const float peak = highest(row);
  if (!(peak > kExcluded)) return drawn;
  drawn.token = draw.given ? *draw.given : choose(row, peak, draw, scratch);
  if (drawn.token == kNoToken || !draw.logprobs) return drawn;

  const float log_total = log_sum_exp(row, peak);
  const auto logprob = [&](int token) { return row[token] - peak - log_total; };
  drawn.logprob = logprob(drawn.token);
  drawn.rank = count_above(row, row[drawn.token]) + 1;
  drawn.top_ids = draw.candidates.empty() ? best_tokens(row, *draw.logprobs) : draw.candidates;
  for (int token : drawn.top_ids) drawn.top_logprobs.push_back(logprob(token));
  return drawn;
}

void check(const Draw& draw, int vocabulary) {
  const auto check_token = [&](int token) {
    require(token >= 0 && token < vocabulary, "a draw names a token that is not there");
  };
  if (draw.given) check_token(*draw.given);
  for (const auto& entry : draw.bias) check_token(entry.first);
  for (int token : draw.candidates) check_token(token);
  for (int token : draw.history) check_token(token);
  for (int token : draw.banned) check_token(token);
  require(draw.prompt_length >= 0 && draw.logprobs.value_or(0) >= 0, "a draw's count is negative");
  require(draw.temperature >= 0 && draw.temperature <= 1e30f && draw.min_p <= 1 && draw.top_p >= 0,
          "a draw's setting is out of range");
}

}  // namespace

void check_draws(int vocabulary, const std::vector<const Draw*>& draws) {
  for (const Draw* draw : draws) {
    require(draw != nullptr, "a draw is missing");
    check(*draw, vocabulary);
  }
}

bool are_plain_greedy(const std::vector<const Draw*>& draws) {
  return std::ranges::all_of(draws, [](const Draw* draw) {
    return draw && draw->temperature < kGreedyBelow && !adjusts_logits(*draw) && !draw->given && !draw->logprobs;
  });
}

std::vector<Drawn> sample(ThreadPool& pool, Buffer& logits, int vocabulary, const std::vector<const Draw*>& draws) {
  require(vocabulary > 0 && vocabulary <= logits.width(), "the vocabulary is wider than the logits");
  require(draws.size() <= size_t(logits.rows()), "there are more draws than rows of logits");
  check_draws(vocabulary, draws);
  std::vector<Drawn> results(draws.size());
  pool.run(static_cast<int>(draws.size()), [&](int index, Scratch& scratch) {
    const Row row(logits.row(index), round_up(vocabulary, Buffer::kPadding));
    std::fill(row.begin() + vocabulary, row.end(), kExcluded);
    results[index] = sample_row(row, *draws[index], scratch);
    std::fill(row.begin() + vocabulary, row.end(), 0.0f);
  });
  return results;
}

}  // namespace headrace
