#include "experiment/step_probe.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "backend/backend.hpp"
#include "support/lists.hpp"
#include "theory/coverage.hpp"
#include "theory/roles.hpp"

namespace deepnorm {
namespace {

constexpr double no_number = std::numeric_limits<double>::quiet_NaN();

/// One block's weights after a real step.
class SteppedWeights final : public Weights {
 public:
  SteppedWeights(const Frame& before, FirstStep& step, double learning_rate)
      : before_(before), step_(step), learning_rate_(learning_rate) {}

  Parameters get(Backend& /*backend*/, const Block& /*block*/, int module) override {
    return step_.stepped(before_, module, learning_rate_);
  }

 private:
  const Frame& before_;
  FirstStep& step_;
  double learning_rate_;
};

double finite_or_nan(double value) { return std::isfinite(value) ? value : no_number; }

/// √(v² + w²)/α, which multiplies a sublayer's ‖Δθ‖ in the theorems. They have two matrices in a
/// sublayer, so parallel and gated branches get no number.
double theorem_factor(const Block& block, const Shape& shape) {
  const Sublayer& branches = block.kind->branches;
  const Run& run = block.kind->run;
  if (branches.size() != 1 || !bound_covers(run.norm_sites, branches[0] == Branch::convolution) ||
      run.input_multiplier != 1 || run.layer_number_powers != LayerNumberPowers{} ||
      (branches[0] == Branch::feed_forward && shape.activation == Activation::swiglu)) {
    return no_number;
  }
  const StackConstants& c = *block.constants;
  const auto [v, w] = matrix_roles(branches[0]);
  return std::hypot(c.gain_at(v, block.layer), c.gain_at(w, block.layer)) * run.branch_multiplier *
         c.coupling / run.alpha;
}

}  // namespace

std::vector<Group> moving_groups(const Network& network, Trained trained) {
  std::vector<Group> groups;
  for (const BlockKind& kind : network.kinds()) {
    for (const Module& own : kind.graph.modules) {
      for (const Part part : both_parts) {
        if (moves(own, part, trained)) groups.push_back(own.group[part]);
      }
    }
  }
  sort_unique(groups);
  return groups;
}

StepProbe::StepProbe(Arena& arena, const Network& network, const StepSettings& settings, Tape tape)
    : network_(network),
      settings_(settings),
      passes_(arena, network, tape),
      moved_(arena, network, Keep::nothing),
      step_(arena, network, settings.optimizer, settings.trained,
            settings.learning_rate.has_value(), settings.tile_threads, settings.width_ratio),
      head_(arena, settings.classes, network.dimensions()),
      rest_(arena.take(network.dimensions().shape.width, network.dimensions().tokens())),
      squares_(arena.take(1, 1)),
      token_factors_(arena.take(1, network.dimensions().tokens())),
      group_sums_(
          arena.take(network.dimensions().sequence_length > 1 ? network.dimensions().batch : 1,
                     network.dimensions().shape.width)) {}

void StepProbe::draw_task(Backend& backend, const RandomStream& root) const {
  for (const Side side : network_.sides()) {
    backend.draw_normal(passes_.values().input(side), stream_for(root, TaskTensor::input, side), 1);
  }
  head_.draw(backend, stream_for(root, TaskTensor::head), network_.ends().head_gain);
  backend.draw_one_hot(head_.targets, stream_for(root, TaskTensor::labels));
}

// For n unit vectors u, the cosines of all ordered pairs add up to |Σu|² − Σ|u|².
std::vector<double> StepProbe::token_similarities(Backend& backend, Side side) const {
  const Matrix& unit = moved_.output(side);  // Not yet in use.
  const Index length = unit.columns / group_sums_.rows;
  if (length == 1) return std::vector<double>(unit.trials, no_number);
  backend.normalize(unit, token_factors_, passes_.values().output(side), false,
                    std::numeric_limits<float>::min());
  for (Index group = 0; group < group_sums_.rows; ++group) {
    backend.sum_rows(group_sums_.block(group, 0, 1, unit.rows), 1,
                     unit.block(0, group * length, unit.rows, length), {}, {});
  }
  const double each = 1 / static_cast<double>(unit.rows * unit.columns * (length - 1));
  backend.fill(squares_, 0);
  backend.add_dot(squares_, each, group_sums_, group_sums_);
  backend.add_dot(squares_, -each, unit, unit);
  return values_of(backend, squares_);
}

void StepProbe::move_output(Backend& backend, Weights& weights, const Passes::Visit& on_block,
                            std::optional<Group> only, bool alternates) {
  const std::optional<double> learning_rate = settings_.learning_rate;
  for (const Side side : network_.sides()) {
    // The stepped model sees the same input, whose tangent is therefore 0.
    backend.combine(moved_.input(side), learning_rate ? 1 : 0, passes_.values().input(side), 0, {});
  }
  step_.begin(backend, only, alternates);
  passes_.replay(backend, weights, [&](const Frame& frame) {
    if (learning_rate) {
      SteppedWeights stepped(frame, step_, *learning_rate);
      forward({backend, frame.block, stepped, moved_, frame.cotangents});
    } else {
      tangent(frame, moved_, step_);
    }
    on_block(frame);
  });
  if (learning_rate) backend.combine(change(), 1, change(), -1, passes_.values().output());
}

std::vector<double> StepProbe::rates_of(Backend& backend, const Matrix& moved) const {
  backend.fill(squares_, 0);
  backend.add_dot(squares_, 1 / static_cast<double>(moved.rows * moved.columns), moved, moved);
  std::vector<double> rates = values_of(backend, squares_);
  for (double& rate : rates)
    rate = finite_or_nan(std::sqrt(rate) / settings_.learning_rate.value_or(1));
  return rates;
}

std::vector<double> StepProbe::theorem_bounds(Backend& backend) const {
  const Matrix& sizes = step_.squared_sizes();
  std::vector<double> bounds(sizes.trials, settings_.trained == Trained::matrices ? 0 : no_number);
  const std::vector<double> squares = values_of(backend, sizes);
  for (Index number = 0; number < network_.blocks(); ++number) {
    const Block block = network_.block(number);
    const double reach = theorem_factor(block, network_.dimensions().shape);
    for (Index trial = 0; trial < sizes.trials; ++trial) {
      // A square that was summed from a Gram matrix can round to just below 0.
      bounds[trial] += reach * std::sqrt(std::abs(squares[trial * sizes.columns + number]));
    }
  }
  return bounds;
}

std::vector<Trial> StepProbe::run(Backend& backend, Weights& weights,
                                  const Passes::Visit& on_block) {
  passes_.forward(backend, weights, on_block);
  std::vector<Trial> trials(squares_.trials);
  for (const Side side : network_.sides()) {
    auto trial = trials.begin();
    for (const double cosine : token_similarities(backend, side))
      (trial++)->token_similarity[side] = std::clamp(finite_or_nan(cosine), -1.0, 1.0);
  }
  head_.score(backend, passes_.cotangents().output(), passes_.values().output(),
              network_.dimensions().tokens());
  passes_.backward(backend, weights, on_block);
  move_output(backend, weights, on_block);

  const std::vector<double> bounds = theorem_bounds(backend);
  const std::vector<double> rates = rates_of(backend, change());
  for (std::size_t i = 0; i < trials.size(); ++i) {
    trials[i].rate = rates[i];
    trials[i].bound_ratio = finite_or_nan(trials[i].rate / finite_or_nan(bounds[i]));
  }
  return trials;
}

void StepProbe::add_reaches(Backend& backend, Weights& weights, const Passes::Visit& on_block,
                            std::vector<Trial>& trials) {
  const auto record = [&](Group group, const Matrix& moved) {
    auto trial = trials.begin();
    for (const double rate : rates_of(backend, moved)) (trial++)->reach[group] = rate;
  };
  // Tangents add up, so the first group's is what the others leave of the whole, and needs no pass.
  // Beside trained vectors, that could be small enough to drown in their rounding.
  const bool subtracts = !settings_.learning_rate && settings_.trained == Trained::matrices;
  const std::vector<Group> groups = moving_groups(network_, settings_.trained);
  if (subtracts) copy(backend, rest_, change());
  for (const Group group : groups) {
    if (subtracts && group == groups.front()) continue;
    move_output(backend, weights, on_block, group);
    record(group, change());
    if (subtracts) backend.combine(rest_, 1, rest_, -1, change());
  }
  if (subtracts) record(groups.front(), rest_);
}

std::vector<double> StepProbe::incoherent_rates(Backend& backend, Weights& weights,
                                                const Passes::Visit& on_block) {
  move_output(backend, weights, on_block, Group::query_key, true);
  return rates_of(backend, change());
}

}  // namespace deepnorm
