#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "audit/mistakes.hpp"
#include "commands/calculator/handlers.hpp"
#include "theory/coverage.hpp"

namespace deepnorm {
namespace {

using Values = std::vector<ModelConfig::Stated>;

/// What the user's code does in one stack. A file may give each kind of branch its own values.
struct Claims {
  Values alpha;
  Values beta;
  Values branch;
};

std::optional<double> value_at(const Values& values, std::size_t index) {
  if (values.empty()) return std::nullopt;
  return values[std::min(index, values.size() - 1)].value;
}

struct CheckHandler {
  Check check{};
  std::vector<std::string> warnings{};

  Table table() {
    const Setting branch{
        {{"--branch", "X",
          "Your own branch multiplier, as in LN(x + X * f(x)). Alpha is then 1 unless it is "
          "given."},
         {"--encoder-branch", "X", "Your own branch multiplier for the encoder."},
         {"--decoder-branch", "X", "Your own branch multiplier for the decoder."}}};
    return model_settings(check.model) +
           recipe_settings(check.recipe, check.model, Rates::ignored) +
           section("Scheme", {branch}) + section("Output", {json_flag()});
  }

  /// The flag's value, which has no origin, or else the file's.
  Values values_of(Arguments& arguments, Side side, const std::string& constant) {
    const std::string flag = flag_for(arguments, check.model.arch(), side, constant);
    const std::optional<double> own = given(arguments, flag, positive());
    const auto in_file = [&] {
      ModelConfig* config = arguments.config();
      if (config == nullptr) return Values{};
      return config->stated(constant, side, check.model.stack(side).layers);
    };
    if (!own) return in_file();
    for (const auto& [value, origin] : if_readable(in_file)) {
      if (is_close(value, *own)) continue;
      warnings.push_back(
          fmt::format("{} is checked in place of the file's {:.7g} ({}).", flag, value, origin));
    }
    return {{*own, ""}};
  }

  Claims read_claims(Arguments& arguments, Side side) {
    Claims claims{values_of(arguments, side, "alpha"), values_of(arguments, side, "beta"),
                  values_of(arguments, side, "branch")};
    // A file's multiplier of 1 states nothing, and a pre-norm model's goes with its old residual.
    const bool is_replaced = check.recipe.scheme.norm_sites.sum &&
                             (check.recipe.alpha[side] || check.recipe.beta[side]) &&
                             !arguments.config_says("post_norm", side);
    if (claims.branch.empty() || is_from_flag(claims.branch.front())) return claims;
    if (is_replaced || (claims.branch.size() == 1 && claims.branch.front().value == 1))
      claims.branch.clear();
    return claims;
  }

  static bool is_from_flag(const ModelConfig::Stated& one) { return one.origin.empty(); }

  /// Right numbers still fail if the file puts them in a pre-norm stack, or switches them off.
  void check_placement(ModelConfig& config, Side side, const Claims& claims, double alpha) {
    if (!check.recipe.scheme.norm_sites.sum) return;
    const std::optional<bool> is_on = config.says("deepnorm", side);
    const Values& scales = claims.alpha.empty() ? claims.branch : claims.alpha;
    if (scales.empty() && !is_on.value_or(false)) return;
    const bool is_files = !scales.empty() && !is_from_flag(scales.front());
    const double stated = value_at(claims.alpha, 0).value_or(scales.empty() ? alpha : 1);
    std::string cause = config.pre_norm_key(side);
    // By its family alone, a pre-norm file only gives the size of the user's new model.
    if (cause.empty() && is_files && !config.says("post_norm", side).value_or(true))
      cause = "the family " + config.rules().family();
    if (!cause.empty()) {
      const bool on_branch = stated == 1 && !claims.branch.empty();
      if (stated == 1 && !on_branch) return;
      check.findings.push_back(
          {side, on_branch ? "branch" : "alpha", on_branch ? claims.branch.front().value : stated,
           1, "alpha_in_preln",
           fmt::format("By {}, the stack is pre-norm. Alpha belongs to LN(alpha * x + f(x)), and "
                       "needs that norm on the sum: make the stack post-norm.",
                       cause)});
    } else if (is_files && !is_on.value_or(true)) {
      check.findings.push_back({side, "alpha", 1, alpha, "not_applied",
                                "The file states the constant, but switches DeepNorm off."});
    }
  }

