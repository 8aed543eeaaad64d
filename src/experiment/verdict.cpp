#include "experiment/verdict.hpp"

#include <cmath>
#include <set>
#include <span>

#include "deepnorm/growth.hpp"
#include "experiment/ladder.hpp"
#include "experiment/simulation.hpp"
#include "experiment/statistics.hpp"
#include "experiment/step_probe.hpp"
#include "support/names.hpp"
#include "theory/coverage.hpp"
#include "theory/roles.hpp"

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
/// The most that an estimate may differ from what its widest run gives. A power that is off by a
/// half, the least step between two of the theory's, gives 1.26.
constexpr double power_fits_within = 1.2;

/// The trials that enter a fit.
struct FitSample {
  std::vector<double> log_sizes;
  std::vector<double> log_rates;
  std::vector<double> corrections;
  /// Points are added from the smallest.
  const Point* first = nullptr;
  const Point* last = nullptr;
  double least_rate = HUGE_VAL;
  double greatest_rate = 0;

  void add(const Point& point, double rate, double correction) {
    corrections.push_back(std::isfinite(correction) ? correction : 0);
    log_sizes.push_back(std::log(point.size()));
    log_rates.push_back(std::log(rate));
    least_rate = std::min(least_rate, rate);
    greatest_rate = std::max(greatest_rate, rate);
    if (first == nullptr) first = &point;
    last = &point;
  }

  void add(const Point& point) {
    for (const auto& trial : point.trials) add(point, trial.value().rate, trial->width_correction);
  }

  [[nodiscard]] std::optional<LineFit> fit() const {
    std::optional<LineFit> line = least_rate > 0 ? fit_line(log_sizes, log_rates) : std::nullopt;
    if (line)
      line->interval = widened(line->interval, fit_line(log_sizes, corrections).value().slope);
    return line;
  }

  [[nodiscard]] bool spans_enough() const {
    if (first == nullptr) return false;
    return extent(*last) >= least_span * extent(*first) ||
           (last->width >= least_width_span * first->width &&
            extent(*last) >= least_width_span * extent(*first) && first->width > 0);
  }

  [[nodiscard]] bool is_in_upper_half(const Point& point) const {
    return extent(point) * extent(point) >= extent(*first) * extent(*last);
  }

  /// As a point's size, but in layers, which the user chose.
  static double extent(const Point& point) {
    return static_cast<double>(point.model.depth() * std::max<std::int64_t>(point.width, 1));
  }
};

bool voids_slopes(const std::vector<LadderDoubt>& doubts) {
  return has_doubt(doubts, DoubtKind::drowned) || has_doubt(doubts, DoubtKind::no_power);
}

Verdict verdict_on(const Interval& slope) {
  if (slope.low > slope_threshold) return Verdict::grows;
  return slope.high < slope_threshold ? Verdict::bounded : Verdict::inconclusive;
}

/// The trials in which a kind moved the output, at points of size `least` or more.
FitSample sample_of_kind(const Ladder& ladder, const std::string& name, double least = 0) {
  FitSample sample;
  for (const Rung& rung : ladder.rungs) {
    if (!rung.point.in_fit || rung.point.size() < least || !rung.kinds.contains(name)) continue;
    const double correction = mean(width_corrections(rung.point));
    for (const double rate : rung.kinds.at(name)) {
      if (rate > 0) sample.add(rung.point, rate, correction);
    }
  }
  return sample;
}

double reach_at(const Rung& rung, const std::string& name) {
  if (!rung.kinds.contains(name)) return std::nan("");
  std::vector<double> logs = rung.kinds.at(name);
  for (double& each : logs) each = std::log(each);
  return std::exp(mean(logs));
}

/// Whether a kind that grows would lift a flat total in a larger model. In outside rates, it must
/// still grow in the ladder's upper half, and fast enough to add more over one more such ladder
/// than the threshold allows the total.
bool would_lift_total(const Ladder& ladder, const std::string& name, const FitSample& whole) {
  if (ladder.levels_off.contains(name)) return !ladder.levels_off.at(name);
  // The upper half starts at or below the middle, so that it always has two points.
  const Rung* middle = nullptr;
  const Rung* top = nullptr;
  for (const Rung& rung : ladder.rungs) {
    if (std::pow(rung.point.size(), 2) <= whole.first->size() * whole.last->size()) middle = &rung;
    if (&rung.point == whole.last) top = &rung;
  }
  if (middle == nullptr || top == nullptr) return false;
  const std::optional<LineFit> late = sample_of_kind(ladder, name, middle->point.size()).fit();
  if (!late || verdict_on(late->interval) != Verdict::grows) return false;
  const double span = whole.last->size() / whole.first->size();
  // The embeddings and the head, whose names hold no number, can hide all of the layers.
  double in_layers = 0;
  for (const auto& [other, rates] : top->kinds)
    in_layers += other.find('*') == std::string::npos ? 0 : reach_at(*top, other);
  const double total = in_layers > 0 ? std::min(in_layers, top->point.rate()) : top->point.rate();
  return reach_at(*top, name) * (std::pow(span, late->slope) - 1) >
         total * (std::pow(span, slope_threshold) - 1);
}

