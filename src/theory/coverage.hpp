#pragma once

#include "deepnorm/constants.hpp"

namespace deepnorm {

/// The one place that reads the short forms of a Scheme's or a StackConstants' sites.
template <class Holder>
NormSites sites_of(const Holder& holder) {
  NormSites sites = holder.norm_sites.value_or(
      holder.placement == Placement::post ? NormSites{.sum = true} : NormSites{.input = true});
  sites.inner = sites.inner || holder.inner_norm;
  return sites;
}

/// Does the paper's bound cover this sublayer? It needs LN(α·x + f(x)) and no other norm, since a
/// norm inside or around a branch cancels β. A convolution branch has one of its own.
inline bool bound_covers(const NormSites& sites, bool has_convolution) {
  return sites == NormSites{.sum = true} && !has_convolution;
}

/// The same of a scheme's every sublayer, whatever its branches. The reach needs no more.
inline bool bound_covers(const Scheme& scheme) {
  return bound_covers(scheme.sites(), false) && scheme.lower_runs.empty() &&
         scheme.input == Rule{} && scheme.alpha.layer_number_power == 0 &&
         scheme.branch.layer_number_power == 0;
}

/// Whether a base depth stands in the scheme's own rules, as K/K₀, as in CompleteP and Depth-µP.
inline bool has_relative_depth(const Scheme& scheme) {
  return !scheme.sites().sum && scheme.learning_rate != Scheme{}.learning_rate;
}
/// A base depth either stands in the scheme's rules as K/K₀, or scales the learning rates.
inline bool divides_by_base(const Recipe& r) { return r.base && has_relative_depth(r.scheme); }
inline bool holds_reach(const Recipe& r) { return r.base && !has_relative_depth(r.scheme); }
inline bool takes_base_depth(const Scheme& scheme) {
  return bound_covers(scheme) || has_relative_depth(scheme);
}

inline bool has_gains_by_layer(const StackConstants& constants) {
  return constants.layer_power != 0 || constants.gain_layer_power != PerRole<double>{};
}

/// Whether one α, one branch multiplier and one set of gains say all that there is.
inline bool has_like_sublayers(const StackConstants& constants) {
  return constants.lower_runs.empty() && constants.input_multiplier == 1 &&
         constants.layer_powers == LayerPowers{} && !has_gains_by_layer(constants);
}

/// Whether it covers a whole stack, whose sublayers must also be alike to share one bound.
inline bool bound_covers(const Stack& stack, const StackConstants& constants) {
  return bound_covers(sites_of(constants), stack.count(Branch::convolution) > 0) &&
         has_like_sublayers(constants);
}

/// Why the table of reach, and so a base depth's multipliers, may not hold for this model or for
/// its base; empty if it does.
std::string doubt_about_reach(const Model& model, const Recipe& recipe, Optimizer optimizer);
/// That as a warning, if the recipe has a base depth.
std::vector<std::string> doubts_about_multipliers(const Model& model, const Recipe& recipe);

}  // namespace deepnorm
