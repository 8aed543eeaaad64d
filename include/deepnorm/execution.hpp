#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace deepnorm {

/// `automatic` is `simd`, or `reference` in float64.
enum class BackendKind { automatic, reference, simd, cuda };
enum class Precision { float32, float64 };

inline constexpr int max_threads = 4096;

/// Where a simulation runs. For one back end and instruction set, no bit of a result depends on
/// the threads or the memory.
struct Execution {
  BackendKind backend = BackendKind::automatic;
  /// Only `reference` offers float64.
  Precision precision = Precision::float32;
  /// Empty: the cores that this process may use.
  std::optional<int> threads{};
  /// Bytes. Empty: a safe share of what the machine, its cgroup, or the GPU has free.
  std::optional<double> max_memory{};
};

/// Where a simulation ran.
struct BackendUsed {
  BackendKind kind = BackendKind::simd;
  /// The instruction set or the GPU's name. Merged shards can have several.
  std::vector<std::string> targets{};
  int threads = 1;
};

struct BackendStatus {
  BackendKind kind = BackendKind::reference;
  bool built = false;
  bool available = false;
  /// The instruction sets or devices that can run here. The first is in use.
  std::vector<std::string> targets{};
  /// Why it is not available.
  std::string reason{};
  std::string note{};
};

std::vector<BackendStatus> backend_statuses();

/// Called a few times a second, on the caller's thread, with the share of the work that is done.
/// Returning false stops the run, and the result then holds what was complete.
using Progress = std::function<bool(double share_done)>;

}  // namespace deepnorm
