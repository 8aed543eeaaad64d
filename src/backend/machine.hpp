#pragma once

#include <string>

namespace deepnorm {

/// The cores that this process may use, by its affinity and its cgroups' quotas. `root` is where
/// /proc and /sys are found.
int usable_cores(const std::string& root = "");
/// The bytes that it can still take, by the machine, its cgroups and its address-space limit,
/// beside `threads` new threads.
double free_memory(int threads, const std::string& root = "");

}  // namespace deepnorm
