#pragma once

// η·rate is how far the first step moves an output of size 1, and training breaks down near one
// value of it. docs/learning-rate.md has the evidence, and tests/bench/starting_rate.py makes it.

#include "experiment/verdict.hpp"

namespace deepnorm {

struct StartingRule {
  /// η·rate at the starting rate.
  double move;
  /// Whether that rate learned often enough to be offered. If not, it only centres a sweep's grid.
  bool is_supported;
};

constexpr StartingRule starting_rule(Optimizer optimizer) {
  switch (optimizer) {
    case Optimizer::sgd: return {0.1, false};
    case Optimizer::adam: return {0.2, true};
    case Optimizer::lamb: return {0.03, false};
    case Optimizer::muon: return {0.1, true};
  }
  return {};
}

inline bool offers_starting_rate(const Simulation& s) {
  return s.trained == Trained::all && starting_rule(s.optimizer).is_supported;
}

/// The rule's rate for a complete point, to two digits, whether or not it can be trusted.
std::optional<double> rate_by_rule(const Point& point, Optimizer optimizer);
/// The same for a ladder of one rung, but empty if anything is in doubt.
std::optional<double> trusted_starting_rate(const Ladder& ladder, Optimizer optimizer);

}  // namespace deepnorm
