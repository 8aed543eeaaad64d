#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "backend/backend.hpp"
#include "backend/team.hpp"

namespace deepnorm {

/// Runs whole tasks, each of many kernels, side by side on a team. This pays where the kernels are
/// too small to share one by one.
class Hands {
 public:
  /// One hand, which is the caller.
  explicit Hands(Backend& own) : own_(own) {}
  /// One hand for each of `backends`, which share no kernel themselves.
  Hands(Backend& own, Team& team, std::vector<std::unique_ptr<Backend>> backends)
      : own_(own), team_(&team), backends_(std::move(backends)) {}

  /// For the caller, between runs.
  [[nodiscard]] Backend& own() const { return own_; }

  /// Calls task(index, hand, backend) for each of `tasks`, and waits. It must not throw if there
  /// are several hands.
  template <class Task>
  void run(Index tasks, const Task& task) const {
    const Index hands =
        backends_.empty() ? 1 : std::min({tasks, std::ssize(backends_), Index{team_->size()}});
    const auto take_share = [&](int hand) {
      Backend& backend = hands == 1 ? own_ : *backends_[hand];
      for (Index i = tasks * hand / hands; i < tasks * (hand + 1) / hands; ++i)
        task(i, hand, backend);
    };
    if (hands == 1) return take_share(0);
    team_->run(static_cast<int>(hands), take_share);
  }

 private:
  Backend& own_;
  Team* team_ = nullptr;
  std::vector<std::unique_ptr<Backend>> backends_;
};

}  // namespace deepnorm
