#include "cli/sim/progress.hpp"

#include <fmt/format.h>

#include <atomic>
#include <csignal>

#include "cli/output.hpp"
#include "formats/numbers.hpp"

namespace deepnorm {
namespace {

std::atomic<bool> interrupted{false};

extern "C" void note_interruption(int /*signal*/) { interrupted = true; }

constexpr const char* clear_line = "\r\x1b[K";

}  // namespace

ProgressDisplay::ProgressDisplay()
    : on_terminal_(is_terminal(stderr)), next_report_(on_terminal_ ? 0.5 : 10) {
  std::signal(SIGINT, note_interruption);
  std::signal(SIGTERM, note_interruption);
}

ProgressDisplay::~ProgressDisplay() {
  if (bar_drawn_) std::fputs(clear_line, stderr);
  // One signal often arrives twice, from the terminal and from a wrapper. The second must not cost
  // the partial result.
  if (interrupted) return;
  std::signal(SIGINT, SIG_DFL);
  std::signal(SIGTERM, SIG_DFL);
}

bool ProgressDisplay::show(double share) {
  const double seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  if (seconds >= next_report_) {
    const std::string state = fmt::format(
        "{:.0f}%, {}", 100 * share,
        share > 0 ? duration_text(seconds * (1 - share) / share) + " left" : "starting");
    if (on_terminal_) {
      constexpr int cells = 30;
      const std::string bar(static_cast<std::size_t>(share * cells), '#');
      std::fputs(fmt::format("{}[{:<{}}] {}", clear_line, bar, cells, state).c_str(), stderr);
      bar_drawn_ = true;
    } else {
      std::fputs(fmt::format("progress: {}\n", state).c_str(), stderr);
    }
    next_report_ = seconds + (on_terminal_ ? 0.2 : std::max(20.0, seconds / 5));
  }
  return !interrupted;
}

}  // namespace deepnorm
