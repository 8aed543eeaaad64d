#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "audit/judge/judge.hpp"
#include "audit/mistakes.hpp"
#include "theory/coverage.hpp"

namespace deepnorm {
namespace {

Topic misplaced_norm(const Residual& has, const Residual& wanted, const StackConstants& constants) {
  if (!has.sites.sum && std::isfinite(has.alpha) && !is_close(has.alpha, 1))
    return Topic::alpha_in_preln;
  if (scales_branch_weights(constants) && has.sites.output && !wanted.sites.output)
    return Topic::output_norm;
  if (scales_branch_weights(constants) && has.sites.inner && !wanted.sites.inner)
    return Topic::inner_norm;
  return has.sites == wanted.sites ? Topic::wrong_residual : Topic::norm_sites;
}

void name_wrong_multiplier(const Residual& has, const Residual& wanted, const AuditTarget& target,
                           Finding& finding) {
  const double acts_as = has.alpha / has.branch * wanted.branch;
  Topic& topic = finding.remark.topic = Topic::wrong_branch;
  if (!wanted.sites.sum) {
    if (has_relative_depth(target.recipe.scheme)) finding.details = {{Topic::same_base}};
  } else if (is_close(acts_as, 1)) {
    topic = Topic::alpha_missing;
  } else if (is_close(acts_as, 1 / wanted.alpha)) {
    topic = Topic::alpha_on_branch;
  } else if (is_close(acts_as, wanted.alpha * wanted.alpha)) {
    topic = Topic::alpha_twice;
  } else {
    finding.details = {{Topic::acts_as_alpha, {acts_as}}};
    if (!(acts_as > 0 && std::isfinite(acts_as)) || target.recipe.has_fixed_constants()) return;
    Recipe given{.scheme = target.recipe.scheme, .exact = target.recipe.exact};
    given.alpha[finding.side] = acts_as;
    for (const ConstantFinding& slip : check_constants(target.model, given, {}))
      finding.details.push_back({Topic::known_slip, {slip.message}});
  }
}

/// `has` includes what the parameters have absorbed.
std::optional<Finding> fault_of(const Residual& has, const Residual& wanted, Side side,
                                const AuditTarget& target, const StackConstants& constants) {
  // NaN is not far from anything: it is among the doubts.
  const auto is_far = [](double a, double b) { return !std::isnan(a) && !is_close(a, b); };
  Finding finding{{Topic::wrong_input, {has, wanted}}, side};
  if (has.sites != wanted.sites || (!wanted.sites.sum && is_far(has.alpha, wanted.alpha))) {
    finding.remark.topic = misplaced_norm(has, wanted, constants);
  } else if (has.branch == 0 || is_far(missing_factor(has, wanted), 1)) {
    name_wrong_multiplier(has, wanted, target, finding);
  } else if (!is_far(has.input, wanted.input)) {
    return std::nullopt;
  }
  return finding;
}

}  // namespace

void judge_forward(const Observation& seen, const std::vector<std::vector<Absorption::Need>>& held,
                   Assessment& audit) {
  const AuditTarget& target = audit.target.value();
  const Constants constants = derive(target.model, target.recipe);
  const std::vector<SeenStack>& training = seen.training ? *seen.training : seen.stacks;
  const bool is_alike =
      std::ranges::equal(seen.stacks, training, {}, &SeenStack::stack, &SeenStack::stack);
  if (!is_alike) audit.doubts.push_back({Topic::other_sublayers});
  for (std::size_t s = 0; s < seen.stacks.size(); ++s) {
    const SeenStack& stack = seen.stacks[s];
    bool has_sites = true;
    for (std::size_t k = 0; k < stack.sublayers.size(); ++k) {
      const SeenSublayer& sublayer = stack.sublayers[k];
      const Residual wanted = wanted_in(stack, k, constants[stack.side]);
      has_sites = has_sites && wanted.sites == sublayer.residual.sites;
      const auto fault_in = [&](Residual has) {
        has.branch *= held[s][k].branch;
        has.input *= held[s][k].input;
        return fault_of(has, wanted, stack.side, target, constants[stack.side]);
      };
      const auto add = [&](std::optional<Finding> fault, Mode mode) {
        if (!fault) return;
        fault->remark.mode = mode;
        if (mode == Mode::fast_path) fault->fixes = {{Topic::override_forward}};
        audit.add(*fault, fmt::format("{} (sublayer {})", sublayer.module, k + 1));
      };
      const auto in_eval = fault_in(sublayer.residual);
      const auto in_train = is_alike ? fault_in(training[s].sublayers[k].residual) : in_eval;
      const bool is_in_both =
          in_eval && in_train && in_eval->remark.topic == in_train->remark.topic;
      add(in_eval, is_in_both ? Mode::any : Mode::eval);
      if (!is_in_both) add(in_train, Mode::train);
      if (!in_eval && sublayer.is_bypassed)
        add(fault_in({sublayer.residual.sites}), Mode::fast_path);
    }
    if (has_sites && !stack.has_last_norm)
      audit.add({{Topic::no_last_norm}, stack.side}, stack.sublayers.back().module);
  }
}

}  // namespace deepnorm
