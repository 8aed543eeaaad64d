#pragma once

#include <chrono>

#include "deepnorm/execution.hpp"

namespace deepnorm {

/// Shows a long run's progress on standard error: a bar on a terminal, and otherwise a line now and
/// then. While it lives, Ctrl-C and SIGTERM stop the run instead of the program.
class ProgressDisplay {
 public:
  ProgressDisplay();
  ProgressDisplay(const ProgressDisplay&) = delete;
  ProgressDisplay& operator=(const ProgressDisplay&) = delete;
  ~ProgressDisplay();

  [[nodiscard]] Progress callback() {
    return [this](double share) { return show(share); };
  }

 private:
  bool show(double share);

  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  bool on_terminal_;
  /// Seconds after the start.
  double next_report_;
  bool bar_drawn_ = false;
};

}  // namespace deepnorm
