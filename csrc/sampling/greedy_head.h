// The most likely token of each row, without writing whole rows of logits to memory and reading them back.
#pragma once

#include <memory>
#include <vector>

#include "linear/linear.h"

namespace headrace {

// A task works out the logits of a stretch of tokens in its core's cache, and keeps only each row's best.
class GreedyHead {
 public:
  // `head` has one projection. Its sink gives the scale, and is not written to.
  explicit GreedyHead(std::shared_ptr<Linear> head) : head_(std::move(head)) {}

  // For `rows` of the source's rows from `first`: what `sample` gives for a default Draw.
  std::vector<int> tokens(ThreadPool& pool, int first, int rows, int vocabulary) const;

 private:
  std::shared_ptr<Linear> head_;
};

}  // namespace headrace
