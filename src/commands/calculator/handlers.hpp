#pragma once

#include "commands/command.hpp"
#include "report/calculator/answer.hpp"

namespace deepnorm {

Command check_command();
Command audit_command();

/// A plan from deepnorm.torch, and the model and the recipe that it was made for.
struct SavedPlan {
  explicit SavedPlan(const JsonField& document);

  ModelPlan plan;
  /// The scheme, or `own` or `measured`.
  std::string title;
  /// Empty for measured multipliers, which need no stack.
  std::optional<AuditTarget> target{};
  /// Its tensors, of which nothing is seen yet.
  Observation seen{};
};

/// --base-init, whose help begins with `purpose`.
Setting base_init_option(std::optional<BaseInit>& base, const std::string& purpose);

}  // namespace deepnorm
