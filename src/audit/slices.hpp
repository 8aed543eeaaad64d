#pragma once

#include <vector>

#include "audit/layout.hpp"
#include "deepnorm/audit.hpp"

namespace deepnorm {

/// One role's part of a stored matrix, measured.
struct Slice {
  std::string tensor;
  MatrixSpec matrix;
  Moments moments;
  /// Counted from 0.
  std::int64_t layer = 0;
  bool cross = false;
  /// Its tensor holds query, key and value.
  bool is_fused = false;
  /// What Xavier gives it if the shape is taken from more of the stored tensor than this slice.
  std::vector<double> fused_deviations{};

  [[nodiscard]] std::string name() const;
};

/// Streams every matrix of the stack. What it learns about the layout of a fused matrix goes into
/// the audit's findings and notes. The audit's target must be set.
std::vector<Slice> measure_slices(const StackLayout& stack, Side side, WeightAudit& audit,
                                  const std::function<void(const StoredTensor&)>& before_reading);

/// Adds a slice's role and tensor to a finding.
void add_slice(WeightFinding& finding, const Slice& slice);

}  // namespace deepnorm
