#include "deepnorm/check.hpp"

#include <fmt/format.h>

#include "cli/calc/answer.hpp"
#include "cli/calc/commands.hpp"
#include "cli/config_flag.hpp"
#include "cli/model_flags.hpp"
#include "cli/output.hpp"
#include "deepnorm/growth.hpp"
#include "formats/table.hpp"

namespace deepnorm {
namespace {

std::string check_text(const Model& model, const Recipe& recipe,
                       const std::vector<ConstantFinding>& findings) {
  std::string text =
      findings.empty()
          ? fmt::format("pass: within {:g}% of {}'s constants ({})\n", 100 * check_tolerance,
                        recipe.scheme.name, title_of(model))
          : fmt::format("fail: not {}'s constants ({})\n", recipe.scheme.name, title_of(model));
  for (const ConstantFinding& finding : findings) {
    text += fmt::format("\n  The {}'s {} is {:.7g}, and should be {:.7g}.\n{}",
                        name_of(finding.side), finding.constant, finding.given, finding.expected,
                        wrapped("  " + finding.message, 2));
  }
  for (const Side side : model.sides()) {
    if (const auto alpha = restoring_alpha(model.stack(side), derive(model, recipe)[side])) {
      text += fmt::format(
          "\n  The {} has a conv branch, so the alpha that restores its bound, {:.7g}, passes "
          "too.\n",
          name_of(side), *alpha);
    }
  }
  return text + '\n' +
         wrapped(
             "This checks only the numbers given. It cannot see alpha put on the branch or left "
             "off some sublayers (test with deepnorm-sim vector), nor query and key scaled or a "
             "fused value slice left unscaled (test with deepnorm-calc audit).");
}

Json check_json(const Model& model, const Recipe& recipe,
                const std::vector<ConstantFinding>& findings) {
  Json::Array list;
  for (const ConstantFinding& finding : findings) {
    list.push_back(Json::object({{"stack", name_of(finding.side)},
                                 {"constant", finding.constant},
                                 {"given", finding.given},
                                 {"expected", finding.expected},
                                 {"mistake", finding.mistake},
                                 {"message", finding.message}}));
  }
  Json json = calculator_json(model, recipe);
  json["command"] = "check";
  json["verdict"] = findings.empty() ? "pass" : "fail";
  json["findings"] = list;
  return json;
}

Exit run_check(const Arguments& arguments) {
  const Model model = read_model(arguments);
  const Recipe recipe = read_recipe_without_rates(arguments, model);
  const std::vector<ConstantFinding> findings = check_constants(model, recipe);
  Json json = check_json(model, recipe, findings);
  json["warnings"] = warn_about(model, recipe);
  add_config_json(arguments, json);
  print(arguments.has("--json") ? json.dump() : check_text(model, recipe, findings));
  return findings.empty() ? Exit::done : Exit::failed;
}

}  // namespace

Command check_command() {
  return {.name = "check",
          .summary = "Compare the alpha and beta in your code with the derived ones.",
          .examples = {"deepnorm-calc check --arch encoder -N 12 --alpha 2.213 --beta 0.3195",
                       "deepnorm-calc check --arch decoder -M 24 --beta 3.722"},
          .groups = {model_flags(), recipe_flags(), {"Output", {json_flag()}}},
          .run = run_check};
}

}  // namespace deepnorm
