#include "experiment/ladder.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "backend/philox.hpp"
#include "deepnorm/error.hpp"
#include "experiment/simulation.hpp"
#include "support/lists.hpp"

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
  depths.clear();
  widths.clear();
  for (const auto& [depth, width] : sizes) {
    depths.push_back(depth);
    widths.push_back(width);
  }
  if (!std::is_sorted(widths.begin(), widths.end()))
    throw InputError("--widths falls where --depths rises. Make no deeper model narrower.");
}

}  // namespace

std::vector<std::int64_t> default_ladder(const Model& model) {
  constexpr int rungs = 5;
  constexpr std::int64_t least_top = 96;  // Twice the span that a verdict needs.
  std::int64_t cycle = 1;
  for (const Side side : model.sides()) {
    const Stack& stack = model.stack(side);
    if (stack.layers == model.depth()) cycle = std::max(cycle, std::ssize(stack.pattern));
  }
  const auto whole_cycles = [cycle](double layers) {
    const std::int64_t cycles = std::llround(layers / static_cast<double>(cycle));
    return cycle * std::clamp<std::int64_t>(cycles, 1, max_layers / cycle);
  };
  // A long cycle raises the lowest rung, and the highest with it, to keep the span.
  const std::int64_t bottom = std::max(lowest_rung, whole_cycles(lowest_rung));
  const auto top = static_cast<double>(std::max(model.depth(), least_top * bottom / lowest_rung));
  std::vector<std::int64_t> depths{model.depth()};
  for (int rung = 0; rung < rungs; ++rung) {
    const double layers = static_cast<double>(bottom) *
                          std::pow(top / static_cast<double>(bottom), rung / (rungs - 1.0));
    depths.push_back(whole_cycles(layers));
  }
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
  const bool has_widths = !settings.widths.empty();
  if (settings.depths.empty()) {
    settings.depths =
        is_verification && !has_widths ? default_ladder(model) : std::vector{model.depth()};
  }
  if (has_widths) {
    pair_sizes(settings.depths, settings.widths);
  } else {
    sort_unique(settings.depths);
  }
  ProbeResult result{.settings = settings, .is_verification = is_verification, .backend = {}};
  for (const Recipe& recipe : settings.simulation.recipes) {
    Series& series = result.series.emplace_back(Series{.recipe = recipe, .points = {}});
    for (std::size_t i = 0; i < settings.depths.size(); ++i) {
      const std::int64_t depth = settings.depths[i];
      const Shape& shape = settings.simulation.shape;
      const Model rung = model.at_depth(depth);
      derive(rung, recipe);  // Refuses a recipe that fails at any rung.
      series.points.push_back(
          {.model = rung,
           .trials = {},
           .in_fit = has_widths || depth >= lowest_rung || depth != model.depth(),
           .width = has_widths ? shape.at_width(settings.widths[i]).width : shape.width});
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
