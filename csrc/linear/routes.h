// Which groups of matrices each row of a step goes to: its experts, for instance.
#pragma once

#include <span>
#include <vector>

namespace headrace {

// One operation chooses and sorts, and later ones follow. Each choice gets a slot, which is its row in a sorted buffer.
class Routes {
 public:
  static constexpr int kNone = -1;

  struct Choice {
    int group;  // or kNone
    float weight;
    int slot;
  };

  struct Span {
    int first_slot;  // at the start of a bundle
    int rows;
  };

  Routes(int groups, int choices_per_row, int max_rows);

  int groups() const { return static_cast<int>(spans_.size()); }
  int choices_per_row() const { return choices_per_row_; }
  int max_rows() const { return max_rows_; }
  int max_slots() const { return max_slots_; }

  std::span<Choice> choices(int row) { return {&choices_[size_t(row) * choices_per_row_], size_t(choices_per_row_)}; }

  // Gives slots to the choices of the first `rows` rows. What follows is valid from then on.
  void sort(int rows);

  int rows() const { return rows_; }
  int slots() const { return slots_; }
  const Span& span(int group) const { return spans_[group]; }
  int group_of_bundle(int bundle) const { return bundle_groups_[bundle]; }

 private:
  int choices_per_row_, max_rows_, max_slots_;
  int rows_ = 0, slots_ = 0;
  std::vector<Choice> choices_;
  std::vector<Span> spans_;
  std::vector<int> bundle_groups_;
};

}  // namespace headrace