  /// A file that asks for DeepNorm, and for a norm that cancels its β, contradicts itself.
  void check_output_norm(ModelConfig& config, Side side, const Claims& claims, double beta) {
    const bool states_beta = !claims.beta.empty() && !is_from_flag(claims.beta.front());
    if (!states_beta && !config.says("deepnorm", side).value_or(false)) return;
    if (beta == 1 || !config.says("output_norm", side).value_or(false)) return;
    check.findings.push_back({side, "beta", 1, beta, "output_norm",
                              "The file puts a norm on each branch's output, which cancels beta. "
                              "Remove that norm."});
  }

  /// Returns the α that the first multipliers amount to.
  std::optional<double> check_stack(Side side, const Claims& claims) {
    const std::size_t count =
        std::max({claims.alpha.size(), claims.beta.size(), claims.branch.size()});
    for (std::size_t index = 0; index < count; ++index) {
      Recipe recipe{
          .scheme = check.recipe.scheme, .exact = check.recipe.exact, .base = check.recipe.base};
      PerSide<std::optional<double>> branch;
      recipe.alpha[side] = value_at(claims.alpha, index);
      recipe.beta[side] = value_at(claims.beta, index);
      branch[side] = value_at(claims.branch, index);
      for (const ConstantFinding& found : check_constants(check.model, recipe, branch)) {
        const auto is_it = [&](const ConstantFinding& other) {
          return other.side == side && other.constant == found.constant &&
                 other.given == found.given;
        };
        if (std::ranges::none_of(check.findings, is_it)) check.findings.push_back(found);
      }
    }
    const std::optional<double> alpha = value_at(claims.alpha, 0);
    if (claims.branch.empty() || !check.recipe.scheme.norm_sites.sum) return alpha;
    return alpha.value_or(1) / claims.branch.front().value;
  }

  Report run(Arguments& arguments) {
    const Constants right = derive(check.model, {check.recipe.scheme, check.recipe.exact});
    Recipe as_given = check.recipe;
    for (const Side side : check.model.sides()) {
      const Claims claims = read_claims(arguments, side);
      for (const auto& [name, values] :
           {std::pair("alpha", claims.alpha), std::pair("beta", claims.beta),
            std::pair("branch", claims.branch)}) {
        for (const auto& [value, origin] : values)
          check.checked.push_back({side, name, value, origin.empty() ? "flag" : origin});
      }
      if (ModelConfig* config = arguments.config()) {
        check_placement(*config, side, claims, right[side].alpha);
        check_output_norm(*config, side, claims, right[side].beta());
      }
      if (!has_like_sublayers(right[side])) {
        warnings.push_back(fmt::format(
            "{} sets more in the {} than one alpha, beta and branch multiplier. Only its top "
            "sublayers' are checked, before any factor of the layer's number. deepnorm-calc gives "
            "the rest.",
            check.recipe.scheme.name, name_of(side)));
      }
      as_given.alpha[side] = check_stack(side, claims);
      as_given.beta[side] = value_at(claims.beta, 0);
    }
    // The library's refusal names the flags to give.
    if (check.checked.empty() && check.findings.empty())
      check_constants(check.model, check.recipe, {});
    Draft draft = check_report(check);
    draft.json["warnings"] = warn_about(arguments, check.model, as_given, warnings);
    return finish(arguments, draft);
  }
};

}  // namespace

Command check_command() {
  return with_handler(CheckHandler{},
                      {"check",
                       "Compare the alpha and beta in your code with the derived ones.",
                       {"deepnorm-calc check --arch encoder -N 12 --alpha 2.213 --beta 0.3195",
                        "deepnorm-calc check --arch decoder -M 24 --beta 3.722",
                        "deepnorm-calc check --arch decoder -M 24 --alpha 1 --branch 0.3799"}});
}

}  // namespace deepnorm
