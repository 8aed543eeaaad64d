#pragma once

// How a learning rate follows the width. docs/scaling.md has the rules and their sources.

#include <cmath>

#include "deepnorm/constants.hpp"
#include "theory/optimizers.hpp"

namespace deepnorm {

inline Spellings spellings(MuonScaling) { return {"original", "match_rms_adamw"}; }

/// For a matrix whose inputs are `ratio` times the base's. A step adds up over its inputs.
inline double rate_for_inputs(double ratio, std::optional<MuonScaling> muon = {}) {
  return !muon ? 1 / ratio : *muon == MuonScaling::original ? 1 : 1 / std::sqrt(ratio);
}

/// The power of the width in the reach of a matrix or a vector, at one learning rate. A matrix adds
/// up its step over its inputs. Its entries fall as the width's root, and so do Muon's steps on it
/// and, under a head of N(0, 1/width), every gradient.
inline double width_power(Optimizer optimizer, bool is_matrix) {
  const OptimizerRow row = row_of(optimizer);
  const double of_vector = 0 - row.gradient_power / 2;
  if (!is_matrix) return of_vector;
  return optimizer == Optimizer::muon ? 0.5 : 1 + of_vector - row.weight_power / 2;
}

/// Throws InputError if the recipe's base gives no multipliers for this optimizer.
void require_rule_for(const Recipe& recipe, Optimizer optimizer);

}  // namespace deepnorm
