#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "deepnorm/growth.hpp"
#include "experiment/verdict.hpp"
#include "report/simulator/reports.hpp"
#include "settings/settings.hpp"
#include "support/numbers.hpp"
#include "support/table.hpp"
#include "support/text.hpp"
#include "theory/coverage.hpp"

namespace deepnorm {
namespace {

constexpr const char* update_heading =
    "The update per unit of learning rate, rms(output change) / lr,";

std::string rate_cell(const Point& point) {
  if (!point.complete()) return "-";
  const std::optional<Interval> interval = point.rate_interval();
  return significant(point.rate(), 3) +
         (interval ? fmt::format(" [{}, {}]", significant(interval->low, 3),
                                 significant(interval->high, 3))
                   : "");
}

/// The greatest over the points and their stacks.
std::string similarity_cell(const std::vector<Point>& points) {
  std::optional<double> greatest;
  for (const Point& point : points) {
    for (const Side side : point.model.sides()) {
      if (point.complete()) greatest = std::max(greatest, point.token_similarity(side));
    }
  }
  return greatest ? fmt::format("{:.2f}", std::round(100 * *greatest) / 100 + 0.0) : "-";
}

/// Depth against scheme, three schemes at a time so that the lines stay short.
std::string rates_tables(const ProbeResult& result) {
  constexpr std::size_t abreast = 3;
  const std::vector<Series>& all = result.series;
  const bool has_widths = !result.settings.widths.empty();
  bool has_marks = false;
  std::string text;
  for (std::size_t first = 0; first < all.size(); first += abreast) {
    std::vector<Row> rows{{size_heading(has_widths)}};
    for (const Point& point : all.front().points)
      rows.push_back({size_text(point.model, point.width, has_widths)});
    for (std::size_t i = first; i < std::min(all.size(), first + abreast); ++i) {
      rows.front().push_back(all[i].recipe.scheme.name);
      auto row = rows.begin();
      for (const Point& point : all[i].points) {
        const bool is_marked = result.is_verification && !point.in_fit;
        has_marks = has_marks || is_marked;
        (++row)->push_back(rate_cell(point) + (is_marked ? " *" : ""));
      }
    }
    text += '\n' + table_text(rows, "rl");
  }
  return text + (has_marks ? "  * Below the ladder's start, and so not in the fit.\n" : "");
}

/// For measure. Each share is the least and the greatest over the depths.
std::string signs_table(const ProbeResult& result) {
  std::vector<Row> rows{{"scheme", "token similarity"}};
  for (const Series& series : result.series) {
    Row& row = rows.emplace_back(Row{series.recipe.scheme.name, similarity_cell(series.points)});
    std::vector<double> ratios;
    for (const Point& point : series.points) {
      if (point.bound_ratio()) ratios.push_back(*point.bound_ratio());
    }
    if (ratios.empty()) continue;
    const auto [least, greatest] = std::minmax_element(ratios.begin(), ratios.end());
    const std::string low = significant(*least, 2);
    const std::string high = significant(*greatest, 2);
    row.push_back(low);
    if (low != high) row.back() += " to " + high;
    rows.front().resize(row.size(), "update / the paper's limit");
  }
  return '\n' + table_text(rows, "l");
}

/// Of a Judgement or a KindReach.
std::string slope_cell(const auto& j) {
  if (!j.slope) return "-";
  return fmt::format("{:+.2f} [{:+.2f}, {:+.2f}]", *j.slope, j.slope_interval->low,
                     j.slope_interval->high);
}

std::string verdict_cell(Verdict verdict) {
  const EnumMap<Verdict, Tone, 3> tones{{Tone::good, Tone::bad, Tone::unsure}};
  return toned(name_of(verdict), tones[verdict]);
}

/// The first line of a verification, and any reasons for it.
std::string answer_line(const Series& series, const std::string& note) {
  const Verdict verdict = series.judgement.value().verdict;
  return wrapped(verdict_cell(verdict) + ": " +
                     verdict_text(series.recipe.scheme.name, verdict, series.points),
                 2) +
         (note.empty() ? "" : wrapped("  " + note, 2));
}

std::string kinds_table(const Series& series) {
  if (series.kinds.empty()) return {};
  std::vector<Row> rows{{"kind", "update", "slope", "lr multiplier", "verdict"}};
  const auto cell = [](double value) { return value >= 0 ? significant(value, 3) : "-"; };
  for (const KindReach& kind : series.kinds) {
    rows.push_back({printable(kind.name), cell(kind.reach.back()), slope_cell(kind),
                    cell(kind.lr_multiplier.value_or(-1)),
                    kind.verdict ? verdict_cell(*kind.verdict) : "-"});
  }
  return '\n' +
         wrapped(fmt::format(
             "In {}, the largest model's update when only one kind of tensor steps, and "
             "the multiplier that would make it the smallest model's:",
             printable(series.recipe.scheme.name))) +
         '\n' + table_text(rows, "lrlrl");
}

std::string verdict_table(const ProbeResult& result) {
  std::vector<Row> rows{{"scheme", "slope", "predicted", "token similarity", "verdict"}};
  std::string notes;
  for (const Series& series : result.series) {
    const Judgement& j = series.judgement.value();
    const std::optional<double> predicted = predicted_slope(result, series);
    rows.push_back({series.recipe.scheme.name, slope_cell(j),
                    predicted ? fmt::format("{:.3g}", *predicted) : "-",
                    similarity_cell(series.points), verdict_cell(j.verdict)});
    if (!j.doubts.empty() && &series != &result.series.front())
      notes +=
          wrapped(series.recipe.scheme.name + ": " + note_text(j.doubts, RateSource::simulator), 2);
  }
  return fmt::format(
      "\nThe update goes as ({})^slope. A slope under {} is level, and gets the verdict "
      "bounded:\n\n{}{}",
      axis_text(result.series.front().points), slope_threshold, table_text(rows, "l"),
      notes.empty() ? "" : '\n' + notes);
}

std::string remedy_for_growth(const ProbeResult& result) {
  const Simulation& s = result.settings.simulation;
  const Recipe& recipe = s.recipes.front();
  const std::vector<Point>& points = result.series.front().points;
  if (takes_own_rule(recipe)) return {};
  const bool widens = points.front().width != points.back().width;
  const bool deepens = points.front().model != points.back().model;
  if (widens && !recipe.base_width && takes_base_depth(recipe.scheme)) {
    return wrapped(fmt::format(
        "To keep it level, scale the learning rates from a model at which yours works, as with "
        "--base-width {}{}.",
        points.front().width,
        deepens && !recipe.base ? fmt::format(" --base-layers {}", points.front().model.depth())
                                : ""));
  }
  if (!deepens) return {};
  const bool needs_deepnorm = !predict_growth(s.model, recipe, s.optimizer).slope &&
                              recipe.scheme != scheme_named("deepnorm");
  if (!result.series.front().judgement->slope || (recipe.base && !needs_deepnorm)) return {};
  if (has_relative_depth(recipe.scheme)) return {};
  if (!recipe.scheme.norm_sites.sum) {
    return wrapped(
        "To keep it level, use --scheme completep, which keeps a pre-norm stack, or use --scheme "
        "deepnorm, and scale the learning rates with --base-layers L, a depth at which yours "
        "works with DeepNorm.");
  }
  const auto deepnorms = predict_growth(s.model, {}, s.optimizer).slope;
  if (needs_deepnorm && (recipe.base || (deepnorms && (*deepnorms)[s.trained] <= 0))) {
    return "To keep it level, use --scheme deepnorm.\n";
  }
  Model model = s.model;
  Recipe scaled = recipe;
  if (needs_deepnorm) scaled.scheme = scheme_named("deepnorm");
  scaled.base = std::ranges::find_if(points, &Point::in_fit)->model;
  const Script script = (model_settings(model) + recipe_settings(scaled, model, Rates::used))
                            .reproduce("deepnorm-calc");
  return wrapped(fmt::format(
             "To keep it level, {}scale the learning rates with --base-layers L, a depth at which "
             "yours works with the same scheme. This gives the multipliers from {}:",
             needs_deepnorm ? "use --scheme deepnorm, and " : "", layers_text(*scaled.base))) +
         fmt::format("  {}{} --optimizer {}\n", join(script, "\n  "),
                     scaled.base_width ? fmt::format(" --width {}", s.shape.width) : "",
                     name_of(s.optimizer));
}

std::string coverage_text(const Simulation& s) {
  const bool is_papers = s.optimizer == Optimizer::sgd && s.trained == Trained::matrices;
  const char* of_own =
      "The rule own does not bound the first step, so its verdict is no sign that it will train "
      "badly. It relies on a warm-up, and a sweep on your own model judges it. In width it is "
      "level only on Xavier's values, as here, and not on a fixed 0.02. For a bounded first step, "
      "take completep.";
  return fmt::format("This covers only the first step of {}{}.\n", step_text(s),
                     is_papers ? ". For Adam: --optimizer adam --train all" : "") +
         (std::ranges::any_of(s.recipes, takes_own_rule) ? wrapped(of_own) : "") +
         (s.optimizer == Optimizer::muon ? "Muon is scaled here as PyTorch's match_rms_adamw.\n"
                                         : "") +
         (s.narrowed_from ? wrapped(narrowing_text(s)) : "");
}

/// For a run like real training, whose reader may be after a learning rate.
std::string learning_rate_text(const Simulation& s) {
  if (s.trained != Trained::all || s.recipes.front().base || s.recipes.front().base_width)
    return {};
  return wrapped(
      "For a learning rate, sweep a small model, and carry its best one over with --base-width and "
      "--base-layers.");
}

/// measure has no verdict to carry these doubts.
std::string doubts_text(const ProbeResult& result) {
  std::string text;
  for (const Series& series : result.series) {
    for (const LadderDoubt& doubt :
         doubts_about(simulated_ladder(result, series.recipe, series.points)))
      text +=
          wrapped(series.recipe.scheme.name + ": " + doubt_text(doubt, RateSource::simulator), 2);
  }
  return text.empty() ? text : '\n' + text;
}

}  // namespace

std::string outside_text(const OutsideRates& rates, const std::string& note) {
  const Series& series = rates.series;
  const bool has_widths = series.points.front().width > 0;
  std::vector<Row> rows{{size_heading(has_widths), "trials", "update", "token similarity"}};
  for (const Point& point : series.points) {
    rows.push_back({size_text(point.model, point.width, has_widths),
                    std::to_string(point.trials.size()), rate_cell(point),
                    similarity_cell({point})});
  }
  const std::optional<Judgement>& j = series.judgement;
  return fmt::format(
      "{}{}\n{} of one step:\n\n{}{}{}",
      j ? answer_line(series, note)
        : wrapped(printable(series.recipe.scheme.name) + (note.empty() ? "" : ": " + note)),
      rates.about.empty() ? "" : wrapped(printable(rates.about)), update_heading,
      table_text(rows, "rrl"),
      j && j->slope
          ? '\n' + wrapped(fmt::format(
                       "The update goes as ({})^slope, with the slope {}. Under {} is level.",
                       axis_text(series.points), slope_cell(*j), slope_threshold))
          : "",
      kinds_table(series));
}

std::string probe_text(const ProbeResult& result) {
  const ProbeSettings& settings = result.settings;
  const Simulation& simulation = settings.simulation;
  const std::string about = fmt::format("{}; {}, seed {}, {}\n{}\n{}", title_of(simulation.model),
                                        counted(settings.trials, "trial"), simulation.seed,
                                        backend_text(result.backend, result.precision),
                                        shape_text(simulation), particulars_text(simulation));
  const std::string updates =
      '\n' +
      wrapped(
          fmt::format("{} of one step of {} {}{}:", update_heading, title_of(simulation.optimizer),
                      settings.learning_rate ? fmt::format("at lr {:g}", *settings.learning_rate)
                                             : "as lr -> 0",
                      settings.trials > 1 ? ", with 95% intervals" : "")) +
      rates_tables(result);
  if (result.partial) {
    return about + updates +
           "\nPartial: the run was interrupted. Only complete points are shown, with no "
           "verdict.\n";
  }
  const Series& first = result.series.front();
  const std::string estimate = estimate_text(first.points);
  const std::string ending =
      '\n' + coverage_text(simulation) + (estimate.empty() ? "" : wrapped(estimate));
  if (!result.is_verification) {
    return about + updates + signs_table(result) + kinds_table(first) + doubts_text(result) +
           ending + learning_rate_text(simulation);
  }
  const Judgement& j = first.judgement.value();
  return answer_line(first, note_text(j.doubts, RateSource::simulator)) +
         (j.verdict == Verdict::grows ? remedy_for_growth(result) : "") + '\n' + about +
         verdict_table(result) + updates + kinds_table(first) + ending;
}

}  // namespace deepnorm
