#include "model/first_step.hpp"

#include <algorithm>

#include "model/gradient.hpp"

namespace deepnorm {

FirstStep::FirstStep(Arena& arena, const Network& network, Optimizer optimizer, Trained trained,
                     bool is_taken)
    : optimizer_(optimizer),
      trained_(trained),
      tokens_(network.dimensions().tokens()),
      room_(arena.take(1, largest_unit(network))),
      sums_(arena.take(1, 2)),
      squared_sizes_(arena.take(1, network.blocks())) {
  for (const Graph& graph : network.graphs()) {
    const auto needs_gram = [this](const Unit& unit) { return uses_gram(unit); };
    if (is_taken || std::none_of(graph.units.begin(), graph.units.end(), needs_gram)) continue;
    gram_ = arena.take(tokens_, tokens_);
    memory_gram_ = arena.take(tokens_, tokens_);
    break;
  }
}

void FirstStep::begin(Backend& backend) {
  backend.fill(squared_sizes_, 0);
  gram_held_.reset();
  memory_gram_held_ = false;
}

double FirstStep::factor(const Frame& frame, int unit, Part part) const {
  return -frame.block.constants->lr_multiplier[optimizer_][frame.unit(unit).group[part]];
}

FirstStep::Change FirstStep::change(const Frame& frame, int unit, Part part) {
  const Unit& own = frame.unit(unit);
  const Matrix direction = part_of(own.in(room_), part);
  write_gradient(direction, frame, unit, part);
  if (optimizer_ != Optimizer::sgd) {
    frame.backend.adam_first_direction(direction,
                                       frame.block.constants->adam_epsilon[own.group[part]]);
  }
  if (optimizer_ == Optimizer::lamb) {
    rescale_to(frame.backend, direction, part_of(frame.parameters(unit), part), sums_);
  }
  const double scale = factor(frame, unit, part);
  if (part == Part::weight && !own.is_norm()) {
    frame.backend.add_dot(squared_sizes_.block(0, frame.block.number, 1, 1), scale * scale,
                          direction, direction);
  }
  return {direction, scale};
}

bool FirstStep::uses_gram(const Unit& unit) const {
  return optimizer_ == Optimizer::sgd && !unit.is_norm() &&
         tokens_ * (unit.rows + unit.columns) <= 2 * unit.rows * unit.columns;
}

Matrix FirstStep::gram_of(const Frame& frame, ValueId input) {
  const bool is_memory = input == memory_value;
  const std::pair name{frame.block.number, input};
  const bool is_held =
      is_memory ? std::exchange(memory_gram_held_, true) : std::exchange(gram_held_, name) == name;
  const Matrix gram = is_memory ? memory_gram_ : gram_;
  if (!is_held) {
    const Matrix x = frame.value(input);
    frame.backend.multiply(gram, {.a = x, .b = x, .transpose_a = true});
  }
  return gram;
}

void FirstStep::apply_matrix_change(const Matrix& out, const Frame& frame, int unit) {
  const Unit& own = frame.unit(unit);
  if (!uses_gram(own)) {
    const Change step = change(frame, unit, Part::weight);
    return frame.backend.multiply(
        out, {.a = step.direction, .b = frame.value(own.input), .scale = step.factor * own.scale});
  }
  // Under SGD, ΔW = c·s·δ·xᵀ. So ΔW·x = c·s·δ·(xᵀx), and ‖ΔW‖² = c·⟨δ, s·ΔW·x⟩: with few tokens,
  // the gradient itself need never be formed.
  const Matrix dy = frame.cotangent(own.output);
  const double c = factor(frame, unit, Part::weight);
  frame.backend.multiply(
      out, {.a = dy, .b = gram_of(frame, own.input), .scale = c * own.scale * own.scale});
  frame.backend.add_dot(squared_sizes_.block(0, frame.block.number, 1, 1), c, dy, out);
}

Matrix FirstStep::vector_change(const Frame& frame, int unit, Part part) {
  if (!moves(frame.unit(unit), part, trained_)) return {};
  const Change step = change(frame, unit, part);
  frame.backend.combine(step.direction, step.factor, step.direction, 0, {});
  return step.direction;
}

Parameters FirstStep::stepped(const Frame& frame, int unit, double learning_rate) {
  const Parameters before = frame.parameters(unit);
  const auto after = [&](Part part) {
    if (!moves(frame.unit(unit), part, trained_)) return part_of(before, part);
    const Change step = change(frame, unit, part);
    frame.backend.combine(step.direction, learning_rate * step.factor, step.direction, 1,
                          part_of(before, part));
    return step.direction;
  };
  return {after(Part::weight), after(Part::bias)};
}

}  // namespace deepnorm
