#include "theory/width.hpp"

#include <fmt/format.h>

#include "deepnorm/error.hpp"
#include "theory/coverage.hpp"
#include "theory/roles.hpp"

namespace deepnorm {
namespace {

/// `is_mup` says that the head falls as 1/width, and the gradients and Adam's ε with it.
void widen(StackConstants& own, double ratio, bool is_mup, MuonScaling muon) {
  if (is_mup) {
    own.ends.head_gain = 1 / std::sqrt(ratio);
    own.ends.embedding_epsilon = 1 / ratio;
    for (double& epsilon : own.adam_epsilon.values) epsilon /= ratio;
  }
  for (const Optimizer optimizer : every<Optimizer>()) {
    const OptimizerRow row = row_of(optimizer);
    const auto rate_of = [&](bool is_matrix) {
      if (is_matrix && optimizer == Optimizer::muon) return rate_for_inputs(ratio, muon);
      return std::pow(ratio, -width_power(optimizer, is_matrix)) /
             std::pow(own.ends.head_gain, row.gradient_power);
    };
    for (const Group group : every<Group>()) {
      own.lr_multiplier[optimizer][group] *= rate_of(holds_matrices(group));
      own.decay_multiplier[optimizer][group] /= rate_of(holds_matrices(group));
    }
    own.ends.embedding_lr[optimizer] = rate_of(false);
    own.ends.head_lr[optimizer] =
        rate_for_inputs(ratio) * std::pow(std::sqrt(ratio) / own.ends.head_gain, row.weight_power);
  }
}

}  // namespace

Constants widened(Constants constants, const Model& model, const Recipe& recipe,
                  const PerSide<std::int64_t>& widths, MuonScaling muon) {
  if (!recipe.base_width) return constants;
  if (model.count(Branch::convolution) > 0) {
    throw InputError(
        "--base-width has no rule for a conv branch, whose matrices share a group with biases. "
        "Leave it out, or use deepnorm.torch.plan, which scales each tensor.");
  }
  for (const Side side : model.sides()) {
    if (widths[side] < 1 || *recipe.base_width < 1) throw InputError("a width must be 1 or more.");
    widen(constants.stacks[side].value(),
          static_cast<double>(widths[side]) / static_cast<double>(*recipe.base_width),
          has_relative_depth(recipe.scheme), muon);
  }
  return constants;
}

void require_rule_for(const Recipe& recipe, Optimizer optimizer) {
  if (!takes_own_rule(recipe) || optimizer == Optimizer::adam || optimizer == Optimizer::muon)
    return;
  throw InputError(fmt::format(
      "from a base, {} keeps the model's own initial values, and {}'s step depends on them. Use "
      "--optimizer adam or muon, or --scheme completep.",
      recipe.scheme.name, title_of(optimizer)));
}

}  // namespace deepnorm
