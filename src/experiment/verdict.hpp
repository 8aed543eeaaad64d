#pragma once

// The one path from rates to doubts and a verdict, whoever measured them.

#include <algorithm>
#include <map>

#include "deepnorm/probe.hpp"

namespace deepnorm {

/// Over a shorter span of depths, a slope at the threshold changes the rate by under a quarter.
inline constexpr std::int64_t least_span = 8;
/// The least growth that the theory predicts in width is twice that in depth.
inline constexpr std::int64_t least_width_span = 4;

/// A complete point, and all else that is known of it. What is empty was not measured.
struct Rung {
  struct StackSigns {
    /// Empty for rates from outside, which have one entry for all their stacks.
    std::optional<Side> side{};
    std::optional<double> token_similarity{};
    /// K·b/α: what all the branches together can add to the residual stream.
    std::optional<double> branch_share{};
  };
  Point point;
  std::vector<StackSigns> stacks{};
  std::optional<double> moved_share{};
  bool gradient_is_cut = false;
  std::optional<double> larger_step_rate{};
  bool has_unregistered_weights = false;
  bool lacks_encoder_similarity = false;
  /// Each kind's rates, in the trials that measured it.
  std::map<std::string, std::vector<double>> kinds{};
};

struct Ladder {
  /// From the smallest.
  std::vector<Rung> rungs{};
  /// That of a real step.
  std::optional<double> learning_rate{};
  Precision precision = Precision::float64;
  bool theory_rules_out_collapse = false;
  bool theory_predicts_level = false;
  /// Only if the rungs below it are left out of the fit.
  std::optional<std::int64_t> base_depth{};
  /// Whether the theory expects each kind's reach to level off. Empty for rates from outside.
  std::map<std::string, bool> levels_off{};
  /// A scheme may mean its update to vanish. In a model of unknown form, that is a fault's sign.
  bool may_vanish = true;
};

/// The slope that theory gives each group that moves; empty if it does not cover the ladder.
std::map<Group, double> predicted_slopes(const Simulation& simulation, const Recipe& recipe,
                                         const std::vector<Point>& points);

/// For complete points that the simulator measured with this recipe.
Ladder simulated_ladder(const ProbeResult& result, const Recipe& recipe,
                        const std::vector<Point>& points);

/// Why these rates may say little, with or without a verdict. The gravest comes first.
std::vector<LadderDoubt> doubts_about(const Ladder& ladder);

inline bool has_doubt(const std::vector<LadderDoubt>& doubts, LadderDoubt::Kind kind) {
  return std::ranges::count(doubts, kind, &LadderDoubt::kind) > 0;
}

Judgement judge(const Ladder& ladder);
/// With verdicts if the ladder has a judgement.
std::vector<KindReach> kinds_of(const Ladder& ladder, const std::optional<Judgement>& judgement);
/// Gives each series of a whole run its kinds, and in a verification its verdict.
void judge_all(ProbeResult& result);

}  // namespace deepnorm
