#pragma once

#include <cstdio>
#include <optional>
#include <string_view>

#include "deepnorm/report.hpp"
#include "support/progress_meter.hpp"

namespace deepnorm {

/// Writes a result to standard output. A closed pipe is no error; any other failure throws.
void print(std::string_view text);
/// To standard error.
void print_message(const Message& message);

bool is_terminal(std::FILE* stream);
/// Whether standard output is a terminal, and NO_COLOR is not set.
bool wants_colour();

/// Shows a long run's progress on standard error.
/// From the first show(), Ctrl-C and SIGTERM stop the run instead of the program.
class ProgressDisplay {
 public:
  ProgressDisplay() = default;
  ProgressDisplay(const ProgressDisplay&) = delete;
  ProgressDisplay& operator=(const ProgressDisplay&) = delete;
  ~ProgressDisplay() { clear(); }

  /// Returns false once the run should stop.
  bool show(double share);
  /// Takes the bar off the screen.
  void clear();

 private:
  std::optional<ProgressMeter> meter_;
};

}  // namespace deepnorm
