#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <string>

#include "backend/backend.hpp"
#include "backend/thread_pool.hpp"
#include "deepnorm/execution.hpp"

namespace deepnorm {

/// An Execution with its choices made: a back end that runs here, and what it may use.
struct Engine {
  BackendUsed used;
  Precision precision = Precision::float32;
  /// One back end for each working thread.
  std::function<std::unique_ptr<Backend>(ThreadPool&)> make;
  /// The bytes that a run may take, and whether the user set them.
  double memory = 0;
  bool memory_is_chosen = false;
  /// The most that they could set.
  double free = 0;
  /// Of those, what the program and its threads need before any model.
  double overhead = 0;
  /// Copies that a kernel may make of its largest operand.
  double temporaries = 0;
  /// A GPU wants one thread, and many trials in each kernel.
  bool batches_trials = false;

  /// How many of these trials should share a kernel. A GPU gains more from a few hundred than from
  /// keeping the tape, and nothing from more. A launch takes 65,535 at the most, in gridDim.y.
  [[nodiscard]] double batch_of(std::int64_t trials) const {
    constexpr std::int64_t full_batch = 256;
    return static_cast<double>(batches_trials ? std::min(trials, full_batch) : 1);
  }
  [[nodiscard]] double element_bytes() const { return precision == Precision::float64 ? 8 : 4; }
};

/// Throws an InputError that says what is missing if the back end cannot run here. The environment
/// variable DEEPNORM_SIMD_TARGET picks an instruction set other than the fastest.
Engine choose_engine(const Execution& execution);

/// The cores that this process may use, by its affinity and its cgroups' quotas. `root` is where
/// /proc and /sys are found.
int usable_cores(const std::string& root = "");
/// The bytes that it can still take, by the machine, its cgroups and its address-space limit,
/// beside `threads` new threads.
double free_memory(int threads, const std::string& root = "");

}  // namespace deepnorm