/// The steepest kind that a flat total hides.
std::optional<LadderDoubt> hidden_growth(const Ladder& ladder, const Judgement& flat) {
  std::optional<LadderDoubt> found;
  for (const KindReach& kind : kinds_of(ladder, flat)) {
    if (kind.verdict == Verdict::grows && (!found || kind.slope > found->value))
      found = {.kind = DoubtKind::growing_kind, .value = *kind.slope, .tensors = kind.name};
  }
  return found;
}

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
  const std::vector<double> corrections = width_corrections(rung.point);
  const double correction = mean(corrections);
  const Interval range =
      corrections.size() > 1 ? interval_of_mean(corrections) : Interval{correction, correction};
  add_if(!std::isfinite(correction) ||
             (std::abs(correction) > std::log(power_fits_within) && range.low * range.high > 0),
         DoubtKind::no_power, correction);
  add_if(sample.least_rate == 0, DoubtKind::unmoved);
  const double moved = rung.moved_share.value_or(1);
  add_if(moved <= least_moved_share, DoubtKind::partly_moved, moved);
  add_if(rung.gradient_is_cut, DoubtKind::gradient_cut);
  add_if(rung.has_unregistered_weights, DoubtKind::unregistered_weights);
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
    if (rung.point.in_fit && whole.is_in_upper_half(rung.point)) deep.add(rung.point);
  }
  if (const std::optional<LineFit> fit = deep.fit(); fit && fit->interval.low > slope_threshold)
    doubts.push_back({.kind = DoubtKind::late_growth,
                      .value = fit->slope,
                      .depths = {deep.first->model.depth(), deep.last->model.depth()}});
}

/// A pre-norm scheme's update rises for some way above its base.
bool may_be_levelling(const Ladder& ladder) {
  const std::vector<Rung>& rungs = ladder.rungs;
  if (!ladder.theory_predicts_level || rungs.size() < 3 ||
      rungs.front().point.width != rungs.back().point.width)
    return false;
  FitSample end;
  for (const Rung& rung : std::span(rungs).last(2)) end.add(rung.point);
  const std::optional<LineFit> fit = end.fit();
  return fit && verdict_on(fit->interval) != Verdict::grows;
}

LadderDoubt ladder_from(DoubtKind kind, std::int64_t depth) {
  return {.kind = kind, .depths = {depth, least_span * std::min(depth, max_layers / least_span)}};
}

std::vector<LadderDoubt> gravest_first(std::vector<LadderDoubt> doubts) {
  std::ranges::stable_sort(doubts, {}, &LadderDoubt::kind);
  const auto is_repeat = [](const auto& a, const auto& b) { return a.kind == b.kind; };
  doubts.erase(std::unique(doubts.begin(), doubts.end(), is_repeat), doubts.end());
  return doubts;
}

}  // namespace

std::map<Group, double> predicted_slopes(const Simulation& simulation, const Recipe& recipe,
                                         const std::vector<Point>& points) {
  const Point& first = points.front();
  const Point& last = points.back();
  // The width's part of the ladder's span.
  const double in_width =
      first.width == last.width
          ? 0
          : std::log(static_cast<double>(last.width) / static_cast<double>(first.width)) /
                std::log(last.size() / first.size());
  const bool is_in_width_alone = in_width > 0 && first.model == last.model;
  const Growth growth = predict_growth(last.model, recipe, simulation.optimizer);
  std::map<Group, double> slopes;
  if (!growth.slope && !is_in_width_alone) return slopes;
  for (const Group group :
       moving_groups(network_of(simulation, last.model, recipe), simulation.trained)) {
    const bool has_matrices = holds_matrices(group) || (group == Group::last_bias &&
                                                        last.model.count(Branch::convolution) > 0);
    slopes[group] = (is_in_width_alone ? 0 : (1 - in_width) * growth.of_group[group]) +
                    in_width * predict_width_growth(recipe, simulation.optimizer, has_matrices);
  }
  return slopes;
}

