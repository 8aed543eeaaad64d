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
  if (settings.depths.size() > max_depths) {
    throw InputError(fmt::format("--depths has over {} depths. Give fewer.", max_depths));
  }
  if (settings.learning_rate) validate_learning_rate(*settings.learning_rate);
  for (const Recipe& recipe : settings.simulation.recipes) {
    if (!is_verification || !recipe.has_fixed_constants()) continue;
    throw InputError(
        "a fixed alpha or beta is no rule of depth, so it has no verdict.\nUse measure for these "
        "constants, or give their rule in a scheme file: --scheme FILE.json.");
  }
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
  if (settings.depths.empty()) {
    settings.depths = is_verification ? default_ladder(model) : std::vector{model.depth()};
  }
  sort_unique(settings.depths);
  ProbeResult result{.settings = settings, .is_verification = is_verification, .backend = {}};
  for (const Recipe& recipe : settings.simulation.recipes) {
    Series& series = result.series.emplace_back(Series{.recipe = recipe, .points = {}});
    for (const std::int64_t depth : settings.depths) {
      const Model rung = model.at_depth(depth);
      derive(rung, recipe);  // Refuses a recipe that fails at any rung.
      series.points.push_back(
          {.model = rung, .trials = {}, .in_fit = depth >= lowest_rung || depth != model.depth()});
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
