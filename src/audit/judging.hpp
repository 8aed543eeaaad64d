#pragma once

// What the audit of a file and that of a running model share: from measured slices to a verdict.

#include "audit/slices.hpp"

namespace deepnorm {

/// The audit, with each role's gain and each finding on the matrices. Its target must be set.
WeightAudit judged(WeightAudit audit, const PerSide<std::vector<Slice>>& stacks,
                   const AuditOptions& options);

/// It also adds the last doubts.
AuditVerdict verdict_of(WeightAudit& audit);

}  // namespace deepnorm
