#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

namespace deepnorm::bench {

/// The default batch: 4 sequences of 16.
constexpr int tokens = 64;

template <class Action>
double seconds_of(const Action& action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// Says on standard error what is being timed.
void announce(const std::string& what);

/// The GFLOP/s of multiply-adds alone, on `threads` at once.
double peak_gflops(int threads);
/// Each kernel on one thread, on simd and on the reference.
std::string kernel_table(double peak);

struct WorkloadOptions {
  std::int64_t repeats = 3;
  /// One turn of the short workloads, with fewer steps and no cold runs.
  bool quick = false;
  /// Only the workloads whose names hold this.
  std::optional<std::string> only{};
  std::optional<std::string> baseline{};
  /// Commands to which a peer's own arguments are appended.
  std::optional<std::string> probe_peer{};
  std::optional<std::string> train_peer{};
};

/// Whole processes, on all cores, and on the GPU if `has_gpu`.
std::string workload_tables(double peak, int threads, bool has_gpu, const WorkloadOptions& options);
/// Today's block against the default one, and Muon against Adam.
std::string block_table(const WorkloadOptions& options);
/// The large runs: 3.7 billion parameters, and 20,000 layers, in 2 GB.
std::string scale_table();

}  // namespace deepnorm::bench
