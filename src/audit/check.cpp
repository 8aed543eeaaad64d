#include "deepnorm/check.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "audit/mistakes.hpp"
#include "deepnorm/error.hpp"
#include "deepnorm/growth.hpp"
#include "formats/depths.hpp"
#include "support/names.hpp"
#include "support/text.hpp"
#include "theory/coverage.hpp"

namespace deepnorm {
namespace {

enum class Constant { alpha, beta };
using Pair = EnumMap<Constant, std::optional<double>, 2>;

/// A known slip, and the constants that it leads to.
struct Mistake {
  std::string name;
  std::string message;
  Pair values;
};

bool agrees(double given, const std::optional<double>& value) {
  return value && is_close(given, *value);
}

Pair pair_of(const Model& model, const Recipe& rule, Side side) {
  const StackConstants constants = derive(model, rule)[side];
  return {{constants.alpha, constants.beta()}};
}

/// The scheme's constants for a lone stack of `sublayers`.
Pair pair_for_count(std::int64_t sublayers, const Recipe& rule) {
  if (sublayers > max_layers) return {};
  Model model;
  model.stacks[Side::encoder] = Stack{parse_pattern("ffn"), sublayers};
  return pair_of(model, rule, Side::encoder);
}

/// Slips in the encoder's row of the paper's table.
void add_encoder_row_mistakes(const Model& model, const Pair& right, std::vector<Mistake>& known) {
  const auto n = static_cast<double>(model.stack(Side::encoder).layers);
  const auto m = static_cast<double>(model.stack(Side::decoder).layers);
  const double root = std::pow(n, 0.25) * std::pow(m, 1.0 / 16);
  const double lost = std::pow(m, 1.0 / 16);
  const double swapped_root = std::pow(m, 0.25) * std::pow(n, 1.0 / 16);
  known.push_back({"sign_flipped",
                   "The exponent's sign is flipped: beta is 0.87 * (N^4 M)^(-1/16).",
                   {{std::nullopt, 0.87 * root}}});
  known.push_back({"sign_flipped",
                   "The exponent's sign is flipped: alpha is 0.81 * (N^4 M)^(1/16).",
                   {{0.81 / root, std::nullopt}}});
  known.push_back({"m_dropped",
                   "M is dropped from N^4 M: the encoder's constants depend on the decoder too.",
                   {{*right[Constant::alpha] / lost, *right[Constant::beta] * lost}}});
  known.push_back({"torchscale_gain",
                   "This is torchscale's gain, 1.15 * (N^4 M)^(-1/16): 1.32 times the paper's.",
                   {{std::nullopt, 1.15 / root}}});
  known.push_back({"depths_swapped",
                   "N and M are swapped in N^4 M: N is the encoder's depth.",
                   {{0.81 * swapped_root, 0.87 / swapped_root}}});
}

std::vector<Mistake> known_mistakes(const Model& model, const Recipe& rule, Side side) {
  const Pair right = pair_of(model, rule, side);
  const double alpha = *right[Constant::alpha];
  const double beta = *right[Constant::beta];
  const Stack& stack = model.stack(side);
  std::vector<Mistake> known{
      {"not_applied", "It is left at 1, so the scheme is not applied there.", {{1.0, 1.0}}},
      {"swapped", "Alpha and beta are swapped.", {{beta, alpha}}},
      {"sign_flipped",
       "The exponent's sign is flipped: this is 1/beta.",
       {{std::nullopt, 1 / beta}}},
      {"beta_on_variance",
       "This is sqrt(beta): beta was applied to the variance, and belongs on the standard "
       "deviation.",
       {{std::nullopt, std::sqrt(beta)}}},
      {"inverse_alpha",
       "This is 1/alpha. It is right only on the branch, as in LN(x + f(x)/alpha), which --branch "
       "checks; alpha itself goes on the residual, never on the branch.",
       {{1 / alpha, std::nullopt}}},
  };
  if (model.arch() == Arch::encdec) {
    known.push_back({"single_stack_row",
                     "This is the single-stack row of the table. An encoder-decoder has its own.",
                     pair_of(Model::encoder_only(stack.layers), rule, Side::encoder)});
    if (side == Side::encoder && rule.scheme.paper_rounding && model.has_paper_patterns()) {
      add_encoder_row_mistakes(model, right, known);
    }
    const Side other = side == Side::encoder ? Side::decoder : Side::encoder;
    known.push_back({"other_stack", fmt::format("This is the {}'s constant.", name_of(other)),
                     pair_of(model, rule, other)});
  }
  if (side == model.sides().back()) {
    known.push_back({"layers_for_sublayers",
                     fmt::format("Layers are counted for sublayers: K is {}, not {}.",
                                 stack.sublayers(), stack.layers),
                     pair_for_count(stack.layers, rule)});
  }
  Model overcounted = model;
  for (const Side each : model.sides()) {
    overcounted.stacks[each]->layers = std::min(model.stack(each).sublayers(), max_layers);
  }
  known.push_back({"sublayers_for_layers",
                   fmt::format("Sublayers are counted for layers: the depth is {}, not {}.",
                               stack.layers, stack.sublayers()),
                   pair_of(overcounted, rule, side)});
  for (const char* name : {"deepnorm", "deepnorm-adam", "deepnorm-lamb"}) {
    Pair other = pair_of(model, {scheme_named(name), rule.exact}, side);
    if (other[Constant::beta] == 1) other[Constant::beta].reset();
    known.push_back(
        {"other_scheme", fmt::format("This is the constant of --scheme {}.", name), other});
  }
  return known;
}

/// The depth, with N : M kept, at which the constant comes closest to `given`, if it passes there.
/// A fourth root makes almost any value right for some depth, so only plausible ones count.
std::optional<Model> depth_that_fits(const Model& model, const Recipe& rule, Side side,
                                     Constant constant, double given) {
  const auto value_at = [&](std::int64_t layers) {
    return *pair_of(model.at_depth(layers), rule, side)[constant];
  };
  std::int64_t low = model.longest_cycle();
  constexpr std::int64_t plausible = 2000;  // Twice the deepest stack in the paper.
  const std::int64_t limit = std::clamp(4 * model.depth(), plausible, max_layers / 2);
  std::int64_t high = limit + 1;
  const bool rises = value_at(high) > value_at(low);
  while (high - low > 1) {
    const std::int64_t middle = (low + high) / 2;
    ((value_at(middle) < given) == rises ? low : high) = middle;
  }
  const bool low_is_closer = std::abs(value_at(low) - given) <= std::abs(value_at(high) - given);
  const std::int64_t best = low_is_closer ? low : high;
  return best <= limit && agrees(given, value_at(best)) ? std::optional(model.at_depth(best))
                                                        : std::nullopt;
}

void name_mistake(const Model& model, const Recipe& rule, const Pair& given, Constant constant,
                  ConstantFinding& finding) {
  if (constant == Constant::alpha && !rule.scheme.norm_sites.sum && finding.expected == 1) {
    finding.mistake = "alpha_in_preln";
    finding.message =
        "Alpha is used inside Pre-LN. It belongs to LN(alpha * x + f(x)); without that norm, the "
        "residual stream is multiplied by alpha in every sublayer.";
    return;
  }
  std::vector<Mistake> matches = known_mistakes(model, rule, finding.side);
  std::erase_if(matches, [&](const Mistake& known) {
    return !agrees(finding.given, known.values[constant]);
  });
  // Likeliest is the slip that explains both constants, and then the closest.
  const Constant other = constant == Constant::alpha ? Constant::beta : Constant::alpha;
  const auto distance = [&](const Mistake& known) {
    const bool explains_both = given[other] && agrees(*given[other], known.values[other]);
    return std::abs(*known.values[constant] / finding.given - 1) - (explains_both ? 1 : 0);
  };
  std::ranges::stable_sort(matches, {}, distance);
  finding.message = join(matches, " Or: ", &Mistake::message);
  if (!matches.empty()) {
    finding.mistake = matches.front().name;
  } else if (const auto fit = depth_that_fits(model, rule, finding.side, constant, finding.given)) {
    finding.mistake = "other_depth";
    finding.message =
        fmt::format("It would be right for {}, not {}.", layers_text(*fit), depth_text(model));
  } else {
    finding.mistake = "unknown";
    finding.message = "It matches no known mistake and no plausible depth.";
  }
}

/// For a multiplier that is wrong beside `alpha`, where the sum's norm leaves only their ratio.
void name_branch_mistake(const Model& model, const Recipe& rule, double alpha,
                         ConstantFinding& finding) {
  const StackConstants right = derive(model, rule)[finding.side];
  const double ratio = alpha / finding.given * right.top().branch_multiplier;
  const bool has_alpha = agrees(alpha, right.alpha);
  if (has_alpha && agrees(finding.given, 1 / right.alpha)) {
    finding.mistake = "alpha_twice";
    finding.message = "Alpha is applied twice: on the residual, and as 1/alpha on the branch.";
  } else if (agrees(finding.given, right.alpha)) {
    finding.mistake = "alpha_on_branch";
    finding.message = "The branch is multiplied by alpha, where it should be divided by it.";
  } else if (agrees(finding.given, right.beta())) {
    finding.mistake = "beta_on_branch";
    finding.message = "This is beta, which scales the initial weights and not the forward pass.";
  } else {
    ConstantFinding as_alpha{finding.side, "alpha", ratio, right.alpha};
    name_mistake(model, rule, {{ratio, std::nullopt}}, Constant::alpha, as_alpha);
    finding.mistake = as_alpha.mistake;
    finding.message = fmt::format("It acts as an alpha of {:.7g}. {}", ratio, as_alpha.message);
  }
}

/// Checks a branch multiplier other than the scheme's. Returns whether that covers α too.
bool check_branch(const Model& model, const Recipe& rule, Side side, double alpha, double branch,
                  std::vector<ConstantFinding>& findings) {
  const StackConstants right = derive(model, rule)[side];
  const double wanted = right.top().branch_multiplier;
  if (branch == wanted) return false;
  ConstantFinding finding{side,      "branch",
                          branch,    wanted,
                          "unknown", "With no norm on the sum, it cannot stand in for alpha."};
  if (!rule.scheme.norm_sites.sum) {
    if (has_relative_depth(rule.scheme)) {
      finding.message = rule.base ? "The rule is of the depth over the base depth, K/K0."
                                  : "If it is relative to a base depth, give --base-layers.";
    }
    if (!agrees(branch, wanted)) findings.push_back(finding);
    return false;
  }
  const double ratio = alpha / branch * wanted;
  if (agrees(ratio, right.alpha) || agrees(ratio, restoring_alpha(model.stack(side), right)))
    return true;
  finding.expected *= alpha / right.alpha;
  name_branch_mistake(model, rule, alpha, finding);
  findings.push_back(finding);
  return true;
}

}  // namespace

std::string slips_that_give(const Model& model, const Recipe& recipe, Side side, double measured,
                            double tolerance) {
  const Recipe rule{.scheme = recipe.scheme, .exact = recipe.exact};
  std::vector<std::string> messages;
  for (const Mistake& known : known_mistakes(model, rule, side)) {
    const std::optional<double> beta = known.values[Constant::beta];
    if (beta && std::abs(measured - *beta) <= tolerance * *beta) messages.push_back(known.message);
  }
  return join(messages, " Or: ");
}

std::string depth_that_gives(const Model& model, const Recipe& recipe, Side side, double measured) {
  const std::optional<Model> fit = depth_that_fits(
      model, {.scheme = recipe.scheme, .exact = recipe.exact}, side, Constant::beta, measured);
  return fit ? fmt::format("It would be right for about {}.", layers_text(*fit)) : "";
}

std::vector<ConstantFinding> check_constants(const Model& model, const Recipe& recipe,
                                             const PerSide<std::optional<double>>& branch) {
  for (const Side side : both_sides) {
    if (!branch[side] || (model.stacks[side] && *branch[side] > 0 && std::isfinite(*branch[side])))
      continue;
    throw InputError("a branch multiplier must be positive, and for a stack that the model has.");
  }
  if (!recipe.has_fixed_constants() && !branch[Side::encoder] && !branch[Side::decoder]) {
    throw InputError(model.arch() == Arch::encdec
                         ? "there is nothing to check. Give --encoder-alpha, --encoder-beta, "
                           "--decoder-alpha or --decoder-beta."
                         : "there is nothing to check. Give --alpha, --beta or --branch.");
  }
  Recipe rule = recipe;
  rule.base.reset();
  derive(model, rule);  // Refuses constants for a stack that the model lacks.
  rule.alpha = rule.beta = {};
  std::vector<ConstantFinding> findings;
  for (const Side side : model.sides()) {
    Pair given{{recipe.alpha[side], recipe.beta[side]}};
    if (branch[side]) {
      const double alpha = recipe.alpha[side].value_or(1);
      given[Constant::alpha] = alpha;
      // Some schemes' multiplier is of the depth over the base depth.
      Recipe with_base = rule;
      if (has_relative_depth(rule.scheme)) with_base.base = recipe.base;
      if (check_branch(model, with_base, side, alpha, *branch[side], findings))
        given[Constant::alpha].reset();
    }
    const Pair right = pair_of(model, rule, side);
    const auto restoring = restoring_alpha(model.stack(side), derive(model, rule)[side]);
    for (const Constant constant : {Constant::alpha, Constant::beta}) {
      if (!given[constant] || agrees(*given[constant], right[constant])) continue;
      if (constant == Constant::alpha && agrees(*given[constant], restoring)) continue;
      findings.push_back({side, constant == Constant::alpha ? "alpha" : "beta", *given[constant],
                          *right[constant]});
      name_mistake(model, rule, given, constant, findings.back());
    }
  }
  return findings;
}

}  // namespace deepnorm
