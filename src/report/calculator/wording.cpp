#include "report/calculator/wording.hpp"

#include <fmt/args.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace deepnorm {
namespace {

std::string filled(const std::string& pattern, const std::vector<Fact>& facts, Dialect dialect) {
  fmt::dynamic_format_arg_store<fmt::format_context> store;
  for (const Fact& fact : facts) {
    std::visit(
        [&]<class Value>(const Value& value) {
          if constexpr (std::is_same_v<Value, Residual>) {
            store.push_back(residual_line(value));
          } else if constexpr (std::is_same_v<Value, std::vector<std::string>>) {
            store.push_back(some_of(value));
          } else {
            store.push_back(value);
          }
        },
        fact);
  }
  const auto add = [&](const char* name, const char* flag, const char* keyword) {
    store.push_back(fmt::arg(name, dialect == Dialect::flags ? flag : keyword));
  };
  add("strict", "--strict", "strict=True");
  add("base_init", "--base-init", "base_init");
  add("planner", "deepnorm-calc plan, with the same model and scheme,", "deepnorm.torch.plan");
  add("fresh", "Save them before the first step.",
      "To audit the rest of a resumed run, give weights=False.");
  add("leave_out", " If your code scales it down, ignore it with --names.", "");
  add("give_roles", "Give their roles with --names, or judge the file by its --plan.",
      "Check this model with diagnose and verify.");
  return fmt::vformat(pattern, store);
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

std::string some_of(std::vector<std::string> names) {
  constexpr std::size_t most = 3;
  names.erase(std::unique(names.begin(), names.end()), names.end());
  const std::size_t more = names.size() - std::min(names.size(), most);
  names.resize(names.size() - more);
  const auto quoted = [](const std::string& name) {
    return name.empty() ? "the model's own forward" : in_quotes(name);
  };
  return join(names, ", ", quoted) + (more == 0 ? "" : fmt::format(" and {} more", more));
}

std::string worded(const Remark& remark, Dialect dialect) {
  const EnumMap<Mode, const char*, 4> when{
      {"", "In eval mode: ", "In train mode: ",
       "In eval mode without gradients, PyTorch's fast path skips your methods: "}};
  return when[remark.mode] + filled(phrase_of(remark.topic).text, remark.facts, dialect);
}

std::vector<std::string> worded(const std::vector<Remark>& remarks, Dialect dialect) {
  std::vector<std::string> sentences;
  sentences.reserve(remarks.size());
  for (const Remark& remark : remarks) sentences.push_back(worded(remark, dialect));
  return sentences;
}

WeightFinding worded(const Finding& finding, Dialect dialect) {
  const Phrase phrase = phrase_of(finding.remark.topic);
  std::vector<Remark> message = finding.details;
  message.insert(message.begin(), finding.remark);
  return {phrase.cause,
          finding.side,
          join(worded(message, dialect), " "),
          finding.fixes.empty() ? filled(phrase.fix, finding.remark.facts, dialect)
                                : join(worded(finding.fixes, dialect), " "),
          finding.roles,
          finding.tensors,
          finding.ratio};
}

}  // namespace deepnorm
