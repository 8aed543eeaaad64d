#include <cmath>

#include "audit/base_init.hpp"

namespace deepnorm {

double PlannedTensor::uniform_limit() const { return std::sqrt(3.0) * deviation; }

std::vector<PlannedTensor> plan_initialization(const Model& model, const Constants& constants,
                                               const PerSide<Shape>& shapes) {
  std::vector<PlannedTensor> plan;
  for (const Side side : model.sides()) {
    const Shape& own = shapes[side];
    const Stack& stack = model.stack(side);
    own.validate();
    const std::int64_t queries = own.heads * own.size_of_head();
    const std::int64_t keys = own.key_value_heads() * own.size_of_head();
    const auto add = [&](Role role, bool cross, std::int64_t rows, std::int64_t columns) {
      const double gain = constants[side].gain[role];
      plan.push_back({side,
                      plan_name(role, cross),
                      {role, rows, columns, queries + 2 * keys, own.size_of_head(), stack.layers},
                      gain,
                      gain * xavier_deviation(rows, columns),
                      group_of_weight(role)});
    };
    for (const bool cross : {false, true}) {
      if (stack.count(cross ? Branch::cross_attention : Branch::attention) == 0) continue;
      const std::int64_t source = cross ? shapes[Side::encoder].width : own.width;
      add(Role::query, cross, queries, own.width);
      add(Role::key, cross, keys, source);
      add(cross ? Role::cross_value : Role::value, cross, keys, source);
      add(cross ? Role::cross_output : Role::output, cross, own.width, queries);
    }
    if (stack.count(Branch::feed_forward) == 0) continue;
    add(Role::up, false, own.ffn, own.width);
    if (own.activation == Activation::swiglu) {
      add(Role::up, false, own.ffn, own.width);
      plan.back().name = "ffn_gate";
    }
    add(Role::down, false, own.width, own.ffn);
  }
  return plan;
}

}  // namespace deepnorm
