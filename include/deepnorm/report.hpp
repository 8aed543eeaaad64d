#pragma once

#include <functional>
#include <string>
#include <vector>

namespace deepnorm {

struct ProbeResult;
struct SweepResult;
struct TrainingResult;

/// The commands' exit codes.
enum class Status { done = 0, failed = 1, bad_input = 2, inconclusive = 3, interrupted = 130 };

/// What a command says on standard error. Its kind is "note", "warning" or "error".
struct Message {
  std::string kind;
  std::string text;
};

/// A result in each form that its command can print.
struct Report {
  Status status = Status::done;
  std::string text{};
  /// The same, with a terminal's colours.
  std::string coloured_text{};
  std::string json{};
  /// Made on demand, since it can be large. Only the probe, training and sweeps have one.
  std::function<std::string()> csv = [] { return std::string(); };
  std::vector<Message> messages{};
};

Report report(const ProbeResult& result);
Report report(const TrainingResult& result);
Report report(const SweepResult& result);

/// Each takes the JSON of measure, verify, judge, train or sweep, and throws InputError for any
/// other. A page needs no network and runs no script; the SVG is its main plot.
std::string html_page(const std::vector<std::string>& json_results);
std::string svg_plot(const std::string& json_result);

}  // namespace deepnorm
