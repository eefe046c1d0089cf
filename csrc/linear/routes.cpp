#include "linear/routes.h"

#include "linear/rounded_rows.h"

namespace headrace {

Routes::Routes(int groups, int choices_per_row, int max_rows) : choices_per_row_(choices_per_row), max_rows_(max_rows) {
  require(choices_per_row > 0 && choices_per_row <= groups, "a row must choose at least one group, and at most all");
  const int64_t choices = int64_t{max_rows} * choices_per_row;
  const int64_t slots = choices + int64_t{groups} * (kBundleRows - 1);
  require(max_rows > 0 && slots < (1 << 30), "the number of routed rows is out of range");
  max_slots_ = static_cast<int>(slots);
  choices_.resize(choices, {kNone, 0, 0});
  spans_.resize(groups);
}

void Routes::sort(int rows) {
  const std::span<Choice> chosen(choices_.data(), size_t(rows) * choices_per_row_);
  for (Span& span : spans_) span.rows = 0;
  for (Choice& choice : chosen) {
    if (choice.group != kNone) choice.slot = spans_[choice.group].rows++;
  }

  rows_ = rows;
  slots_ = 0;
  bundle_groups_.clear();
  for (int group = 0; group < groups(); ++group) {
    spans_[group].first_slot = slots_;
    slots_ += round_up(spans_[group].rows, kBundleRows);
    bundle_groups_.resize(slots_ / kBundleRows, group);
  }
  for (Choice& choice : chosen) {
    if (choice.group != kNone) choice.slot += spans_[choice.group].first_slot;
  }
}

}  // namespace headrace
