#include "experiment/ladder.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

#include "backend/philox.hpp"
#include "deepnorm/error.hpp"
#include "experiment/narrow.hpp"
#include "experiment/simulation.hpp"
#include "experiment/verdict.hpp"
#include "support/lists.hpp"
#include "theory/coverage.hpp"

namespace deepnorm {
namespace {

/// The paper's shallowest model. Below it, a stack's first and last sublayers dominate the rate.
constexpr std::int64_t lowest_rung = 6;

void require_sound(const ProbeSettings& settings, bool is_verification) {
  validate(settings.simulation);
  if (is_verification && settings.trials == 1) {
    throw InputError(
        "--trials is 1, and a verdict needs at least 2. Raise it, or use measure for one trial.");
  }
  if (settings.trials < 1 || settings.trials > max_trials) {
    throw InputError(fmt::format("--trials is {}. Give 1 to {}.", settings.trials, max_trials));
  }
  if (std::max(settings.depths.size(), settings.widths.size()) > max_depths) {
    throw InputError(
        fmt::format("--depths or --widths has over {} entries. Give fewer.", max_depths));
  }
  if (settings.learning_rate) validate_learning_rate(*settings.learning_rate);
  for (const Recipe& recipe : settings.simulation.recipes) {
    if (!is_verification || !recipe.has_fixed_constants()) continue;
    throw InputError(
        "a fixed alpha or beta is no rule of depth, so it has no verdict.\nUse measure for these "
        "constants, or give their rule in a scheme file: --scheme FILE.json.");
  }
}

/// Leaves as many depths as widths, from the smallest model.
void pair_sizes(std::vector<std::int64_t>& depths, std::vector<std::int64_t>& widths) {
  if (depths.size() == 1) depths.assign(widths.size(), std::int64_t{depths.front()});
  if (depths.size() != widths.size()) {
    throw InputError(fmt::format(
        "--depths has {} entries and --widths has {}. Give as many of each, or one depth.",
        depths.size(), widths.size()));
  }
  std::vector<std::pair<std::int64_t, std::int64_t>> sizes(depths.size());
  for (std::size_t i = 0; i < sizes.size(); ++i) sizes[i] = {depths[i], widths[i]};
  sort_unique(sizes);
  depths.resize(sizes.size());
  widths.resize(sizes.size());
  for (std::size_t i = 0; i < sizes.size(); ++i) std::tie(depths[i], widths[i]) = sizes[i];
  if (!std::is_sorted(widths.begin(), widths.end()))
    throw InputError("--widths falls where --depths rises. Make no deeper model narrower.");
}

/// The deeper stack's layers come in multiples of this.
std::int64_t cycle_of(const Model& model) {
  std::int64_t cycle = 1;
  for (const Side side : model.sides()) {
    const Stack& stack = model.stack(side);
    if (stack.layers == model.depth()) cycle = std::max(cycle, std::ssize(stack.pattern));
  }
  return cycle;
}

/// Sizes that are spaced geometrically from `bottom` to `top`, in multiples of `unit` up to `most`.
std::vector<std::int64_t> rungs_between(std::int64_t bottom, std::int64_t top, int count,
                                        std::int64_t unit, std::int64_t most) {
  std::vector<std::int64_t> rungs;
  for (int rung = 0; rung < count; ++rung) {
    const double share = rung / (count - 1.0);
    const double size = std::pow(bottom, 1 - share) * std::pow(top, share);
    rungs.push_back(unit * std::clamp<std::int64_t>(std::llround(size / static_cast<double>(unit)),
                                                    1, most / unit));
  }
  return rungs;
}

std::int64_t rounded_up(std::int64_t size, std::int64_t unit) {
  return (size + unit - 1) / unit * unit;
}

/// From the base to the model, or to 8 times the base, in each size in which the two differ.
void choose_ladder(ProbeSettings& settings) {
  const Simulation& s = settings.simulation;
  const Recipe& recipe = s.recipes.front();
  if (!recipe.base_width || (recipe.base && recipe.base_width == s.shape.width)) {
    settings.depths = default_ladder(s.model, recipe.base);
    return;
  }
  const auto from = [](std::int64_t base, std::int64_t own, std::int64_t unit, std::int64_t most) {
    const std::int64_t bottom = rounded_up(base, unit);
    return rungs_between(bottom, std::max(own, least_span * bottom), 4, unit, most);
  };
  const std::int64_t unit = s.shape.width / std::gcd(s.shape.width, s.shape.heads);
  settings.widths = from(*recipe.base_width, s.shape.width, unit, max_width);
  if (recipe.base.value_or(s.model) != s.model)
    settings.depths =
        from(depth_of_base(s.model, *recipe.base), s.model.depth(), cycle_of(s.model), max_layers);
}

/// Below its base, a pre-norm scheme's update rises with depth by design.
bool is_in_fit(const ProbeSettings& settings, const Recipe& recipe, std::int64_t depth,
               bool is_verification) {
  const Model& model = settings.simulation.model;
  if (settings.depths.front() == settings.depths.back() && !settings.widths.empty()) return true;
  if (recipe.base && !holds_reach(recipe)) return depth >= depth_of_base(model, *recipe.base);
  const std::optional<Model>& base = settings.simulation.recipes.front().base;
  return !settings.widths.empty() || depth != model.depth() ||
         depth >= (base && is_verification ? depth_of_base(model, *base) : lowest_rung);
}

}  // namespace

std::int64_t depth_of_base(const Model& model, const Model& base) {
  std::int64_t depth = base.depth();
  for (const Side side : model.sides()) {
    if (!base.stacks[side] || model.at_depth(depth).stack(side).layers >= base.stack(side).layers)
      continue;
    const std::int64_t own = model.stack(side).layers;
    depth = std::min(max_layers, rounded_up(base.stack(side).layers * model.depth(), own) / own);
  }
  return depth;
}

std::vector<std::int64_t> default_ladder(const Model& model, const std::optional<Model>& base) {
  constexpr std::int64_t least_top = 96;  // Twice the span that a verdict needs from 6 layers.
  const std::int64_t cycle = cycle_of(model);
  // A long cycle raises the lowest rung, and the highest with it, to keep the span.
  const std::int64_t usual =
      std::max({lowest_rung, cycle, (lowest_rung + cycle / 2) / cycle * cycle});
  const std::int64_t bottom = base ? rounded_up(depth_of_base(model, *base), cycle) : usual;
  const std::int64_t top =
      std::max({model.depth(), least_top * usual / lowest_rung, least_span * bottom});
  std::vector<std::int64_t> depths = rungs_between(bottom, top, 5, cycle, max_layers);
  depths.push_back(model.depth());
  sort_unique(depths);
  return depths;
}

std::int64_t trials_with_kinds(const ProbeSettings& settings) {
  if (!settings.measures_kinds || settings.depths.size() < 2) return 0;
  return std::max<std::int64_t>(4, settings.trials / 4);
}

std::uint64_t point_key(std::uint64_t seed, const Model& model) {
  for (const auto& stack : model.stacks.values)
    seed = philox::subkey(seed, stack ? stack->layers : 0);
  return seed;
}

std::vector<std::int64_t> trials_of_shard(const ProbeResult& result, std::size_t series,
                                          std::size_t point, const Shard& shard) {
  return dealt_to(shard, static_cast<std::int64_t>(point * result.series.size() + series),
                  result.settings.trials);
}

void require_shard(const std::optional<Shard>& shard) {
  if (!shard || (shard->index >= 1 && shard->index <= shard->count && shard->count <= max_trials))
    return;
  throw InputError(fmt::format("--shard is {}/{}. Give i/n, with i from 1 to n, and n up to {}.",
                               shard->index, shard->count, max_trials));
}

std::vector<std::int64_t> dealt_to(const Shard& shard, std::int64_t points_before,
                                   std::int64_t trials) {
  const std::int64_t dealt = points_before * trials;
  std::vector<std::int64_t> own;
  for (std::int64_t trial = (shard.index - 1 - dealt % shard.count + shard.count) % shard.count;
       trial < trials; trial += shard.count) {
    own.push_back(trial);
  }
  return own;
}

ProbeResult plan_probe(ProbeSettings settings, bool is_verification) {
  require_sound(settings, is_verification);
  const Model model = settings.simulation.model;
  if (is_verification && settings.depths.empty() && settings.widths.empty())
    choose_ladder(settings);
  if (settings.depths.empty()) settings.depths = {model.depth()};
  const bool has_widths = !settings.widths.empty();
  if (has_widths) {
    pair_sizes(settings.depths, settings.widths);
  } else {
    sort_unique(settings.depths);
  }
  ProbeResult result{.settings = settings, .is_verification = is_verification, .backend = {}};
  for (const Recipe& recipe : settings.simulation.recipes) {
    Series& series = result.series.emplace_back(Series{recipe, {}});
    for (std::size_t i = 0; i < settings.depths.size(); ++i) {
      const std::int64_t depth = settings.depths[i];
      const Shape& shape = settings.simulation.shape;
      const Model rung = model.at_depth(depth);
      derive(rung, recipe);  // Refuses a recipe that fails at any rung.
      Point& point = series.points.emplace_back(
          Point{.model = rung,
                .trials = {},
                .in_fit = is_in_fit(settings, recipe, depth, is_verification),
                .width = has_widths ? shape.at_width(settings.widths[i]).width : shape.width});
      point.measured_widths = settings.estimates_width
                                  ? widths_to_measure(settings.simulation, point)
                                  : std::vector{point.width};
    }
  }
  constexpr double most_trials = 2e6;
  if (static_cast<double>(result.series.size() * settings.depths.size()) *
          static_cast<double>(settings.trials) >
      most_trials) {
    throw InputError(fmt::format(
        "schemes, depths and trials multiply to over {:.0f} trials. Lower --trials.", most_trials));
  }
  for (Series& series : result.series) {
    for (Point& point : series.points) point.trials.resize(settings.trials);
  }
  return result;
}

}  // namespace deepnorm
