#pragma once

#include "audit/judge/judge.hpp"

namespace deepnorm {

/// Whether a remedy is a command's flag, or a keyword of deepnorm.torch.
enum class Dialect { flags, keywords };

std::string worded(const Remark& remark, Dialect dialect);
std::vector<std::string> worded(const std::vector<Remark>& remarks, Dialect dialect);
WeightFinding worded(const Finding& finding, Dialect dialect);

/// "x = norm(2.21 * x + f(x))".
std::string residual_line(const Residual& residual);
/// "'a', 'b', 'c' and 3 more".
std::string some_of(std::vector<std::string> names);

/// A topic's sentence, with `{0}` for its first fact. One that can fail an audit has a stable name
/// and a fix.
struct Phrase {
  std::string text;
  const char* cause = "";
  std::string fix{};
};
Phrase phrase_of(Topic topic);

}  // namespace deepnorm
