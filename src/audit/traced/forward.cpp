#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "audit/mistakes.hpp"
#include "audit/traced/rules.hpp"
#include "deepnorm/check.hpp"
#include "deepnorm/error.hpp"
#include "support/lists.hpp"
#include "support/text.hpp"
#include "theory/coverage.hpp"

namespace deepnorm {
namespace {

Residual wanted_in(const SeenStack& stack, std::size_t index, const StackConstants& constants) {
  const SeenSublayer& sublayer = stack.sublayers[index];
  const std::vector<Run>& runs = constants.runs;
  auto run = runs.begin();
  for (auto left = static_cast<std::int64_t>(index); left >= run->sublayers; ++run)
    left -= run->sublayers;
  const auto at_layer = [&](double value, double power) {
    return value * std::pow(static_cast<double>(sublayer.layer + 1), power);
  };
  Residual wanted{run->norm_sites, at_layer(run->alpha, run->layer_number_powers.alpha),
                  at_layer(run->branch_multiplier, run->layer_number_powers.branch),
                  at_layer(run->input_multiplier, run->layer_number_powers.input)};
  const auto has = [&](const char* name) {
    return std::count(sublayer.branches.begin(), sublayer.branches.end(), name) > 0;
  };
  wanted.sites.inner = wanted.sites.inner && (has("attn") || has("ffn"));
  return wanted;
}

/// The factor that the branch lacks. A norm on the sum leaves only its ratio to α.
double missing_factor(const Residual& has, const Residual& wanted) {
  return wanted.branch / has.branch * (wanted.sites.sum ? has.alpha / wanted.alpha : 1);
}

/// The cause and the message, for a sublayer whose norms sit elsewhere.
std::pair<std::string, std::string> misplaced_norm(const Residual& has, const Residual& wanted,
                                                   const StackConstants& constants) {
  if (!has.sites.sum && std::isfinite(has.alpha) && !is_close(has.alpha, 1)) {
    return {"alpha_in_preln",
            "Alpha is in a sublayer with no norm on the sum, so it multiplies the residual stream "
            "again and again."};
  }
  if (scales_branch_weights(constants) && has.sites.output && !wanted.sites.output)
    return {"output_norm", "A norm on the branch's output cancels beta."};
  if (scales_branch_weights(constants) && has.sites.inner && !wanted.sites.inner)
    return {"inner_norm", "A norm inside the branch cancels beta on its first matrix."};
  return {"norm_sites", "The norms are not where the scheme has them."};
}

std::pair<std::string, std::string> wrong_multiplier(const Residual& has, const Residual& wanted,
                                                     Side side, const AuditTarget& target) {
  const double acts_as = has.alpha / has.branch * wanted.branch;
  if (!wanted.sites.sum) {
    const bool may_lack_base = has_relative_depth(target.recipe.scheme);
    return {"wrong_multiplier",
            fmt::format(
                "The branch multiplier is wrong.{}",
                may_lack_base ? " Give apply, param_groups and audit the same base_layers." : "")};
  }
  if (is_close(acts_as, 1)) return {"alpha_missing", "Alpha is missing."};
  if (is_close(acts_as, 1 / wanted.alpha))
    return {"alpha_on_branch", "Alpha multiplies the branch, and belongs on the residual."};
  if (is_close(acts_as, wanted.alpha * wanted.alpha))
    return {"alpha_twice", "Alpha is applied twice."};
  std::string message = fmt::format("The multipliers act as an alpha of {:.4g}.", acts_as);
  if (acts_as > 0 && std::isfinite(acts_as) && !target.recipe.has_fixed_constants()) {
    Recipe given{.scheme = target.recipe.scheme, .exact = target.recipe.exact};
    given.alpha[side] = acts_as;
    for (const ConstantFinding& slip : check_constants(target.model, given, {}))
      message += ' ' + slip.message;
  }
  return {"wrong_multiplier", message};
}

std::optional<WeightFinding> fault_of(const Residual& has, const Residual& wanted, Side side,
                                      const AuditTarget& target, const StackConstants& constants) {
  // NaN is not far from anything: it is among the puzzles.
  const auto is_far = [](double a, double b) { return !std::isnan(a) && !is_close(a, b); };
  std::pair<std::string, std::string> fault;
  if (has.sites != wanted.sites || (!wanted.sites.sum && is_far(has.alpha, wanted.alpha))) {
    fault = misplaced_norm(has, wanted, constants);
    if (has.sites == wanted.sites && fault.first != "alpha_in_preln")
      fault = {"wrong_multiplier", "The residual's multiplier is wrong."};
  } else if (has.branch == 0 || is_far(missing_factor(has, wanted), 1)) {
    fault = wrong_multiplier(has, wanted, side, target);
  } else if (is_far(has.input, wanted.input)) {
    fault = {"wrong_multiplier", "The branch's input has the wrong multiplier."};
  } else {
    return std::nullopt;
  }
  return WeightFinding{fault.first, side,
                       fmt::format("{} It computes {}.", fault.second, residual_line(has)),
                       fmt::format("Write {}.", residual_line(wanted))};
}

[[noreturn]] void refuse_forward(const std::string& why, const SeenSublayer& sublayer,
                                 const Residual& wanted, const Recipe& recipe,
                                 const std::string& otherwise) {
  throw InputError(fmt::format(
      "{} Nothing is changed. The sublayer of {} computes\n    {}\nFor {}, write in its forward\n"
      "    {}{}",
      why, some_of({sublayer.module}), residual_line(sublayer.residual), recipe.scheme.name,
      residual_line(wanted), otherwise));
}

/// Names the built-in schemes with the model's own sites.
std::string schemes_that_fit(const Observation& seen) {
  std::vector<std::string> names;
  for (const Scheme& scheme : built_in_schemes()) {
    const Constants constants = derive(seen.model.value(), {scheme});
    bool fits = true;
    for (const SeenStack& stack : seen.stacks) {
      for (std::size_t k = 0; k < stack.sublayers.size(); ++k)
        fits = fits && wanted_in(stack, k, constants[stack.side]).sites ==
                           stack.sublayers[k].residual.sites;
    }
    if (fits) names.push_back(scheme.name);
  }
  return names.empty()
             ? ""
             : "\nOr choose a scheme with the model's own norm sites: " + join(names, ", ") + '.';
}

}  // namespace

std::string residual_line(const Residual& r) {
  const auto times = [](double factor) {
    return std::isnan(factor) ? "? * " : factor == 1 ? "" : fmt::format("{:.7g} * ", factor);
  };
  const auto norm_if = [](bool is_there, const std::string& x) {
    return is_there ? "norm(" + x + ")" : x;
  };
  const std::string branch = "f(" + times(r.input) + norm_if(r.sites.input, "x") + ")";
  return fmt::format("x = {}{}",
                     norm_if(r.sites.sum, times(r.alpha) + "x + " + times(r.branch) +
                                              norm_if(r.sites.output, branch)),
                     r.sites.inner ? ", with a norm before f's last matrix" : "");
}

void add_finding(WeightAudit& audit, WeightFinding finding, const std::string& name) {
  auto known = std::find_if(audit.findings.begin(), audit.findings.end(), [&](const auto& other) {
    return other.message == finding.message && other.fix == finding.fix &&
           other.side == finding.side;
  });
  if (known == audit.findings.end()) known = audit.findings.insert(known, std::move(finding));
  add_once(known->tensors, name);
}

// The branches then make up the stream, and the norms undo any multiplier that they share.
std::string doubt_about_input(const SeenStack& stack, const Recipe& recipe) {
  constexpr double least_rms = 0.5;
  const bool matters = recipe.scheme.branch != Rule{} && !recipe.scheme.norm_sites.sum;
  if (!matters || !(stack.input_rms < least_rms)) return {};
  return fmt::format(
      "The {}'s input has an rms of {:.2g}, where {} needs about 1: beside so small a stream, the "
      "branch multiplier has little effect, and the update grows with depth. Multiply the input by "
      "{:.3g}, or untie the head from the embeddings, which apply then scales.",
      name_of(stack.side), stack.input_rms, recipe.scheme.name, 1 / stack.input_rms);
}

void audit_forward(const Observation& seen, const Observation& training, WeightAudit& audit) {
  const AuditTarget& target = audit.target.value();
  const Constants constants = derive(target.model, target.recipe);
  const bool is_alike = std::equal(seen.stacks.begin(), seen.stacks.end(), training.stacks.begin(),
                                   training.stacks.end(),
                                   [](const auto& a, const auto& b) { return a.stack == b.stack; });
  if (!is_alike) {
    audit.doubts.emplace_back(
        "In train mode the model ran other sublayers than in eval mode, and those were not "
        "judged. If it drops layers, turn that off for the audit.");
  }
  for (const std::string& puzzle : training.puzzles) {
    if (std::count(seen.puzzles.begin(), seen.puzzles.end(), puzzle) == 0)
      audit.doubts.push_back("In train mode: " + puzzle);
  }
  for (std::size_t s = 0; s < seen.stacks.size(); ++s) {
    const SeenStack& stack = seen.stacks[s];
    for (std::size_t k = 0; k < stack.sublayers.size(); ++k) {
      const SeenSublayer& sublayer = stack.sublayers[k];
      const Residual wanted = wanted_in(stack, k, constants[stack.side]);
      const auto fault_in = [&](const Residual& has) {
        return fault_of(has, wanted, stack.side, target, constants[stack.side]);
      };
      const auto add = [&](std::optional<WeightFinding> fault, const char* when) {
        if (!fault) return;
        fault->message.insert(0, when);
        add_finding(audit, *fault, fmt::format("{} (sublayer {})", sublayer.module, k + 1));
      };
      const auto in_eval = fault_in(sublayer.residual);
      const auto in_train = is_alike ? fault_in(training.sublayer({s, k}).residual) : in_eval;
      const bool is_in_both = in_eval && in_train && in_eval->message == in_train->message;
      add(in_eval, is_in_both ? "" : "In eval mode: ");
      if (!is_in_both) add(in_train, "In train mode: ");
      if (in_eval || !sublayer.is_bypassed) continue;
      if (auto fault = fault_in({sublayer.residual.sites})) {
        fault->fix = "Override forward itself, or call apply, whose hooks turn that path off.";
        add(fault, "In eval mode without gradients, PyTorch's fast path skips your methods: ");
      }
    }
  }
  if (seen.is_finite && training.is_finite) return;
  audit.findings.push_back({"not_finite", seen.stacks.back().side,
                            "The model's output holds NaN or infinity.",
                            "Check the weights, the example and its masks."});
}

void require_sites(const Observation& seen, const Constants& constants, const Recipe& recipe) {
  for (const SeenStack& stack : seen.stacks) {
    for (std::size_t k = 0; k < stack.sublayers.size(); ++k) {
      const Residual wanted = wanted_in(stack, k, constants[stack.side]);
      if (stack.sublayers[k].residual.sites == wanted.sites) continue;
      refuse_forward(
          fmt::format("the model's norms are not where {} has them.", recipe.scheme.name),
          stack.sublayers[k], wanted, recipe, schemes_that_fit(seen));
    }
  }
}

std::vector<Correction> corrections(const Observation& seen, const Constants& constants,
                                    const Recipe& recipe) {
  require_sites(seen, constants, recipe);
  std::vector<Correction> all;
  for (const SeenStack& stack : seen.stacks) {
    for (std::size_t k = 0; k < stack.sublayers.size(); ++k) {
      const SeenSublayer& sublayer = stack.sublayers[k];
      const Residual& has = sublayer.residual;
      const Residual wanted = wanted_in(stack, k, constants[stack.side]);
      const auto settle = [&](double factor, bool can_scale) {
        // A multiplier in bfloat16 is off by up to 0.4%, and scaling it again would not help.
        if (std::abs(factor - 1) <= check_tolerance / 2) return 1.0;
        if (can_scale && factor > 0 && std::isfinite(factor)) return factor;
        refuse_forward("no hook on a module's output can set this multiplier.", sublayer, wanted,
                       recipe, "");
      };
      if (!wanted.sites.sum) settle(wanted.alpha / has.alpha, false);
      all.push_back({settle(missing_factor(has, wanted), sublayer.can_scale_branch),
                     settle(wanted.input / has.input, sublayer.can_scale_input)});
    }
  }
  return all;
}

}  // namespace deepnorm
