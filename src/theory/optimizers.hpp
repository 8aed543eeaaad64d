#pragma once

#include "deepnorm/scheme.hpp"
#include "support/names.hpp"
#include "support/text.hpp"

namespace deepnorm {

/// All that the theory needs to know of an optimizer: the size of a tensor's step goes as
/// gradient^gradient_power · weight^weight_power. model/optimizer.cpp has the arithmetic.
struct OptimizerRow {
  const char* names;
  const char* title;
  double gradient_power;
  double weight_power;
  bool has_epsilon;
};

constexpr OptimizerRow row_of(Optimizer optimizer) {
  switch (optimizer) {
    case Optimizer::sgd: return {"sgd", "SGD", 1, 0, false};
    case Optimizer::adam: return {"adam|adamw", "Adam", 0, 0, true};
    case Optimizer::lamb: return {"lamb", "LAMB", 0, 1, true};
    case Optimizer::muon: return {"muon", "Muon", 0, 0, true};
  }
  return {};
}

inline constexpr std::size_t optimizer_count = PerOptimizer<int>{}.values.size();
static_assert(row_of(static_cast<Optimizer>(optimizer_count - 1)).names != nullptr &&
                  row_of(static_cast<Optimizer>(optimizer_count)).names == nullptr,
              "PerOptimizer must hold one value for each optimizer");

inline Spellings spellings(Optimizer) {
  Spellings all(optimizer_count);
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = row_of(static_cast<Optimizer>(i)).names;
  return all;
}
inline std::string title_of(Optimizer optimizer) { return row_of(optimizer).title; }

/// By the name of a class, such as FusedAdamW. One that joins Muon to Adam counts as Muon.
inline std::optional<Optimizer> optimizer_in(std::string_view class_name) {
  std::optional<Optimizer> found;
  for (const Optimizer each : every<Optimizer>()) {
    if (fold_name(class_name).find(name_of(each)) != std::string::npos) found = each;
  }
  return found;
}

/// How far a step on one group of a post-norm stack moves the output, up to a factor that does not
/// depend on depth: K · β^beta · (α / branch multiplier)^alpha.
struct Reach {
  double beta = 0;
  double alpha = 0;
};

/// A tensor's effect on the output, and so its gradient, is β^n/α, where n counts the small
/// matrices that multiply it. The reach is that effect times the step.
inline Reach reach(double n, bool has_gain_beta, Optimizer optimizer) {
  const OptimizerRow row = row_of(optimizer);
  return {.beta = n * (1 + row.gradient_power) + (has_gain_beta ? row.weight_power : 0),
          .alpha = -(1 + row.gradient_power)};
}

/// A bias starts at 0, so no optimizer scales its first step by its size.
inline Reach reach(Group group, Optimizer optimizer) {
  if (group == Group::norm) return {};
  const double n = group == Group::query_key ? 2 : group == Group::last_bias ? 0 : 1;
  return reach(n, group == Group::matrices, optimizer);
}

/// The weights of a branch whose inner norm cancels one β.
inline Reach reach_past_inner_norm(Optimizer optimizer) { return reach(0, true, optimizer); }

}  // namespace deepnorm
