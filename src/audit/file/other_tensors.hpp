#pragma once

#include <string_view>

#include "audit/file/layout.hpp"
#include "deepnorm/audit.hpp"

namespace deepnorm {

/// Whether the norms of this `model_type` multiply by 1 + w, so that a fresh gain is stored as 0.
bool norms_add_one(std::string_view family);

/// Streams all but the placed matrices, and gives each its purpose by its name. The observation has
/// its stacks by now. `target` is empty if it has none.
void observe_other_tensors(const Layout& layout, const std::optional<AuditTarget>& target,
                           Observation& seen);

}  // namespace deepnorm
