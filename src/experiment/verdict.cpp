#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "experiment/ladder.hpp"
#include "experiment/statistics.hpp"
#include "formats/depths.hpp"
#include "theory/coverage.hpp"

namespace deepnorm {
namespace {

/// Over a shorter span of depths, a slope at the threshold changes the rate by under a quarter.
constexpr std::int64_t least_span = 8;
/// At this slope the update halves over the default ladder.
constexpr double vanishing_slope = -0.25;
/// Limits on a real step's rms(ΔF). The first is about 100 of float32's roundings. The output is
/// normalized, so no step moves it by much more than 1, and it stops being linear well before.
constexpr double drowned_below = 1e-5;
constexpr double saturated_above = 0.3;

/// The trials that enter the fit.
struct FitSample {
  std::vector<double> log_sublayers;
  std::vector<double> log_rates;
  std::int64_t shallowest = max_layers;
  std::int64_t deepest = 0;
  double least_rate = HUGE_VAL;
  double greatest_rate = 0;

  void add(const Point& point, double rate) {
    log_sublayers.push_back(std::log(static_cast<double>(point.model.sublayers())));
    log_rates.push_back(std::log(rate));
    shallowest = std::min(shallowest, point.model.depth());
    deepest = std::max(deepest, point.model.depth());
    least_rate = std::min(least_rate, rate);
    greatest_rate = std::max(greatest_rate, rate);
  }
};

std::string drowning_of(const FitSample& sample, std::optional<double> learning_rate,
                        Precision precision) {
  if (!learning_rate || precision != Precision::float32) return {};
  const double move = sample.least_rate * *learning_rate;
  if (move >= drowned_below) return {};
  return fmt::format(
      "A step moved the output by {:.2g}, which drowns in float32's rounding. Raise --lr, "
      "leave it out, or use --precision float64.",
      move);
}

std::string saturation_of(const FitSample& sample, std::optional<double> learning_rate) {
  const double move = sample.greatest_rate * learning_rate.value_or(0);
  if (move <= saturated_above) return {};
  return fmt::format(
      "A step moved the normalized output by {:.2g}, so it is saturated and the rate reads too "
      "low. Lower --lr, or leave it out.",
      move);
}

/// A rate that falls and then rises has a flat line through it, and the deep end is what matters.
std::string late_growth_of(const std::vector<Point>& points, const FitSample& whole) {
  FitSample deep;
  for (const Point& point : points) {
    const std::int64_t depth = point.model.depth();
    if (!point.in_fit || depth * depth < whole.shallowest * whole.deepest) continue;
    for (const auto& trial : point.trials) deep.add(point, trial.value().rate);
  }
  if (deep.shallowest == deep.deepest) return {};
  const std::optional<LineFit> fit = fit_line(deep.log_sublayers, deep.log_rates);
  if (!fit || fit->interval.low <= slope_threshold) return {};
  return fmt::format(
      "The whole ladder is flat, but from {} to {} layers the slope is {:+.2f}. Add deeper "
      "--depths.",
      deep.shallowest, deep.deepest, fit->slope);
}

/// The multipliers are not trained, so only far larger weights can make up for them.
std::string muting_of(const Series& series) {
  for (const Point& point : series.points) {
    const Constants constants = derive(point.model, series.recipe);
    for (const Side side : point.model.sides()) {
      double share = 0;
      for (const Run& run : constants[side].runs) {
        const double by_layer =
            std::pow(static_cast<double>(constants[side].layers),
                     run.layer_number_powers.branch - run.layer_number_powers.alpha);
        share += static_cast<double>(run.sublayers) * run.branch_multiplier / run.alpha *
                 std::max(1.0, by_layer);
      }
      if (share >= muted_below) continue;
      return muting_text(fmt::format("{}'s branches", name_of(side)), point.model, share) +
             ". Lower alpha, or raise the branch multiplier.";
    }
  }
  return {};
}

std::string remark_on_base(const Series& series) {
  if (!divides_by_base(series.recipe)) return {};
  const std::int64_t base = series.recipe.base->depth();
  const auto is_below = [&](const Point& point) {
    return point.in_fit && point.model.depth() < base;
  };
  if (std::none_of(series.points.begin(), series.points.end(), is_below)) return {};
  return fmt::format(
      "The fit includes depths below the base, where the branches are larger than Pre-LN's. For "
      "the growth from the base on, give --depths {},{},{},{}.",
      base, 2 * base, 4 * base, least_span * base);
}

}  // namespace

std::string collapse_text(std::string_view tokens, const Model& model, double similarity) {
  return fmt::format(
      "The {} have collapsed at {}: their similarity is {:.3f}. The lower layers' gradients vanish "
      "in such a stack, so its rate says little.",
      tokens, layers_text(model), similarity);
}

std::string muting_text(std::string_view branches, const Model& model, double share) {
  return fmt::format(
      "At {}, the {} together can add only {:.2g} of the residual stream, so it may not learn",
      layers_text(model), branches, share);
}

std::string collapse_of(const std::vector<Point>& points) {
  for (const Point& point : points) {
    for (const Side side : point.model.sides()) {
      const double similarity = point.token_similarity(side).value_or(0);
      if (similarity <= collapse_threshold) continue;
      return collapse_text(fmt::format("{}'s tokens", name_of(side)), point.model, similarity) +
             " Try train.";
    }
  }
  return {};
}

std::string doubt_about_step(const std::vector<Point>& points, std::optional<double> learning_rate,
                             Precision precision) {
  FitSample sample;
  for (const Point& point : points) {
    for (const auto& trial : point.trials) sample.add(point, trial.value().rate);
  }
  const std::string drowning = drowning_of(sample, learning_rate, precision);
  return drowning.empty() ? saturation_of(sample, learning_rate) : drowning;
}

Judgement judge(const std::vector<Point>& points, std::optional<double> learning_rate,
                Precision precision) {
  FitSample sample;
  for (const Point& point : points) {
    for (const auto& trial : point.trials) {
      if (!std::isfinite(trial.value().rate)) {
        return {.verdict = Verdict::grows,
                .note = fmt::format("A rate is not finite at {}.{}", layers_text(point.model),
                                    learning_rate ? " Lower --lr, or leave it out." : "")};
      }
      if (point.in_fit) sample.add(point, trial->rate);
    }
  }
  Judgement judgement{.note = drowning_of(sample, learning_rate, precision)};
  if (judgement.note.empty() && sample.least_rate == 0) {
    judgement.note =
        "A rate is 0, so there is no slope. Use a larger --width, gains above 0, or --precision "
        "float64.";
  } else if (judgement.note.empty() && sample.deepest < least_span * sample.shallowest) {
    judgement.note =
        fmt::format("The ladder spans less than {}x. Add --depths up to {} or more.", least_span,
                    least_span * std::min(sample.shallowest, max_layers / least_span));
  }
  const std::optional<LineFit> fit =
      sample.least_rate > 0 ? fit_line(sample.log_sublayers, sample.log_rates) : std::nullopt;
  if (!fit) return judgement;
  judgement.slope = fit->slope;
  judgement.slope_interval = fit->interval;
  if (!judgement.note.empty()) return judgement;

  const std::string saturation = saturation_of(sample, learning_rate);
  if (fit->interval.low > slope_threshold) {
    judgement.verdict = Verdict::grows;
  } else if (fit->interval.high >= slope_threshold) {
    judgement.note = fmt::format(
        "The slope's interval holds the threshold, {}. More --trials, or a wider span of --depths, "
        "would settle it.",
        slope_threshold);
  } else if (!saturation.empty()) {
    judgement.note = saturation;
  } else if (const std::string growth = late_growth_of(points, sample); !growth.empty()) {
    judgement.note = growth;
  } else {
    judgement.verdict = Verdict::bounded;
    if (fit->slope < vanishing_slope) {
      judgement.note = "The update vanishes with depth, so a deep stack may barely train.";
    }
  }
  return judgement;
}

void judge_all(ProbeResult& result) {
  if (!result.is_verification || result.partial || result.shard) return;
  for (Series& series : result.series) {
    Judgement judgement = judge(series.points, result.settings.learning_rate, result.precision);
    std::string doubt = collapse_of(series.points);
    if (doubt.empty()) doubt = muting_of(series);
    // Shards of the first release, and batches of one token, have no similarity.
    const Point& deepest = series.points.back();
    if (!deepest.token_similarity() &&
        !doubt_about_reach(deepest.model, series.recipe, result.settings.simulation.optimizer)
             .empty()) {
      doubt =
          "Token similarity was not measured, and the theory does not rule out a collapse. Run it "
          "again, with two tokens or more.";
    }
    cast_doubt(judgement, doubt);
    if (const std::string remark = remark_on_base(series);
        !remark.empty() && doubt.empty() && judgement.verdict != Verdict::bounded) {
      judgement.note = remark + (judgement.note.empty() ? "" : " " + judgement.note);
    }
    series.judgement = judgement;
  }
}

}  // namespace deepnorm
