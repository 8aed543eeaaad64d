#include "experiment/outside_rates.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "deepnorm/error.hpp"
#include "experiment/statistics.hpp"
#include "experiment/verdict.hpp"
#include "support/text.hpp"

namespace deepnorm {
namespace {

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
  for (const JsonField& each : field->one_or_more()) {
    values.push_back(each.number());
    if (std::abs(values.back()) > 1.001) each.refuse("a cosine, from -1 to 1");
  }
  return values.empty() ? std::nullopt : std::optional(mean(values));
}

/// With no trials yet.
Point read_size(const JsonField& field) {
  return {.model = Model::decoder_only(field["layers"].whole(1, max_layers)),
          .trials = {},
          .width = field.whole_at("width", 1, max_ffn).value_or(0)};
}

Point read_point(const JsonField& field, std::int64_t least_trials) {
  Point point = read_size(field);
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
  return {{{field.whole_at("N", 1, max_layers), field.whole_at("M", 1, max_layers)}},
          field.whole_at("sublayers", 1, max_layers),
          read_similarity(field, "encoder_token_similarity"),
          field.whole_at("parameters", 1, std::int64_t{1} << 53)};
}

Rung read_rung(const JsonField& field, const Point& point, const OutsideRates::Details& details) {
  Rung rung{.point = point,
            .stacks = {{.token_similarity =
                            std::max(point.token_similarity(), details.encoder_token_similarity),
                        .branch_share = field.number_at("branch_share")}},
            .moved_share = field.number_at("moved_share"),
            .gradient_is_cut = field.boolean_or("gradient_is_cut", false),
            .lacks_encoder_similarity = details.layers[Side::encoder] &&
                                        details.layers[Side::decoder] &&
                                        !details.encoder_token_similarity};
  if (const auto larger = field.optional("larger_step_trials")) {
    std::vector<double> logs;
    for (const JsonField& rate : larger->items()) logs.push_back(std::log(read_rate(rate)));
    if (!logs.empty()) rung.larger_step_rate = std::exp(mean(logs));
  }
  rung.has_unregistered_weights = field.boolean_or("has_unregistered_weights", false);
  if (const auto kinds = field.optional("kinds")) {
    for (const auto& [name, rates] : kinds->members()) {
      for (const JsonField& rate : rates.items()) rung.kinds[name].push_back(read_rate(rate));
    }
  }
  return rung;
}

}  // namespace

OutsideRates read_outside_rates(const JsonField& document, bool with_verdict) {
  const JsonField list = document["points"];
  if (!document.repeated_keys().empty()) {
    throw InputError(fmt::format("{} has the key {} twice in one object. Keep one.",
                                 document.place(), in_quotes(*document.repeated_keys().begin())));
  }
  OutsideRates rates{.series = {{.scheme = {.name = document.text_or("name", "your model")}}, {}},
                     .about = document.text_or("about", "")};
  std::map<std::pair<double, std::int64_t>, JsonField> by_size;
  const std::vector<JsonField> fields = list.items();
  for (const JsonField& field : fields) {
    const Point point = read_size(field);
    if ((point.width == 0) != (read_size(fields.front()).width == 0))
      throw InputError(list.place() + " has a width in only some points. Give each one its width.");
    if (by_size.emplace(std::pair(point.size(), point.width), field).second) continue;
    throw InputError(fmt::format(
        "{} is {}, as in an earlier point. Give each depth once for a width, with all its trials.",
        field["layers"].place(), field["layers"].line()));
  }
  const std::size_t least = with_verdict ? 2 : 1;
  if (by_size.size() < least || by_size.size() > max_depths)
    list.refuse(fmt::format("a list of {} to {} points", least, max_depths));
  Ladder ladder{.may_vanish = false};
  for (const auto& [size, field] : by_size) {
    // A mistyped token_similarity would pass a collapsed stack.
    field.allow_only({"layers", "trials", "token_similarity", "encoder_token_similarity", "N", "M",
                      "sublayers", "branch_share", "moved_share", "gradient_is_cut",
                      "larger_step_trials", "width", "parameters", "kinds",
                      "has_unregistered_weights"});
    rates.series.points.push_back(read_point(field, static_cast<std::int64_t>(least)));
    rates.details.push_back(read_details(field));
    const Point& point = rates.series.points.back();
    ladder.rungs.push_back(read_rung(field, point, rates.details.back()));
  }
  if (with_verdict) rates.series.judgement = judge(ladder);
  rates.series.kinds = kinds_of(ladder, rates.series.judgement);
  rates.doubts = with_verdict ? rates.series.judgement->doubts : doubts_about(ladder);
  return rates;
}

}  // namespace deepnorm
