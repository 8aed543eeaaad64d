#pragma once

#include "audit/file/layout.hpp"
#include "deepnorm/audit.hpp"

namespace deepnorm {

using BeforeReading = std::function<void(const StoredTensor&)>;

/// Streams every matrix of the stack, role by role, from the lowest layer up.
void observe_matrices(const StackLayout& stack, Side side, const AuditTarget& target,
                      const BeforeReading& before_reading, Observation& seen);

}  // namespace deepnorm
