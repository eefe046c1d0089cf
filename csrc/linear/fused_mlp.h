// An MLP whose units are never stored as floats.
#pragma once

#include "linear/linear.h"

namespace headrace {

// Gives the bits of `up` and then `down`. But the task that multiplies a strip of the units also activates and rounds
// it, so that a byte of each passes between the cores rather than two floats, and no job has to wait for whole rows.
class FusedMlp final : public Op {
 public:
  // Whether `down` reads nothing but the activation of what `up` writes, in whole strips and in their own order.
  static bool fits(const LinearOp& up, const LinearOp& down);

  FusedMlp(std::shared_ptr<LinearOp> up, std::shared_ptr<LinearOp> down);
  void run(ThreadPool& pool, Batch& batch) override;

 private:
  std::shared_ptr<LinearOp> up_, down_;
};

}  // namespace headrace
