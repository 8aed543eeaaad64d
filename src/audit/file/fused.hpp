#pragma once

#include <vector>

#include "audit/file/layout.hpp"
#include "deepnorm/audit.hpp"

namespace deepnorm {

/// A fused matrix's outputs are equal blocks, each with a run of query, of key and of value.
struct FusedLayout {
  std::int64_t blocks = 1;
  /// As in CodeGen.
  bool value_before_key = false;

  /// The outputs of query, key and value in each block.
  [[nodiscard]] std::vector<std::int64_t> outputs(const PlacedMatrix& matrix) const;
  [[nodiscard]] bool fits(const PlacedMatrix& matrix) const;
};

/// The layout by which to measure `matrix` and its like in the stack. `heads` is 0 if it is not
/// known. If the values show that the user's code cut it otherwise, the observation gets a finding.
FusedLayout find_fused_layout(const PlacedMatrix& matrix, const StackLayout& stack, Side side,
                              std::int64_t heads, const AuditTarget& target, Observation& seen);

}  // namespace deepnorm
