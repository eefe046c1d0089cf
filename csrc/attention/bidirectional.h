// Attention in which every token sees its whole input, and nothing is remembered.
//
// It is computed in floats, as rounding a short input's heads would cost more than it saves. Queries lie across the
// lanes of vectors, so a softmax needs no sum across lanes, and keys and values need no packing.
#pragma once

#include "attention/heads.h"
#include "runtime/program.h"

namespace headrace {

class AttendBothWays final : public Op {
 public:
  // `distance_bias` is empty, or [heads][2 * reach + 1]: what is added to a scaled score where the key's position less
  // the query's is -reach or under, and so on up to reach or over.
  AttendBothWays(Heads queries, Heads keys, Heads values, float score_scale, std::vector<float> distance_bias,
                 BufferPtr output);
  void run(ThreadPool& pool, Batch& batch) override;

 private:
  // Some neighbouring tokens of one input.
  struct Span {
    int first_row, length;  // of the input
    int begin, end;         // positions
  };
  struct Workspace;

  std::vector<Span> spans(const Batch& batch, int threads) const;
  void attend(const Span& span, int head, Scratch& scratch) const;
  void fetch_start(const Span& span, int head) const;
  void fetch_block(const Span& span, int kv_head, int first_key) const;
  void read_queries(const Span& span, int head, const Workspace& work) const;
  void read_biases(const Span& span, int head, int first_key, const Workspace& work) const;
  void write_outputs(const Span& span, int head, const Workspace& work) const;

  Heads queries_, keys_, values_;
  float score_scale_;
  std::vector<float> distance_bias_;
  BufferPtr output_;
};

}  // namespace headrace
