#pragma once

#include "deepnorm/scheme.hpp"

namespace deepnorm {

/// How far a step on one group of a post-norm stack moves the output, up to a factor that does not
/// depend on depth: K · β^beta · (α / branch multiplier)^alpha.
struct Reach {
  double beta = 0;
  double alpha = 0;
};

/// A tensor's effect on the output is β^n/α, where n counts the small matrices that multiply it.
/// SGD's step is proportional to that effect, Adam's to 1, and LAMB's to the tensor's own size; a
/// bias starts at 0, and so takes Adam's step under LAMB too.
inline Reach reach(Group group, Optimizer optimizer) {
  if (group == Group::norm) return {};
  const double n = group == Group::query_key ? 2 : group == Group::last_bias ? 0 : 1;
  if (optimizer == Optimizer::sgd) return {.beta = 2 * n, .alpha = -2};
  const bool step_is_beta = optimizer == Optimizer::lamb && group == Group::matrices;
  return {.beta = step_is_beta ? 2 : n, .alpha = -1};
}

/// Whether a base depth can scale the scheme's learning rates, which needs the reach above.
inline bool takes_base_depth(const Scheme& scheme) {
  return scheme.placement == Placement::post && !scheme.inner_norm;
}

/// The weights of a branch whose inner norm cancels one β.
inline Reach reach_past_inner_norm(Optimizer optimizer) {
  if (optimizer == Optimizer::lamb) return {.beta = 1, .alpha = -1};
  return reach(Group::last_bias, optimizer);
}

}  // namespace deepnorm
