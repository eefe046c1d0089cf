#include "linear/gathered.h"

namespace headrace {

GatheredLinear::GatheredLinear(std::shared_ptr<Routes> routes, RowSource source, bool is_sorted,
                               std::vector<std::optional<Projections>> groups)
    : LinearOp(source), routes_(std::move(routes)), is_sorted_(is_sorted), groups_(std::move(groups)) {
  require(int(groups_.size()) == routes_->groups(), "the routes are for another number of groups");
  require(source.rows() >= (is_sorted_ ? routes_->max_slots() : routes_->max_rows()), "the input has too few rows");
  for (const std::optional<Projections>& group : groups_) {
    if (!group) continue;
    if (!input_form_) input_form_ = &group->input_form();
    require(same_input_form(group->input_form(), *input_form_), "the matrices need their input in different forms");
    group->check_source(source);
    group->check_room(routes_->max_slots());
  }
  require(input_form_, "a linear operation needs a matrix");
}

std::vector<const Projections*> GatheredLinear::groups() const {
  std::vector<const Projections*> groups;
  for (const std::optional<Projections>& group : groups_) groups.push_back(group ? &*group : nullptr);
  return groups;
}

std::vector<Product> GatheredLinear::products(const Batch& batch) const {
  require(batch.size() == routes_->rows(), "the routes are not those of the batch");
  std::vector<Product> products;
  for (int group = 0; group < routes_->groups(); ++group) {
    const Routes::Span& span = routes_->span(group);
    if (groups_[group] && span.rows > 0) groups_[group]->list_products(span.first_slot, span.rows, products);
  }
  return products;
}

RoundedRows GatheredLinear::round(ThreadPool& pool, const Batch& batch) const {
  const RoundedRows rounded(*input_form_, routes_->slots(), pool.shared_scratch());
  if (is_sorted_) {
    pool.run(routes_->slots() / kBundleRows,
             [&](int bundle, Scratch& scratch) { round_bundle(bundle, rounded, scratch); });
  } else {
    pool.run_rows(batch.size(), kVectorRows, [&](int row, Scratch& scratch) { round_row(row, rounded, scratch); });
  }
  return rounded;
}

void GatheredLinear::round_bundle(int bundle, const RoundedRows& rounded, Scratch& scratch) const {
  const int group = routes_->group_of_bundle(bundle);
  if (!groups_[group]) return;
  const Routes::Span& span = routes_->span(group);
  const int end_slot = std::min((bundle + 1) * kBundleRows, span.first_slot + span.rows);
  for (int slot = bundle * kBundleRows; slot < end_slot; ++slot) {
    groups_[group]->round_row(source(), slot, rounded, slot, scratch);
  }
}

// Rounded once, and copied to the row's other slots, unless their matrices take the input in a way of their own.
void GatheredLinear::round_row(int row, const RoundedRows& rounded, Scratch& scratch) const {
  std::optional<int> plain_slot;
  for (const Routes::Choice& choice : routes_->choices(row)) {
    if (choice.group == Routes::kNone || !groups_[choice.group]) continue;
    const Projections& projections = *groups_[choice.group];
    if (plain_slot && !projections.changes_input()) {
      rounded.copy(*plain_slot, choice.slot);
      continue;
    }
    projections.round_row(source(), row, rounded, choice.slot, scratch);
    if (!projections.changes_input()) plain_slot = choice.slot;
  }
}

SumRouted::SumRouted(std::shared_ptr<Routes> routes, BufferPtr sorted, RowSink sink)
    : routes_(std::move(routes)), sorted_(std::move(sorted)), sink_(std::move(sink)) {
  require(sorted_->width() == sink_.buffer->width(), "the output's width is not the input's");
  require(sorted_->rows() >= routes_->max_slots(), "the input has too few rows");
  require(sink_.buffer->rows() >= routes_->max_rows(), "the output has too few rows");
}

void SumRouted::run(ThreadPool& pool, Batch& batch) {
  require(batch.size() == routes_->rows(), "the routes are not those of the batch");
  const int length = sorted_->padded_width();
  pool.run_rows(batch.size(), 2, [&](int row, Scratch& scratch) {
    float* sum = scratch.get<float>(length);
    std::fill_n(sum, length, 0.0f);
    for (const Routes::Choice& choice : routes_->choices(row)) {
      if (choice.group == Routes::kNone) continue;
      const float* values = sorted_->row(choice.slot);
      const F32 weight = splat(choice.weight);
      for (int i = 0; i < length; i += kLanes) store(sum + i, fma(load<F32>(values + i), weight, load<F32>(sum + i)));
    }
    sink_.write(row, sum);
  });
}

}  // namespace headrace
