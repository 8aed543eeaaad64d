#pragma once

#include "audit/samples.hpp"

namespace deepnorm {

/// Finds the base initialization that best explains one stack's samples, and adds its roles, and a
/// finding for each cause of a wrong gain, to the audit. The audit's target must be set.
void diagnose_gains(const std::vector<Sample>& samples, Side side, const Tolerance& tolerance,
                    const AuditOptions& options, WeightAudit& audit);

}  // namespace deepnorm
