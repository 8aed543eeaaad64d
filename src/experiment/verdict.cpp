#include "experiment/verdict.hpp"

#include <cmath>

#include "experiment/statistics.hpp"
#include "theory/coverage.hpp"

namespace deepnorm {
namespace {

using DoubtKind = LadderDoubt::Kind;

/// At this slope the update halves over the default ladder.
constexpr double vanishing_slope = -0.25;
/// Limits on a real step's rms(ΔF). The first is about 100 of float32's roundings. The output is
/// normalized, so no step moves it by much more than 1, and it stops being linear well before.
constexpr double drowned_below = 1e-5;
constexpr double saturated_above = 0.3;
/// Of the branch share, which is 1 in CompleteP and KEEL, and more in the other built-in schemes.
constexpr double muted_below = 0.01;
/// Layer drop leaves out fewer sublayers than this.
constexpr double least_moved_share = 0.5;
/// A finite difference stands for the limit if a larger step gives a rate within this factor.
constexpr double linear_within = 1.25;

/// The trials that enter a fit.
struct FitSample {
  std::vector<double> log_sublayers;
  std::vector<double> log_rates;
  std::int64_t shallowest = max_layers;
  std::int64_t deepest = 0;
  double least_rate = HUGE_VAL;
  double greatest_rate = 0;

  void add(const Point& point) {
    for (const auto& trial : point.trials) {
      const double rate = trial.value().rate;
      log_sublayers.push_back(std::log(static_cast<double>(point.model.sublayers())));
      log_rates.push_back(std::log(rate));
      least_rate = std::min(least_rate, rate);
      greatest_rate = std::max(greatest_rate, rate);
    }
    shallowest = std::min(shallowest, point.model.depth());
    deepest = std::max(deepest, point.model.depth());
  }

