#include "linear/router.h"

#include <cmath>

#include "simd/functions.h"

namespace headrace {

ChooseExperts::ChooseExperts(BufferPtr logits, Rule rule, std::shared_ptr<Routes> routes)
    : logits_(std::move(logits)), rule_(std::move(rule)), routes_(std::move(routes)) {
  const size_t experts = routes_->groups();
  require(size_t(logits_->width()) == experts, "there is not one logit for each expert");
  require(rule_.choice_bias.size() == experts, "there is not one bias for each expert");
  require(rule_.gains.size() == experts, "there is not one gain for each expert");
}

void ChooseExperts::run(ThreadPool& pool, Batch& batch) {
  require(batch.size() <= std::min(logits_->rows(), routes_->max_rows()), "the logits or the routes have too few rows");
  const int length = logits_->padded_width();
  pool.run_rows(batch.size(), 16, [&](int row, Scratch& scratch) {
    float* scores = scratch.get<float>(2 * length);
    score(logits_->row(row), scores);
    choose(scores, scores + length, routes_->choices(row));
  });
  routes_->sort(batch.size());
}

void ChooseExperts::score(const float* logits, float* scores) const {
  const int experts = routes_->groups();
  if (!rule_.is_softmax) {
    for (int i = 0; i < experts; i += kLanes) store(scores + i, sigmoid(load<F32>(logits + i)));
    return;
  }
  const float highest = *std::max_element(logits, logits + experts);
  F32 sum{};
  for (int i = 0; i < experts; i += kLanes) {
    const F32 power = lane_indices() + i < experts ? exp2((load<F32>(logits + i) - highest) * kLog2E) : F32{};
    store(scores + i, power);
    sum += power;
  }
  sum = sum_lanes(sum);
  for (int i = 0; i < experts; i += kLanes) store(scores + i, load<F32>(scores + i) / sum);
}

void ChooseExperts::choose(const float* scores, float* merits, std::span<Routes::Choice> choices) const {
  const int experts = routes_->groups();
  for (int expert = 0; expert < experts; ++expert) merits[expert] = scores[expert] + rule_.choice_bias[expert];

  // A row that is not finite may choose one expert many times, which the routes have room for.
  float sum = 0;
  for (Routes::Choice& choice : choices) {
    choice.group = static_cast<int>(std::max_element(merits, merits + experts) - merits);
    merits[choice.group] = -INFINITY;
    sum += scores[choice.group];
  }
  for (Routes::Choice& choice : choices) {
    const float weight = rule_.normalizes ? scores[choice.group] / sum : scores[choice.group];
    choice.weight = weight * rule_.gains[choice.group];
  }
  std::ranges::sort(choices, {}, &Routes::Choice::group);
}

}  // namespace headrace
