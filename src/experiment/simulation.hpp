#pragma once

#include "deepnorm/probe.hpp"
#include "model/network.hpp"

namespace deepnorm {

/// Throws an InputError for settings that neither the probe nor the training run can take.
void validate(const Simulation& simulation);
void validate_learning_rate(double rate);

/// The simulation of one point of a ladder.
Simulation at_size(Simulation simulation, const Model& model, std::int64_t width);

/// In proportion to the time that a point takes.
inline double work_of(const Model& model, std::int64_t width) {
  return static_cast<double>(model.sublayers()) * static_cast<double>(width * width);
}

/// The simulation's stacks at the depth of `model`.
Network network_of(const Simulation& simulation, const Model& model, const Recipe& recipe);

}  // namespace deepnorm
