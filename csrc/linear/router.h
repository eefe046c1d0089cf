// Chooses each row's experts from its logits.
#pragma once

#include "linear/routes.h"
#include "runtime/program.h"

namespace headrace {

// A row's choices are its best scores, in the order of the experts' numbers. Of equal scores the lower number wins.
class ChooseExperts final : public Op {
 public:
  struct Rule {
    bool is_softmax;                 // or else each score is its logit's sigmoid
    std::vector<float> choice_bias;  // added to the scores for choosing, but not for weighing
    bool normalizes;                 // divides the chosen scores by their sum
    std::vector<float> gains;        // multiplies the weights last
  };

  ChooseExperts(BufferPtr logits, Rule rule, std::shared_ptr<Routes> routes);
  void run(ThreadPool& pool, Batch& batch) override;

 private:
  void score(const float* logits, float* scores) const;
  void choose(const float* scores, float* merits, std::span<Routes::Choice> choices) const;

  BufferPtr logits_;
  Rule rule_;
  std::shared_ptr<Routes> routes_;
};

}  // namespace headrace
