#pragma once

#include <atomic>
#include <cstddef>
#include <functional>

#include "backend/engine.hpp"
#include "model/arena.hpp"

namespace deepnorm {

/// What a job is given: its thread's back end and memory, and a way to report.
class Worker {
 public:
  /// Shared by all workers of a run.
  struct Monitor {
    std::atomic<double> share_done{0};
    std::atomic<bool> stopping{false};
  };
  /// Thrown by advance() to end a job early.
  struct Stopped {};

  Worker(Backend& backend, Team& team, void* memory, Monitor& monitor)
      : backend_(backend), team_(team), memory_(memory), monitor_(monitor) {}

  [[nodiscard]] Backend& backend() const { return backend_; }
  [[nodiscard]] Team& team() const { return team_; }
  /// The worker's memory, for `trials` of `each` elements.
  [[nodiscard]] Arena arena(double each, Index trials) const {
    return {memory_, static_cast<Index>(each), trials};
  }
  /// Reports that another `share` of the whole run is done.
  void advance(double share) const {
    monitor_.share_done.fetch_add(share, std::memory_order_relaxed);
    if (monitor_.stopping.load(std::memory_order_relaxed)) throw Stopped{};
  }

 private:
  Backend& backend_;
  Team& team_;
  void* memory_;
  Monitor& monitor_;
};

struct Crew {
  /// The jobs that run at once, and the elements of memory that each may use.
  int workers = 1;
  double elements = 0;
};

/// Runs jobs 0 to `jobs` − 1, in order, on the crew. Threads with no job left share the kernels of
/// those that have one. Returns false if `progress` stopped the run, and rethrows a job's error.
bool run_jobs(const Engine& engine, const Crew& crew, std::size_t jobs,
              const std::function<void(std::size_t, const Worker&)>& job, const Progress& progress);

}  // namespace deepnorm
