#pragma once

#include "cli/calc/answer.hpp"
#include "deepnorm/plan.hpp"

namespace deepnorm {

struct Plan {
  Answer answer;
  PerSide<Sizes> sizes{};
  std::vector<PlannedTensor> tensors{};
  std::optional<BaseInit> base{};

  /// What turns a matrix drawn from the base into the planned one.
  [[nodiscard]] double factor(const PlannedTensor& tensor) const {
    return tensor.deviation / base->deviation(tensor.matrix);
  }
};

inline constexpr const char* tied_head_risk =
    "a post-norm stack passes its input through, so with a head tied to the embeddings the first "
    "loss can be far above chance. Untie it, or scale the logits down until that loss is near "
    "ln(vocabulary).";

std::string plan_text(const Plan& plan);
Json plan_json(const Plan& plan);

}  // namespace deepnorm
