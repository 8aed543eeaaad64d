#pragma once

#include <cmath>

#include "backend/matrix.hpp"

namespace deepnorm {

/// Hands out the parts of one allocation. Without memory it only counts, so the code that lays out
/// a run is also its estimate, and the two cannot disagree.
class Arena {
 public:
  Arena() = default;
  /// `each` is what a counting arena's size() gave for one trial.
  Arena(void* memory, Index each, Index trials)
      : whole_{.memory = memory, .trials = trials, .trial_stride = each} {}

  /// Elements for each trial so far. A double, since a refused request can exceed any integer.
  [[nodiscard]] double size() const { return used_; }

  /// Room to carve matrices from.
  Matrix slab(double elements) {
    const Index start = whole_.memory == nullptr ? 0 : static_cast<Index>(used_);
    constexpr double alignment = 16;
    used_ += std::ceil(elements / alignment) * alignment;
    return whole_.carve(start, 0, 0);
  }

  Matrix take(Index rows, Index columns) {
    return slab(static_cast<double>(rows) * static_cast<double>(columns)).carve(0, rows, columns);
  }

 private:
  Matrix whole_;
  double used_ = 0;
};

}  // namespace deepnorm
