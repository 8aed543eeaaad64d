#pragma once

#include <chrono>
#include <string>

namespace deepnorm {

/// Words a long run's progress: as a bar on a terminal, and otherwise as a line now and then.
class ProgressMeter {
 public:
  explicit ProgressMeter(bool on_terminal)
      : on_terminal_(on_terminal), next_report_(on_terminal ? 0.5 : 10) {}

  /// What to write now, which is usually nothing.
  std::string update(double share);
  /// What takes the bar off the screen.
  std::string clear();

 private:
  bool on_terminal_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  /// Seconds after the start.
  double next_report_;
  bool bar_drawn_ = false;
};

}  // namespace deepnorm
