#include <fmt/format.h>

#include <algorithm>

#include "deepnorm/growth.hpp"
#include "report/calculator/answer.hpp"
#include "support/table.hpp"

namespace deepnorm {
namespace {

bool was_given(const Check& check, Side side, std::string_view constant) {
  return std::ranges::any_of(check.checked, [&](const Check::Number& number) {
    return number.side == side && number.constant == constant;
  });
}

/// The scheme's constants that are not 1 and were not given, with their right values.
std::vector<Check::Number> not_checked(const Check& check) {
  Recipe rule = check.recipe;
  rule.alpha = rule.beta = {};
  const Constants constants = derive(check.model, rule);
  std::vector<Check::Number> left;
  for (const Side side : check.model.sides()) {
    const StackConstants& own = constants[side];
    const auto add = [&](const char* constant, double value) {
      if (value != 1 && !was_given(check, side, constant))
        left.push_back({side, constant, value, ""});
    };
    // A branch multiplier is checked together with alpha.
    if (!was_given(check, side, "branch")) add("alpha", own.alpha);
    add("beta", own.beta());
    add("branch", own.top().branch_multiplier);
  }
  return left;
}

/// What right numbers still leave open.
std::string blind_spots(const Check& check) {
  const auto has = [&](const char* constant) {
    return was_given(check, Side::encoder, constant) || was_given(check, Side::decoder, constant);
  };
  std::string text = "This sees the numbers, and not where your code puts them.";
  if (has("alpha") || has("branch"))
    text += " deepnorm-sim's vector finds a multiplier that is misplaced, or left off a sublayer.";
  if (has("beta"))
    text += " deepnorm-calc's audit finds beta on query and key, or left off a fused value slice.";
  return '\n' + wrapped(text);
}

std::string check_text(const Check& check, const std::vector<Check::Number>& left) {
  const auto& [model, recipe, checked, findings] = check;
  std::string text =
      findings.empty()
          ? fmt::format("pass: {}within {:g}% of {}'s constants ({})\n",
                        left.empty() ? "" : "only some were given, and they are ",
                        100 * check_tolerance, recipe.scheme.name, title_of(model))
          : fmt::format("fail: not {}'s constants ({})\n", recipe.scheme.name, title_of(model));
  for (const Check::Number& number : checked) {
    text += fmt::format("  Checked: the {}'s {} of {:.7g}{}.\n", name_of(number.side),
                        number.constant, number.given,
                        number.origin == "flag" ? "" : ", from the file (" + number.origin + ')');
  }
  for (const Check::Number& number : left) {
    text += fmt::format("  Not checked: the {}'s {}, which should be {:.7g}.\n",
                        name_of(number.side), number.constant, number.given);
  }
  for (const ConstantFinding& finding : findings) {
    text += fmt::format("\n  The {}'s {} is {:.7g}, and should be {:.7g}.\n{}",
                        name_of(finding.side), finding.constant, finding.given, finding.expected,
                        wrapped("  " + finding.message, 2));
  }
  const Constants constants = derive(model, recipe);
  for (const Side side : model.sides()) {
    if (const auto alpha = restoring_alpha(model.stack(side), constants[side])) {
      text += fmt::format(
          "\n  The {} has a conv branch, so the alpha that keeps its update from growing, {:.7g}, "
          "passes too.\n",
          name_of(side), *alpha);
    }
  }
  return findings.empty() ? text + blind_spots(check) : text;
}

}  // namespace

Draft check_report(const Check& check) {
  const std::vector<ConstantFinding>& findings = check.findings;
  Json json = calculator_json(check.model, check.recipe);
  json.update({{"command", "check"}, {"verdict", findings.empty() ? "pass" : "fail"}});
  json["findings"] = json_list(findings, [&](const ConstantFinding& finding) {
    return Json{{"stack", name_of(finding.side)}, {"constant", finding.constant},
                {"given", finding.given},         {"expected", finding.expected},
                {"mistake", finding.mistake},     {"message", finding.message}};
  });
  json["checked"] = json_list(check.checked, [](const Check::Number& number) {
    return Json{{"stack", name_of(number.side)},
                {"constant", number.constant},
                {"given", number.given},
                {"origin", number.origin}};
  });
  const std::vector<Check::Number> left = not_checked(check);
  json["not_checked"] = json_list(left, [](const Check::Number& number) {
    return Json{
        {"stack", name_of(number.side)}, {"constant", number.constant}, {"expected", number.given}};
  });
  return {check_text(check, left), json, findings.empty() ? Status::done : Status::failed};
}

}  // namespace deepnorm
