#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "deepnorm/check.hpp"

namespace deepnorm {

inline bool is_close(double given, double wanted) {
  return std::abs(given - wanted) <= check_tolerance * std::abs(wanted);
}

/// Where the recipe is known not to hold for this model.
std::vector<std::string> warnings_about(const Model& model, const Recipe& recipe);

/// Whether any matrix but query and key has a gain other than 1.
bool scales_branch_weights(const StackConstants& constants);

/// The known slips that would give a β within the share `tolerance` of the measured one, in words.
/// Empty if there are none.
std::string slips_that_give(const Model& model, const Recipe& recipe, Side side, double measured,
                            double tolerance);
/// A plausible depth that would give it, likewise.
std::string depth_that_gives(const Model& model, const Recipe& recipe, Side side, double measured);

}  // namespace deepnorm
