#pragma once

#include <string>
#include <vector>

#include "deepnorm/constants.hpp"
#include "formats/json.hpp"

namespace deepnorm {

/// What the calculator was asked, and the constants.
struct Answer {
  Model model;
  Recipe recipe;
  Constants constants;
  /// Empty if the user named none. SGD is then assumed.
  std::optional<Optimizer> named_optimizer{};
  bool mup = false;

  [[nodiscard]] Optimizer optimizer() const { return named_optimizer.value_or(Optimizer::sgd); }
  [[nodiscard]] bool scales_branch() const { return recipe.scheme.branch != Rule{}; }
  /// Whether a learning rate is scaled, by a base depth or by the scheme itself.
  [[nodiscard]] bool has_multipliers() const {
    return recipe.base || recipe.scheme.learning_rate[optimizer()] != PerGroup<Rule>{};
  }
};

/// One line of a table of learning-rate multipliers.
struct Multiplier {
  std::string group;
  std::string tensors;
  double value = 1;
};

/// The groups, with the fused QKV tensor, which can have only one rate.
std::vector<Multiplier> multipliers(const StackConstants& constants, Optimizer optimizer);
/// The groups of the µP form.
std::vector<Multiplier> mup_multipliers(const StackConstants& form, Optimizer optimizer);

inline constexpr const char* sgd_reminder =
    "These rates assume SGD. With Adam, add --optimizer adam.\n";
std::string residual_text(const Answer& answer);
std::string multipliers_text(const Answer& answer);
std::string answer_text(const Answer& answer);
Json answer_json(const Answer& answer);
/// The derivation, step by step, with this model's numbers.
std::vector<std::string> explanation(const Answer& answer);

/// The keys that begin every JSON object of the calculator.
Json calculator_json(const Model& model, const Recipe& recipe);

}  // namespace deepnorm
