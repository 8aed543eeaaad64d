#pragma once

#include "audit/judge/judge.hpp"

namespace deepnorm {

/// Observes the files by their names and shapes, and judges them. Throws InputError.
Assessment assess_files(const std::vector<std::string>& paths, const AuditOptions& options);
/// The same by the names of the standard's plan. `seen` is the plan's observation_of().
Assessment assess_files(const std::vector<std::string>& paths, const AuditOptions& options,
                        Observation seen, const Standard& standard);

}  // namespace deepnorm
