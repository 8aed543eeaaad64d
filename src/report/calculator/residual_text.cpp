#include <fmt/format.h>

#include <map>

#include "report/calculator/answer.hpp"
#include "support/table.hpp"
#include "theory/coverage.hpp"

namespace deepnorm {
namespace {

/// "name * l^(p) * ", without the parts that are 1.
std::string factors(const std::string& name, double layer_number_power) {
  return (name.empty() ? "" : name + " * ") +
         (layer_number_power == 0 ? "" : fmt::format("l^({:g}) * ", layer_number_power));
}

std::string unless_one(double value) { return value == 1 ? "" : fmt::format("{:.7g}", value); }

/// The top run's α and b are in the table of constants, and so go by their names.
std::string formula_text(const Answer& answer, const Run& run, bool is_top) {
  const auto norm_if = [&](bool is_there, const std::string& x) {
    return is_there ? norm_title(answer) + "(" + x + ")" : x;
  };
  const bool names_alpha =
      is_top && (answer.recipe.scheme.alpha != Rule{} || answer.recipe.has_fixed_constants());
  const std::string input =
      factors(unless_one(run.input_multiplier), run.layer_number_powers.input) +
      norm_if(run.norm_sites.input, "x");
  const std::string sum =
      factors(names_alpha ? "alpha" : unless_one(run.alpha), run.layer_number_powers.alpha) +
      "x + " + factors(answer.scales_branch() ? "branch" : "", run.layer_number_powers.branch) +
      norm_if(run.norm_sites.output, "f(" + input + ")");
  const bool ends_with_norm = is_top && !run.norm_sites.sum;
  return "x = " + norm_if(run.norm_sites.sum, sum) +
         (ends_with_norm ? ", and one more " + norm_title(answer) + " after each stack" : "");
}

}  // namespace

std::string norm_title(const Answer& answer) {
  return answer.norm == Norm::rmsnorm ? "RMSNorm" : "LayerNorm";
}

std::string residual_text(const Answer& answer) {
  const std::vector<Side> sides = answer.model.sides();
  const auto top_formula = [&](Side side) {
    return formula_text(answer, answer.constants[side].top(), true);
  };
  const bool share_top = top_formula(sides.front()) == top_formula(sides.back());
  std::string text;
  bool has_inner = false;
  bool counts_layers = false;
  for (const Side side : sides) {
    const StackConstants& own = answer.constants[side];
    std::int64_t below = 0;
    for (const Run& run : own.runs) {
      const std::int64_t first = below + 1;
      below += run.sublayers;
      has_inner = has_inner || run.norm_sites.inner;
      counts_layers = counts_layers || run.layer_number_powers != LayerNumberPowers{};
      const bool is_top = below == own.sublayers;
      if (is_top && share_top) continue;
      text += fmt::format("In the {}'s {}:  {}\n", name_of(side),
                          first == below ? fmt::format("sublayer {}", first)
                                         : fmt::format("sublayers {} to {}", first, below),
                          formula_text(answer, run, is_top));
    }
  }
  if (share_top) {
    text += fmt::format("In every {}sublayer:  {}\n", text.empty() ? "" : "other ",
                        top_formula(sides.back()));
  }
  if (counts_layers) text += "l is the layer's number, from 1 at the input.\n";
  if (!has_inner) return text;
  return text + "Self-attention and feed-forward have one more " + norm_title(answer) +
         " before their last matrix" +
         (has_inner_norm_throughout(answer.recipe.scheme)
              ? ".\n"
              : ", where the scheme lists \"inner\".\n");
}

std::string gains_by_layer_text(const Answer& answer) {
  std::string text;
  if (const double power = answer.recipe.scheme.gain_power_from_top; power != 0)
    text += fmt::format("In layer l of L, multiply every gain by (L - l + 1)^({:g}).\n", power);
  for (const Side side : answer.model.sides()) {
    std::map<double, std::vector<std::string>> roles;
    const bool has_cross = answer.model.stack(side).count(Branch::cross_attention) > 0;
    for (const Role role : every<Role>()) {
      const double power = answer.constants[side].gain_layer_number_power[role];
      if (power != 0 && (role < Role::cross_value || has_cross))
        roles[power].push_back(name_of(role));
    }
    for (const auto& [power, names] : roles) {
      text +=
          wrapped(fmt::format("In the {}'s layer l, from 1, multiply the gain by l^({:g}) for: {}.",
                              name_of(side), power, join(names, ", ")));
    }
  }
  return text;
}

}  // namespace deepnorm
