#pragma once

#include <vector>

#include "audit/layout.hpp"
#include "deepnorm/audit.hpp"

namespace deepnorm {

/// One role's part of a stored matrix, measured.
struct Slice {
  const PlacedMatrix* source = nullptr;
  MatrixSpec matrix;
  Moments moments;
  /// Counted from 0.
  std::int64_t layer = 0;

  [[nodiscard]] std::string name() const;
};

/// Streams every matrix of the stack. `heads` is 0 if it is not known. What it learns about a
/// matrix that is fused head by head goes into the audit's findings and notes.
std::vector<Slice> measure_slices(const StackLayout& stack, Side side, std::int64_t heads,
                                  bool fused_by_head, WeightAudit& audit);

/// Adds a slice's role and tensor to a finding.
void add_slice(WeightFinding& finding, const Slice& slice);

}  // namespace deepnorm