  [[nodiscard]] std::optional<LineFit> fit() const {
    return least_rate > 0 && shallowest < deepest ? fit_line(log_sublayers, log_rates)
                                                  : std::nullopt;
  }
};

/// The multipliers are not trained, so only far larger weights can make up for them.
double branch_share(const StackConstants& constants) {
  double share = 0;
  for (const Run& run : constants.runs) {
    const double by_layer =
        std::pow(static_cast<double>(constants.layers),
                 run.layer_number_powers.branch - run.layer_number_powers.alpha);
    share += static_cast<double>(run.sublayers) * run.branch_multiplier / run.alpha *
             std::max(1.0, by_layer);
  }
  return share;
}

/// Faults of the model count at any depth, and those of the measurement only where it is used.
void doubt_rung(const Rung& rung, const Ladder& ladder, bool is_used,
                std::vector<LadderDoubt>& doubts) {
  for (const auto& [side, similarity, share] : rung.stacks) {
    if (similarity && *similarity > collapse_threshold)
      doubts.push_back({DoubtKind::collapsed, *similarity, rung.point.model, side});
    if (share && *share < muted_below)
      doubts.push_back({DoubtKind::muted, *share, rung.point.model, side});
  }
  if (!is_used) return;
  const auto add_if = [&](bool holds, DoubtKind kind, double value = 0) {
    if (holds) doubts.push_back({kind, value, rung.point.model});
  };
  FitSample sample;
  sample.add(rung.point);
  if (ladder.learning_rate) {
    const double least = sample.least_rate * *ladder.learning_rate;
    const double greatest = sample.greatest_rate * *ladder.learning_rate;
    add_if(ladder.precision == Precision::float32 && least < drowned_below, DoubtKind::drowned,
           least);
    add_if(greatest > saturated_above, DoubtKind::saturated, greatest);
  }
  add_if(sample.least_rate == 0, DoubtKind::unmoved);
  const double moved = rung.moved_share.value_or(1);
  add_if(moved <= least_moved_share, DoubtKind::partly_moved, moved);
  add_if(rung.gradient_is_cut, DoubtKind::gradient_cut);
  if (rung.larger_step_rate && sample.least_rate > 0 && std::isfinite(rung.point.rate())) {
    const double ratio = *rung.larger_step_rate / rung.point.rate();
    add_if(!std::isfinite(ratio), DoubtKind::larger_step_blew_up);
    add_if(std::isfinite(ratio) && (ratio > linear_within || ratio < 1 / linear_within),
           DoubtKind::not_smooth, ratio);
  }
}

/// A rate that falls and then rises has a flat line through it, and the deep end is what matters.
void doubt_deep_end(const Ladder& ladder, const FitSample& whole,
                    std::vector<LadderDoubt>& doubts) {
  FitSample deep;
  for (const Rung& rung : ladder.rungs) {
    const std::int64_t depth = rung.point.model.depth();
    if (rung.point.in_fit && depth * depth >= whole.shallowest * whole.deepest)
      deep.add(rung.point);
  }
  if (const std::optional<LineFit> fit = deep.fit(); fit && fit->interval.low > slope_threshold)
    doubts.push_back({.kind = DoubtKind::late_growth,
                      .value = fit->slope,
                      .depths = {deep.shallowest, deep.deepest}});
}

LadderDoubt ladder_from(DoubtKind kind, std::int64_t depth) {
  return {.kind = kind, .depths = {depth, least_span * std::min(depth, max_layers / least_span)}};
}

std::vector<LadderDoubt> gravest_first(std::vector<LadderDoubt> doubts) {
  std::stable_sort(doubts.begin(), doubts.end(),
                   [](const auto& a, const auto& b) { return a.kind < b.kind; });
  const auto is_repeat = [](const auto& a, const auto& b) { return a.kind == b.kind; };
  doubts.erase(std::unique(doubts.begin(), doubts.end(), is_repeat), doubts.end());
  return doubts;
}

}  // namespace

Ladder simulated_ladder(const ProbeResult& result, const Recipe& recipe,
                        const std::vector<Point>& points) {
  Ladder ladder{.learning_rate = result.settings.learning_rate, .precision = result.precision};
  for (const Point& point : points) {
    const Constants constants = derive(point.model, recipe);
    Rung& rung = ladder.rungs.emplace_back(Rung{point});
    for (const Side side : point.model.sides())
      rung.stacks.push_back({side, point.token_similarity(side), branch_share(constants[side])});
  }
  ladder.theory_rules_out_collapse =
      doubt_about_reach(points.back().model, recipe, result.settings.simulation.optimizer).empty();
  if (divides_by_base(recipe)) ladder.base_depth = recipe.base->depth();
  return ladder;
}

std::vector<LadderDoubt> doubts_about(const Ladder& ladder) {
  std::vector<LadderDoubt> doubts;
  for (const Rung& rung : ladder.rungs) doubt_rung(rung, ladder, true, doubts);
  return gravest_first(doubts);
}

Judgement judge(const Ladder& ladder) {
  FitSample sample;
  std::vector<LadderDoubt> doubts;
  for (const Rung& rung : ladder.rungs) {
    for (const auto& trial : rung.point.trials) {
      if (std::isfinite(trial.value().rate)) continue;
      return {
          .verdict = Verdict::grows,
          .doubts = {{DoubtKind::not_finite, ladder.learning_rate.value_or(0), rung.point.model}}};
    }
    doubt_rung(rung, ladder, rung.point.in_fit, doubts);
    if (rung.point.in_fit) sample.add(rung.point);
  }
  if (sample.deepest < least_span * sample.shallowest)
    doubts.push_back(ladder_from(DoubtKind::short_span, sample.shallowest));
  // Shards of the first release, batches of one token and some outside rates have no similarity.
  if (!ladder.rungs.back().point.token_similarity() && !ladder.theory_rules_out_collapse)
    doubts.push_back({DoubtKind::no_similarity});

  Judgement judgement;
  const std::optional<LineFit> fit = sample.fit();
  if (fit) {
    judgement.slope = fit->slope;
    judgement.slope_interval = fit->interval;
  }
  if (fit && !has_doubt(doubts, DoubtKind::drowned) && !has_doubt(doubts, DoubtKind::short_span)) {
    if (fit->interval.low > slope_threshold) {
      // The other doubts could only have hidden growth.
      judgement.verdict = Verdict::grows;
      doubts.clear();
    } else if (fit->interval.high >= slope_threshold) {
      doubts.push_back({DoubtKind::undecided});
    } else {
      doubt_deep_end(ladder, sample, doubts);
      if (doubts.empty()) judgement.verdict = Verdict::bounded;
    }
  }
  if (judgement.verdict == Verdict::bounded) {
    if (judgement.slope < vanishing_slope) doubts.push_back({DoubtKind::vanishing});
  } else if (ladder.base_depth && sample.shallowest < *ladder.base_depth) {
    doubts.push_back(ladder_from(DoubtKind::below_base, *ladder.base_depth));
  }
  judgement.doubts = gravest_first(doubts);
  return judgement;
}

void judge_all(ProbeResult& result) {
  if (!result.is_verification || result.partial || result.shard) return;
  for (Series& series : result.series)
    series.judgement = judge(simulated_ladder(result, series.recipe, series.points));
}

}  // namespace deepnorm
