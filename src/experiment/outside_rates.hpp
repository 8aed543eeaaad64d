#pragma once

// Rates that another program measured, such as deepnorm.torch or a JAX script.

#include "deepnorm/probe.hpp"
#include "formats/json_field.hpp"

namespace deepnorm {

struct OutsideRates {
  /// What is known of a point beside its rates. Its model holds only its depth.
  struct Details {
    PerSide<std::optional<std::int64_t>> layers{};
    std::optional<std::int64_t> sublayers{};
    std::optional<double> encoder_token_similarity{};
    std::optional<std::int64_t> parameters{};
  };
  /// Its scheme's name is the model's. It has a judgement if one was asked for.
  Series series;
  std::vector<Details> details{};
  /// How the rates were measured, in the user's words.
  std::string about{};
  /// The judgement's, or without one those about the points.
  std::vector<LadderDoubt> doubts{};
};

/// Throws InputError. A verdict needs two points, and two trials at each.
OutsideRates read_outside_rates(const JsonField& document, bool with_verdict);

}  // namespace deepnorm
