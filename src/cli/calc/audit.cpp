#include "deepnorm/audit.hpp"

#include <fmt/format.h>

#include "cli/calc/answer.hpp"
#include "cli/calc/commands.hpp"
#include "cli/config_flag.hpp"
#include "cli/model_flags.hpp"
#include "cli/output.hpp"
#include "formats/numbers.hpp"
#include "formats/table.hpp"
#include "theory/text.hpp"

namespace deepnorm {
namespace {

constexpr const char* alpha_note =
    "Alpha is not in the weights. Test your forward pass with deepnorm-sim vector.";

const char* verdict_name(AuditVerdict verdict) {
  return std::array{"pass", "fail", "inconclusive"}.at(static_cast<std::size_t>(verdict));
}

std::string names_text(const std::vector<std::string>& names, std::size_t most) {
  std::string text;
  for (std::size_t i = 0; i < std::min(names.size(), most); ++i) {
    text += "     " + in_quotes(names[i]) + '\n';
  }
  if (names.size() <= most) return text;
  return text + fmt::format("     and {} more, which --json lists\n", names.size() - most);
}

std::string roles_text(const WeightAudit& audit) {
  std::vector<Row> rows{
      {"stack", "role", "out x in", "count", "std", "base", "gain", "expected", "within", ""}};
  for (const AuditedRole& role : audit.roles) {
    rows.push_back({name_of(role.side), role.name,
                    fmt::format("{} x {}", role.matrix.rows, role.matrix.columns),
                    std::to_string(role.count), significant(role.deviation, 4), role.base.name(),
                    significant(role.gain, 4), significant(role.expected_gain, 4),
                    fmt::format("{:.1f}%", 100 * role.tolerance), role.agrees ? "ok" : "WRONG"});
  }
  if (audit.roles.empty()) return {};
  return '\n' + table_text(rows, "llrrrlrrrl") +
         (audit.strays == 0
              ? ""
              : fmt::format("  Judged alone, for standing out from the rest of a role: {} more.\n",
                            audit.strays));
}

std::string audit_text(const WeightAudit& audit) {
  std::string text = verdict_name(audit.verdict);
  if (audit.target) {
    text += fmt::format(": {} matrices against {} ({})", audit.checked,
                        audit.target->recipe.scheme.name, title_of(audit.target->model));
  }
  text += '\n';
  for (const std::string& doubt : audit.doubts) text += wrapped("  " + doubt, 2);
  text += roles_text(audit);
  int number = 0;
  for (const WeightFinding& finding : audit.findings) {
    text += '\n' +
            wrapped(fmt::format("  {}. In the {}: {}", ++number, name_of(finding.side),
                                finding.message),
                    5) +
            wrapped("     Fix: " + finding.fix, 5) + names_text(finding.tensors, 6);
  }
  if (!audit.unplaced.empty()) {
    text += "\n  Not placed, and so not checked:\n" + names_text(audit.unplaced, 20);
  }
  text += '\n';
  for (const std::string& note : audit.notes) text += wrapped("Note: " + note, 6);
  return text;
}

Json audit_json(const WeightAudit& audit, bool strict) {
  Json json = audit.target ? calculator_json(audit.target->model, audit.target->recipe)
                           : Json::object({{"schema", json_schema},
                                           {"arch", nullptr},
                                           {"scheme", nullptr},
                                           {"N", nullptr},
                                           {"M", nullptr}});
  Json::Array findings;
  for (const WeightFinding& finding : audit.findings) {
    findings.push_back(Json::object({{"cause", finding.cause},
                                     {"stack", name_of(finding.side)},
                                     {"roles", finding.roles},
                                     {"ratio", finding.ratio},
                                     {"message", finding.message},
                                     {"fix", finding.fix},
                                     {"tensors", finding.tensors}}));
  }
  Json::Array roles;
  for (const AuditedRole& role : audit.roles) {
    roles.push_back(Json::object({{"stack", name_of(role.side)},
                                  {"role", role.name},
                                  {"shape", std::vector{role.matrix.rows, role.matrix.columns}},
                                  {"count", role.count},
                                  {"std", role.deviation},
                                  {"base", role.base.name()},
                                  {"gain", role.gain},
                                  {"expected_gain", role.expected_gain},
                                  {"tolerance", role.tolerance},
                                  {"agrees", role.agrees}}));
  }
  json["command"] = "audit";
  json["verdict"] = verdict_name(audit.verdict);
  json["strict"] = strict;
  json["checked"] = audit.checked;
  json["findings"] = findings;
  json["roles"] = roles;
  json["unplaced"] = audit.unplaced;
  json["looks_trained"] = audit.looks_trained;
  json["doubts"] = audit.doubts;
  json["notes"] = audit.notes;
  return json;
}

AuditTarget read_target(const Arguments& arguments, const Model& found) {
  AuditTarget target{.model = read_model_over(arguments, found)};
  target.recipe = read_recipe_without_rates(arguments, target.model);
  if (target.recipe.alpha != Recipe{}.alpha)
    note_once("alpha is not in the weights, so the one given is not checked.");
  ModelConfig* config = given_config(arguments);
  for (const Side side : target.model.sides()) {
    target.heads[side] = given_size(arguments, "--heads", "heads", side).value_or(0);
  }
  if (config == nullptr) return target;
  target.fused_by_head = config->says("fused_by_head").value_or(target.fused_by_head);
  if (!arguments.has("--base-init")) {
    target.normal_scale = config->init_deviation().value_or(target.normal_scale);
  }
  report_config(arguments);
  return target;
}

Exit run_audit(const Arguments& arguments) {
  AuditOptions options{.target = [&](const Model& found) { return read_target(arguments, found); },
                       .prefix = arguments.text("--prefix").value_or(""),
                       .strict = arguments.has("--strict")};
  if (const auto name = arguments.text("--base-init")) options.base = BaseInit::named(*name);
  WeightAudit audit = audit_weights(arguments.files(), options);
  audit.notes.emplace_back(alpha_note);
  if (arguments.has("--json")) {
    Json json = audit_json(audit, options.strict);
    add_config_json(arguments, json);
    print(json.dump());
  } else {
    print(audit_text(audit));
  }
  if (audit.verdict == AuditVerdict::inconclusive) return Exit::inconclusive;
  return audit.verdict == AuditVerdict::pass ? Exit::done : Exit::failed;
}

}  // namespace

Command audit_command() {
  return {
      .name = "audit",
      .summary = "Check that freshly initialized weights have the right gains.",
      .examples = {"deepnorm-calc audit model.safetensors",
                   "deepnorm-calc audit model.safetensors --strict --json"},
      .groups = {{"Audit",
                  {{"--strict", "", "Fail any base initialization but Xavier."},
                   base_init_flag("The base that your code draws from, if it is not recognized"),
                   {"--heads", "H", "Attention heads, for a matrix that is fused head by head."},
                   {"--prefix", "TEXT", "Read only the tensors whose names begin with this."},
                   json_flag()}},
                 model_flags(),
                 recipe_flags()},
      .files =
          "Weights as .safetensors: one file, its shards, their index file, or a folder. "
          "Names and shapes give the model, unless the flags do.",
      .run = run_audit};
}

}  // namespace deepnorm
