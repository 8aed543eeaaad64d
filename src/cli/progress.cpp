#include "cli/output.hpp"

#include <atomic>
#include <csignal>

namespace deepnorm {
namespace {

std::atomic<bool> interrupted{false};

extern "C" void note_interruption(int /*signal*/) { interrupted = true; }

}  // namespace

void ProgressDisplay::clear() {
  if (meter_) std::fputs(meter_->clear().c_str(), stderr);
}

bool ProgressDisplay::show(double share) {
  if (!meter_) {
    meter_.emplace(is_terminal(stderr));
    // These stay: one signal often arrives twice, and the second must not cost the partial result.
    std::signal(SIGINT, note_interruption);
    std::signal(SIGTERM, note_interruption);
  }
  std::fputs(meter_->update(share).c_str(), stderr);
  return !interrupted;
}

}  // namespace deepnorm
