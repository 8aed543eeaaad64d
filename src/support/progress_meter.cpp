#include "support/progress_meter.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "support/numbers.hpp"

namespace deepnorm {
namespace {

constexpr const char* clear_line = "\r\x1b[K";

}  // namespace

std::string ProgressMeter::clear() { return std::exchange(bar_drawn_, false) ? clear_line : ""; }

std::string ProgressMeter::update(double share) {
  const double seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  if (seconds < next_report_) return {};
  next_report_ = seconds + (on_terminal_ ? 0.2 : std::max(20.0, seconds / 5));
  const std::string state =
      fmt::format("{:.0f}%, {}", 100 * share,
                  share > 0 ? duration_text(seconds * (1 - share) / share) + " left" : "starting");
  if (!on_terminal_) return fmt::format("progress: {}\n", state);
  constexpr int cells = 30;
  const std::string bar(static_cast<std::size_t>(share * cells), '#');
  bar_drawn_ = true;
  return fmt::format("{}[{:<{}}] {}", clear_line, bar, cells, state);
}

}  // namespace deepnorm
