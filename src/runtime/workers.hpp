#pragma once

#include <atomic>
#include <cstddef>
#include <functional>

#include "runtime/engine.hpp"

namespace deepnorm {

/// What a job is given: its thread's back end and memory, and a way to report.
struct Worker {
  /// Shared by all workers of a run.
  struct Monitor {
    std::atomic<double> share_done{0};
    std::atomic<bool> stopping{false};
  };
  /// Thrown by advance() to end a job early.
  struct Stopped {};

  Backend& backend;
  void* memory;
  Monitor& monitor;

  /// Reports that another `share` of the whole run is done.
  void advance(double share) const {
    monitor.share_done.fetch_add(share, std::memory_order_relaxed);
    if (monitor.stopping.load(std::memory_order_relaxed)) throw Stopped{};
  }
};

struct WorkerPlan {
  /// The jobs that run at once, and the elements of memory that each may use.
  int count = 1;
  double elements = 0;
};

/// Runs jobs 0 to `jobs` − 1, in order. Threads with no job left share the kernels of
/// those that have one. Returns false if `progress` stopped the run, and rethrows a job's error.
bool run_jobs(const Engine& engine, const WorkerPlan& plan, std::size_t jobs,
              const std::function<void(std::size_t, const Worker&)>& job, const Progress& progress);

}  // namespace deepnorm
