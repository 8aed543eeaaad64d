#include "experiment/outside_rates.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "deepnorm/error.hpp"
#include "experiment/ladder.hpp"
#include "experiment/starting_rate.hpp"
#include "experiment/statistics.hpp"
#include "formats/depths.hpp"
#include "support/text.hpp"

namespace deepnorm {
namespace {

/// A finite difference stands for the limit if a larger step gives a rate within this factor.
constexpr double linear_within = 1.25;

/// Null, NaN and infinity are a step that blew up.
double read_rate(const JsonField& field) {
  const bool is_not_finite =
      field.is_null() ||
      (field.is_text() && (fold_name(field.text()) == "nan" || field.text() == "Infinity"));
  if (is_not_finite) return std::numeric_limits<double>::quiet_NaN();
  if (field.number() < 0) field.refuse("a rate of 0 or more");
  return field.number();
}

/// One number, or the mean of one for each trial.
std::optional<double> read_similarity(const JsonField& point, std::string_view key) {
  const std::optional<JsonField> field = point.optional(key);
  if (!field) return std::nullopt;
  std::vector<double> values;
  for (const JsonField& each : field->is_array() ? field->items() : std::vector{*field}) {
    values.push_back(each.number());
    if (std::abs(values.back()) > 1.001) each.refuse("a cosine, from -1 to 1");
  }
  return values.empty() ? std::nullopt : std::optional(mean(values));
}

Point read_point(const JsonField& field, std::int64_t least_trials) {
  Point point{Model::decoder_only(field["layers"].whole(1, max_layers)), {}};
  const std::optional<double> similarity = read_similarity(field, "token_similarity");
  for (const JsonField& rate : field["trials"].items()) {
    Trial trial{read_rate(rate), std::numeric_limits<double>::quiet_NaN()};
    trial.token_similarity[Side::decoder] = similarity.value_or(trial.bound_ratio);
    point.trials.emplace_back(trial);
  }
  if (std::ssize(point.trials) < least_trials || std::ssize(point.trials) > max_trials)
    field["trials"].refuse(fmt::format("a list of {} to {} rates", least_trials, max_trials));
  return point;
}

OutsideRates::Details read_details(const JsonField& field) {
  const auto count = [&](std::string_view key) -> std::optional<std::int64_t> {
    const std::optional<JsonField> given = field.optional(key);
    return given ? std::optional(given->whole(1, max_layers)) : std::nullopt;
  };
  return {{{count("N"), count("M")}},
          count("sublayers"),
          read_similarity(field, "encoder_token_similarity")};
}

std::string doubt_about(const JsonField& field, const Point& point,
                        const OutsideRates::Details& details) {
  const std::string layers = layers_text(point.model);
  const double similarity =
      std::max(point.token_similarity(), details.encoder_token_similarity).value_or(0);
  if (similarity > collapse_threshold) return collapse_text("tokens", point.model, similarity);
  if (const auto share = field.optional("branch_share"); share && share->number() < muted_below) {
    return muting_text("stack's branches", point.model, share->number()) +
           ", and the rate is that of the tensors outside it.";
  }
  if (point.rate() == 0) return fmt::format("At {}, a step did not move the output.", layers);
  // Layer drop leaves out fewer than that.
  if (const auto share = field.optional("moved_share"); share && share->number() <= 0.5) {
    return fmt::format(
        "At {}, the step reached only {:.0f}% of the sublayers. The others are frozen, in no "
        "group, or cut off from the gradient, so the rate is not that of the whole stack.",
        layers, 100 * share->number());
  }
  if (const auto is_cut = field.optional("gradient_is_cut"); is_cut && is_cut->boolean()) {
    return fmt::format(
        "At {}, the gradient is cut off inside the stack, as by detach or no_grad, so the rate is "
        "not that of the whole stack.",
        layers);
  }
  const std::optional<JsonField> larger = field.optional("larger_step_trials");
  if (!larger) return {};
  std::vector<double> logs;
  for (const JsonField& rate : larger->items()) logs.push_back(std::log(read_rate(rate)));
  const double ratio = std::exp(mean(logs)) / point.rate();
  if (logs.empty() || !std::isfinite(point.rate())) return {};
  if (!std::isfinite(ratio)) return fmt::format("At {}, a larger step blew up.", layers);
  if (ratio <= linear_within && ratio >= 1 / linear_within) return {};
  return fmt::format(
      "At {}, a larger step gave {:.2g} times the rate. The output is not smooth in the "
      "weights, or it is noisy, so the rate is not reliable.",
      layers, ratio);
}

/// Only the exact names, since a variant such as RAdam takes quite another first step.
std::optional<Optimizer> tested_optimizer(const std::string& names) {
  const std::map<std::string, Optimizer> known{
      {"adam", Optimizer::adam}, {"adamw", Optimizer::adam},     {"fusedadam", Optimizer::adam},
      {"muon", Optimizer::muon}, {"adam+muon", Optimizer::muon}, {"adamw+muon", Optimizer::muon}};
  const auto found = known.find(fold_name(names));
  return found == known.end() ? std::nullopt : std::optional(found->second);
}

Judgement verdict_on(const OutsideRates& rates) {
  const std::vector<Point>& points = rates.series.points;
  Judgement judgement = judge(points, std::nullopt, Precision::float64);
  // The remedies are the same, but they are no flags here.
  for (std::size_t at = 0; (at = judgement.note.find("--")) != std::string::npos;)
    judgement.note.erase(at, 2);
  cast_doubt(judgement, rates.doubt);
  if (judgement.verdict == Verdict::bounded && !points.back().token_similarity()) {
    judgement.note += fmt::format(
        "{}The deepest point has no token_similarity, so a collapse, which also flattens the rate, "
        "is not ruled out.",
        judgement.note.empty() ? "" : " ");
  }
  return judgement;
}

}  // namespace

OutsideRates read_outside_rates(const JsonField& document, bool with_verdict) {
  const auto text_at = [&](std::string_view key, const std::string& otherwise) {
    const std::optional<JsonField> field = document.optional(key);
    return field ? field->text() : otherwise;
  };
  const JsonField list = document["points"];
  if (!document.repeated_keys().empty()) {
    throw InputError(fmt::format("{} has the key {} twice in one object. Keep one.",
                                 document.place(), in_quotes(*document.repeated_keys().begin())));
  }
  OutsideRates rates{.series = {{.scheme = {.name = text_at("name", "your model")}}, {}},
                     .about = text_at("about", "")};
  rates.optimizer = tested_optimizer(text_at("optimizer", ""));
  std::map<std::int64_t, JsonField> by_depth;
  for (const JsonField& field : list.items()) {
    if (by_depth.emplace(field["layers"].whole(1, max_layers), field).second) continue;
    throw InputError(
        fmt::format("{} is {}, as in an earlier point. Give each depth once, with all its trials.",
                    field["layers"].place(), field["layers"].line()));
  }
  const std::size_t least = with_verdict ? 2 : 1;
  if (by_depth.size() < least || by_depth.size() > max_depths)
    list.refuse(fmt::format("a list of {} to {} points", least, max_depths));
  for (const auto& [layers, field] : by_depth) {
    // A mistyped token_similarity would pass a collapsed stack.
    field.allow_only({"layers", "trials", "token_similarity", "encoder_token_similarity", "N", "M",
                      "sublayers", "branch_share", "moved_share", "gradient_is_cut",
                      "larger_step_trials"});
    rates.series.points.push_back(read_point(field, static_cast<std::int64_t>(least)));
    rates.details.push_back(read_details(field));
    const Point& point = rates.series.points.back();
    const std::string doubt = doubt_about(field, point, rates.details.back());
    if (rates.doubt.empty()) rates.doubt = doubt;
    if (doubt.empty() && point.token_similarity() && rates.optimizer)
      rates.details.back().starting_learning_rate = rate_by_rule(point, *rates.optimizer);
  }
  if (with_verdict) rates.series.judgement = verdict_on(rates);
  return rates;
}

}  // namespace deepnorm
