// From a row of logits to a token and its log probabilities.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "runtime/thread_pool.h"

namespace headrace {

constexpr int kNoToken = -1;

// What to do with one row. The steps apply in the order of the fields.
struct Draw {
  std::optional<int> given;     // score this token, and choose none
  std::optional<int> logprobs;  // report the token's log probability, and this many of the best
  std::vector<int> candidates;  // or these, in place of the best

  std::vector<std::pair<int, float>> bias;
  std::vector<int> history;  // needed only for the penalties: the prompt, then the output
  int prompt_length = 0;
  float repetition_penalty = 1, frequency_penalty = 0, presence_penalty = 0;
  std::vector<int> banned;
  std::string allowed;  // a bit for each token, or empty

  float temperature = 0;
  float min_p = 0;
  int top_k = 0;
  float top_p = 1;
  uint64_t seed = 0;  // with `position`, all that the random numbers depend on
  int position = 0;
};

struct Drawn {
  int token = kNoToken;  // if a logit is not finite, or no token is left
  float logprob = 0;
  int rank = 0;
  std::vector<int> top_ids;
  std::vector<float> top_logprobs;
};

// Throws if `sample` would refuse one of them.
void check_draws(int vocabulary, const std::vector<const Draw*>& draws);

// Whether each asks for the most likely token and for nothing else.
bool are_plain_greedy(const std::vector<const Draw*>& draws);

// Draw i reads row i, and may overwrite it. Columns from `vocabulary` up are not tokens.
std::vector<Drawn> sample(ThreadPool& pool, Buffer& logits, int vocabulary, const std::vector<const Draw*>& draws);

}  // namespace headrace
