#include <algorithm>

#include "cli/calc/answer.hpp"

namespace deepnorm {

std::vector<Multiplier> multipliers(const StackConstants& constants, Optimizer optimizer) {
  const PerGroup<double>& rate = constants.lr_multiplier[optimizer];
  std::vector<Multiplier> lines{
      {"matrices", "value, output and feed-forward weights; value, up and gate biases",
       rate[Group::matrices]},
      {"query_key", "query and key weights and biases", rate[Group::query_key]},
      {"fused_qkv", "one tensor for query, key and value: the smaller of the two above",
       std::min(rate[Group::matrices], rate[Group::query_key])},
      {"last_bias", "output and down biases; the linear layers of a conv branch",
       rate[Group::last_bias]},
      {"norm", "norm gains and shifts", rate[Group::norm]},
  };
  if (rate[Group::inner_bias] != rate[Group::matrices]) {
    lines.front().tensors = "value, output and feed-forward weights";
    lines.push_back({"inner_bias", "value, up and gate biases", rate[Group::inner_bias]});
  }
  return lines;
}

std::vector<Multiplier> mup_multipliers(const StackConstants& form, Optimizer optimizer) {
  std::vector<Multiplier> lines = multipliers(form, optimizer);
  // With one rate for a fused tensor, the two forms would no longer take the same step.
  std::erase_if(lines, [](const Multiplier& line) { return line.group == "fused_qkv"; });
  return lines;
}

}  // namespace deepnorm
