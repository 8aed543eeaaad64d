#pragma once

#include "deepnorm/probe.hpp"

namespace deepnorm {

/// Throws an InputError for settings that neither the probe nor the training run can take.
void validate(const Simulation& simulation);
void validate_learning_rate(double rate);

}  // namespace deepnorm
