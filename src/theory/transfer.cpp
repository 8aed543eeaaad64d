#include "theory/transfer.hpp"

#include <fmt/format.h>

#include "deepnorm/error.hpp"
#include "theory/coverage.hpp"

namespace deepnorm {
namespace {

/// It rises as the batch's root up to a critical batch, which grows as the tokens' root.
double rate_for_run(const RunSize& run) {
  return 1 / std::sqrt(1 + 4 * std::sqrt(run.tokens) / run.batch);
}

/// A step adds up over the inputs that a matrix sums over.
double rate_for_width(const TransferRule& rule, const TensorPart& kind, double inputs,
                      double width) {
  if (kind.takes_muon) return rule.muon == MuonScaling::original ? 1 : 1 / std::sqrt(inputs);
  const OptimizerRow row = row_of(rule.optimizer);
  // Below the head, the gradients fall with the head's values.
  const double gradients = rule.is_mup() ? width : kind.is_head ? 1 : std::sqrt(width);
  return std::pow(gradients, row.gradient_power) / std::pow(inputs, 1 - row.weight_power / 2);
}

}  // namespace

Reasons decay_per_step(const TransferRule& rule, const Ratios& ratios) {
  if (rule.transfer != Transfer::own && !ratios.runs) return {};
  // b/√(t·n). Without the runs, the batch is taken to grow as the tokens' root.
  const auto [base, target] = ratios.runs.value_or(std::pair<RunSize, RunSize>{});
  return {std::sqrt(ratios.parameters_by_depth / ratios.parameters),
          1 / std::sqrt(ratios.parameters_by_depth),
          target.batch / base.batch * std::sqrt(base.tokens / target.tokens)};
}

Factors factors_for(const TransferRule& rule, const TensorPart& kind, const Ratios& ratios,
                    const SchemeFactors& scheme) {
  const bool is_own = rule.transfer == Transfer::own;
  // µP divides the logits by the width, in place of the head's rule as a matrix.
  const bool divides_logits = rule.is_mup() && (kind.is_head || kind.is_before_tied_head);
  const double inputs = kind.is_embedding || divides_logits ? 1 : ratios.inputs;
  // What the forward pass already multiplies by is taken out again.
  const double wanted = divides_logits ? 1 / (ratios.width * ratios.logits)
                        : kind.is_head ? 1 / ratios.logits
                                       : 1 / ratios.on_matrix;
  Factors own;
  own.lr.width = rate_for_width(rule, kind, inputs, ratios.width) * (is_own ? wanted : 1);
  own.lr.depth = !is_own ? scheme.lr : kind.ends_branch ? 1 / ratios.depth : 1;
  if (ratios.runs)
    own.lr.run = rate_for_run(ratios.runs->second) / rate_for_run(ratios.runs->first);
  own.decay = decay_per_step(rule, ratios) / own.lr;
  if (rule.transfer == Transfer::depth_mup && !ratios.runs) own.decay.depth = 1;
  if (is_own) return own;

  const Reasons absorbed{wanted * scheme.query, scheme.branch};
  const StepMultipliers by_width = absorbing(rule.optimizer, absorbed.width);
  const StepMultipliers by_depth = absorbing(rule.optimizer, absorbed.depth);
  const Reasons epsilon{rule.is_mup() ? 1 / ratios.width : 1, scheme.epsilon};
  return {absorbed * Reasons{1 / std::sqrt(inputs), scheme.gain},
          own.lr * Reasons{by_width.lr, by_depth.lr},
          epsilon * Reasons{by_width.epsilon, by_depth.epsilon},
          own.decay * Reasons{by_width.decay, by_depth.decay}, absorbed.total()};
}

void require_rule(const TransferRule& rule, bool has_runs) {
  if (rule.optimizer == Optimizer::adam || rule.optimizer == Optimizer::muon) return;
  if (rule.transfer == Transfer::own) {
    throw InputError(fmt::format(
        "the rule own keeps the model's own initial values, and {}'s step depends on them. Use the "
        "optimizer adam or muon, or the scheme completep.",
        title_of(rule.optimizer)));
  }
  if (has_runs) {
    throw InputError(fmt::format(
        "there is no rule in batch and tokens for {}. Use the optimizer adam or muon, or leave the "
        "runs out.",
        title_of(rule.optimizer)));
  }
}

void require_rule_for(const Recipe& recipe, Optimizer optimizer) {
  if (takes_own_rule(recipe)) require_rule({Transfer::own, optimizer});
}

}  // namespace deepnorm
