#pragma once

#include "deepnorm/sweep.hpp"

namespace deepnorm {

/// A run's seconds on the CPU, from its multiply-adds, to within a factor of about three. 0 on a
/// GPU, whose speed is not known. Throws as the run itself would for bad settings.
double estimated_seconds(const ProbeSettings& settings, bool is_verification,
                         const Execution& execution);
double estimated_seconds(const TrainingSettings& settings, const Execution& execution);
double estimated_seconds(const SweepSettings& settings, const Execution& execution);

}  // namespace deepnorm