Ladder simulated_ladder(const ProbeResult& result, const Recipe& recipe,
                        const std::vector<Point>& points) {
  Ladder ladder{.learning_rate = result.settings.learning_rate, .precision = result.precision};
  for (const Point& point : points) {
    const Constants constants = derive(point.model, recipe);
    Rung& rung = ladder.rungs.emplace_back(Rung{point});
    for (const Side side : point.model.sides())
      rung.stacks.push_back({side, point.token_similarity(side), branch_share(constants[side])});
    for (const auto& trial : point.trials) {
      for (const Group group : every<Group>()) {
        const double reach = trial.value().reach[group];
        if (!std::isnan(reach)) rung.kinds[name_of(group)].push_back(reach);
      }
    }
  }
  for (const Group group : every<Group>()) ladder.levels_off[name_of(group)] = false;
  const std::map<Group, double> slopes =
      predicted_slopes(result.settings.simulation, recipe, points);
  ladder.theory_predicts_level = !slopes.empty();
  for (const auto& [group, slope] : slopes) {
    ladder.levels_off[name_of(group)] = slope <= 0;
    ladder.theory_predicts_level = ladder.theory_predicts_level && slope <= 0;
  }
  ladder.theory_rules_out_collapse =
      doubt_about_reach(points.back().model, recipe, result.settings.simulation.optimizer).empty();
  if (recipe.base && !points.front().in_fit)
    ladder.base_depth = depth_of_base(result.settings.simulation.model, *recipe.base);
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
          .verdict = rung.point.is_estimated() ? Verdict::inconclusive : Verdict::grows,
          .doubts = {{DoubtKind::not_finite, ladder.learning_rate.value_or(0), rung.point.model}}};
    }
    doubt_rung(rung, ladder, rung.point.in_fit, doubts);
    if (rung.point.in_fit) sample.add(rung.point);
  }
  const Point& smallest = sample.first != nullptr ? *sample.first : ladder.rungs.front().point;
  if (!sample.spans_enough() && ladder.base_depth) {
    doubts.push_back(ladder_from(DoubtKind::below_base, *ladder.base_depth));
  } else if (!sample.spans_enough()) {
    doubts.push_back(smallest.width == ladder.rungs.back().point.width
                         ? ladder_from(DoubtKind::short_span, smallest.model.depth())
                         : LadderDoubt{DoubtKind::narrow_span});
  }
  // Shards of the first release, batches of one token and some outside rates have no similarity.
  const Rung& top = ladder.rungs.back();
  if ((!top.point.token_similarity() || top.lacks_encoder_similarity) &&
      !ladder.theory_rules_out_collapse)
    doubts.push_back({DoubtKind::no_similarity});

  Judgement judgement;
  const std::optional<LineFit> fit = sample.fit();
  if (fit) {
    judgement.slope = fit->slope;
    judgement.slope_interval = fit->interval;
  }
  if (fit && !voids_slopes(doubts) && sample.spans_enough()) {
    if (verdict_on(fit->interval) == Verdict::grows && may_be_levelling(ladder)) {
      doubts.push_back(ladder_from(DoubtKind::levelling, top.point.model.depth() / 2));
      doubts.back().value = fit->slope;
    } else if (verdict_on(fit->interval) == Verdict::grows) {
      // The other doubts could only have hidden growth.
      judgement.verdict = Verdict::grows;
      doubts.clear();
    } else if (verdict_on(fit->interval) == Verdict::inconclusive) {
      doubts.push_back({DoubtKind::undecided});
    } else {
      doubt_deep_end(ladder, sample, doubts);
      if (!ladder.may_vanish && fit->interval.high < vanishing_slope)
        doubts.push_back({DoubtKind::vanishing});
      if (doubts.empty()) judgement.verdict = Verdict::bounded;
    }
  }
  if (const auto hidden =
          judgement.verdict == Verdict::bounded ? hidden_growth(ladder, judgement) : std::nullopt) {
    judgement.verdict = Verdict::grows;
    doubts.push_back(*hidden);
  } else if (judgement.verdict == Verdict::bounded && judgement.slope < vanishing_slope) {
    doubts.push_back({DoubtKind::vanishing});
  }
  judgement.doubts = gravest_first(doubts);
  return judgement;
}

std::vector<KindReach> kinds_of(const Ladder& ladder, const std::optional<Judgement>& judgement) {
  std::set<std::string> names;
  for (const Rung& rung : ladder.rungs) {
    for (const auto& [name, rates] : rung.kinds) names.insert(name);
  }
  const bool is_flat = judgement && judgement->slope_interval &&
                       verdict_on(*judgement->slope_interval) == Verdict::bounded;
  std::vector<KindReach> kinds;
  for (const std::string& name : names) {
    KindReach& kind = kinds.emplace_back(KindReach{name});
    std::vector<double> fitted;
    for (const Rung& rung : ladder.rungs) {
      kind.reach.push_back(reach_at(rung, name));
      if (rung.point.in_fit) fitted.push_back(kind.reach.back());
    }
    if (fitted.size() > 1 && fitted.front() > 0 && fitted.back() > 0)
      kind.lr_multiplier = fitted.front() / fitted.back();
    if (judgement) kind.verdict = Verdict::inconclusive;
    const FitSample sample = sample_of_kind(ladder, name);
    const std::optional<LineFit> fit = sample.fit();
    if (!fit) continue;
    kind.slope = fit->slope;
    kind.slope_interval = fit->interval;
    if (!judgement || !sample.spans_enough() || voids_slopes(judgement->doubts)) continue;
    const Verdict own = verdict_on(fit->interval);
    // A collapse flattens any kind.
    if (own == Verdict::bounded &&
        ladder.rungs.back().point.token_similarity() > collapse_threshold)
      continue;
    if (own != Verdict::grows || !is_flat || would_lift_total(ladder, name, sample))
      kind.verdict = own;
  }
  return kinds;
}

void judge_all(ProbeResult& result) {
  if (result.partial || result.shard) return;
  for (Series& series : result.series) {
    const Ladder ladder = simulated_ladder(result, series.recipe, series.points);
    if (result.is_verification) series.judgement = judge(ladder);
    series.kinds = kinds_of(ladder, series.judgement);
  }
}

}  // namespace deepnorm
