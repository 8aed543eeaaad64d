#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "deepnorm/growth.hpp"
#include "experiment/ladder.hpp"
#include "experiment/verdict.hpp"
#include "report/simulator/reports.hpp"
#include "support/numbers.hpp"
#include "support/table.hpp"
#include "support/text.hpp"
#include "theory/coverage.hpp"

namespace deepnorm {
namespace {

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
  std::string text;
  for (std::size_t first = 0; first < all.size(); first += abreast) {
    std::vector<Row> rows{{size_heading(has_widths)}};
    for (const Point& point : all.front().points) {
      const bool is_marked = result.is_verification && !point.in_fit;
      rows.push_back({(is_marked ? "(not in the fit) " : "") +
                      size_text(point.model, point.width, has_widths)});
    }
    for (std::size_t i = first; i < std::min(all.size(), first + abreast); ++i) {
      rows.front().push_back(all[i].recipe.scheme.name);
      const bool shows_ratio = !result.is_verification && all.size() == 1;
      if (shows_ratio) rows.front().insert(rows.front().end(), {"bound ratio", "token similarity"});
      auto row = rows.begin();
      for (const Point& point : all[i].points) {
        (++row)->push_back(rate_cell(point));
        const auto ratio = point.complete() ? point.bound_ratio() : std::nullopt;
        if (shows_ratio)
          row->insert(row->end(), {ratio ? significant(*ratio, 3) : "-", similarity_cell({point})});
      }
    }
    text += '\n' + table_text(rows, "rl");
  }
  return text;
}

/// The least and the greatest over the depths.
std::string ratio_cell(const Series& series) {
  std::vector<double> ratios;
  for (const Point& point : series.points) {
    if (point.complete() && point.bound_ratio()) ratios.push_back(*point.bound_ratio());
  }
  if (ratios.empty()) return "-";
  const auto [least, greatest] = std::minmax_element(ratios.begin(), ratios.end());
  const std::string low = significant(*least, 2);
  const std::string high = significant(*greatest, 2);
  return low == high ? low : low + " to " + high;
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

std::string kinds_table(const Series& series) {
  if (series.kinds.empty()) return {};
  std::vector<Row> rows{{"kind", "last reach", "slope", "lr multiplier", "verdict"}};
  const auto cell = [](double value) { return value >= 0 ? significant(value, 3) : "-"; };
  for (const KindReach& kind : series.kinds) {
    rows.push_back({printable(kind.name), cell(kind.reach.back()), slope_cell(kind),
                    cell(kind.lr_multiplier.value_or(-1)),
                    kind.verdict ? verdict_cell(*kind.verdict) : "-"});
  }
  return '\n' +
         wrapped(fmt::format("In {}, a kind's reach is the rate when only that kind steps. Its "
                             "multiplier would give the largest model the reach of the smallest:",
                             printable(series.recipe.scheme.name))) +
         '\n' + table_text(rows, "lrlrl");
}

std::string verdict_table(const ProbeResult& result) {
  std::vector<Row> rows{
      {"scheme", "slope", "predicted", "bound ratio", "token similarity", "verdict"}};
  std::string notes;
  for (const Series& series : result.series) {
    const Judgement& j = series.judgement.value();
    const std::optional<double> predicted = predicted_slope(result, series);
    rows.push_back({series.recipe.scheme.name, slope_cell(j),
                    predicted ? fmt::format("{:.3g}", *predicted) : "-", ratio_cell(series),
                    similarity_cell(series.points), verdict_cell(j.verdict)});
    if (!j.doubts.empty())
      notes +=
          wrapped(series.recipe.scheme.name + ": " + note_text(j.doubts, RateSource::simulator), 2);
  }
  return fmt::format(
      "\nThe slope of log(rate) against log({}). Under {} counts as bounded, unless the "
      "tokens\nhave collapsed to a similarity over {}:\n\n{}\n{}",
      axis_text(result.series.front().points), slope_threshold, collapse_threshold,
      table_text(rows, "l") + kinds_table(result.series.front()), notes);
}

std::string remedy_for_growth(const ProbeResult& result) {
  const Simulation& s = result.settings.simulation;
  const Recipe& recipe = s.recipes.front();
  const std::vector<Point>& points = result.series.front().points;
  const bool widens = points.front().width != points.back().width;
  const bool deepens = points.front().model != points.back().model;
  if (widens && !recipe.base_width && takes_base_depth(recipe.scheme)) {
    return wrapped(fmt::format(
        "To bound it, scale the learning rates from a model at which yours works, as with "
        "--base-width {}{}.",
        points.front().width,
        deepens && !recipe.base ? fmt::format(" --base-layers {}", points.front().model.depth())
                                : ""));
  }
  if (!deepens) return {};
  const bool needs_deepnorm = !predict_growth(s.model, recipe, s.optimizer).slope &&
                              recipe.scheme != scheme_named("deepnorm");
  if (!result.series.front().judgement->slope || (recipe.base && !needs_deepnorm)) return {};
  if (!recipe.scheme.norm_sites.sum && !has_relative_depth(recipe.scheme)) {
    return wrapped(
        "To bound it, use --scheme completep, which keeps a pre-norm stack, or use --scheme "
        "deepnorm, and scale the learning rates with --base-layers L, a depth at which yours "
        "works with DeepNorm.");
  }
  if (has_relative_depth(recipe.scheme)) return {};
  const auto deepnorms = predict_growth(s.model, {}, s.optimizer).slope;
  if (needs_deepnorm && (recipe.base || (deepnorms && (*deepnorms)[s.trained] <= 0))) {
    return "To bound it, use --scheme deepnorm.\n";
  }
  return wrapped(fmt::format(
      "To bound it, {}scale the learning rates with --base-layers L, a depth at which yours works "
      "with the same scheme, such as --base-layers 6. deepnorm-calc --optimizer {} gives the "
      "multipliers for it.",
      needs_deepnorm ? "use --scheme deepnorm, and " : "", name_of(s.optimizer)));
}

std::string coverage_text(const Simulation& s) {
  const bool is_papers = s.optimizer == Optimizer::sgd && s.trained == Trained::matrices;
  return fmt::format("This covers only the first step of {}{}.\n", step_text(s),
                     is_papers ? ". For Adam: --optimizer adam --train all" : "") +
         (s.narrowed_from ? wrapped(narrowing_text(s, false)) : "");
}

/// For a run like real training, whose reader may be after a learning rate.
std::string learning_rate_text(const Simulation& s) {
  if (s.trained != Trained::all) return {};
  return wrapped(fmt::format(
      "For a learning rate, sweep a small model, and carry its best one over with --base-width and "
      "--base-layers.{}",
      s.optimizer == Optimizer::muon ? " Muon is scaled here as PyTorch's match_rms_adamw." : ""));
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
  std::vector<Row> rows{{size_heading(has_widths), "trials", "rate", "token similarity"}};
  for (const Point& point : series.points) {
    rows.push_back({size_text(point.model, point.width, has_widths),
                    std::to_string(point.trials.size()), rate_cell(point),
                    similarity_cell({point})});
  }
  std::string text = wrapped(printable(series.recipe.scheme.name +
                                       (rates.about.empty() ? "" : ": " + rates.about))) +
                     "\nThe rate, rms(output change) / lr, of one step:\n\n" +
                     table_text(rows, "rrl") + kinds_table(series);
  if (const std::optional<Judgement>& j = series.judgement) {
    text += fmt::format(
        "\n{}: the slope of log(rate) against log({}) is {}. Under {} counts as bounded.\n",
        verdict_cell(j->verdict), axis_text(series.points), slope_cell(*j), slope_threshold);
  }
  return text + (note.empty() ? "" : wrapped(note));
}

std::string probe_text(const ProbeResult& result) {
  const ProbeSettings& settings = result.settings;
  const Simulation& simulation = settings.simulation;
  std::string text = fmt::format(
      "{}; {}, seed {}, {}\n{}\n{}\nThe rate, rms(output change) / lr, of one step of {} {}{}:\n{}",
      title_of(simulation.model), counted(settings.trials, "trial"), simulation.seed,
      backend_text(result.backend, result.precision), shape_text(simulation),
      particulars_text(simulation), title_of(simulation.optimizer),
      settings.learning_rate ? fmt::format("at lr {:g}", *settings.learning_rate) : "as lr -> 0",
      settings.trials > 1 ? ", with 95% intervals" : "", rates_tables(result));
  if (result.partial) {
    return text +
           "\nPartial: the run was interrupted. Only complete points are shown, with no "
           "verdict.\n";
  }
  if (!result.is_verification) {
    if (result.series.size() > 1) {
      std::vector<Row> rows{{"scheme", "bound ratio", "token similarity"}};
      for (const Series& s : result.series)
        rows.push_back({s.recipe.scheme.name, ratio_cell(s), similarity_cell(s.points)});
      text += '\n' + table_text(rows, "l");
    }
    return text + kinds_table(result.series.front()) + doubts_text(result) + '\n' +
           coverage_text(simulation) + learning_rate_text(simulation);
  }
  text += verdict_table(result) + coverage_text(simulation);
  const bool grows = result.series.front().judgement->verdict == Verdict::grows;
  return text + (grows ? remedy_for_growth(result) : "") + learning_rate_text(simulation);
}

}  // namespace deepnorm
