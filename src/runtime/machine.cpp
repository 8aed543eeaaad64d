#include "runtime/engine.hpp"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <optional>
#include <thread>
#include <vector>

#include "support/numbers.hpp"
#include "support/text.hpp"

namespace deepnorm {
namespace {

/// The word after `label` in a file, or its first word. Empty if that is no positive number, as
/// with a cgroup's "max" and −1.
std::optional<double> number_in(const std::string& path, const std::string& label = "") {
  std::ifstream file(path);
  std::string word;
  while (word != label && file >> word) continue;
  const std::optional<double> value = file >> word ? parse_real(word) : std::nullopt;
  return value && *value > 0 ? value : std::nullopt;
}

/// The folders of this process's cgroup and of all above it, in both versions of the hierarchy.
std::vector<std::string> cgroup_folders(const std::string& root, std::string_view controller) {
  std::vector<std::string> folders;
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const std::vector<std::string_view> fields = split(line, ':');
    if (fields.size() != 3) continue;
    const bool unified = fields[1].empty();
    if (!unified && std::ranges::count(split(fields[1], ','), controller) == 0) continue;
    std::string folder = root + "/sys/fs/cgroup/" + std::string(unified ? "" : controller);
    for (const std::string_view step : split(fields[2], '/')) {
      folders.push_back(folder.append(step).append("/"));
    }
  }
  return folders;
}

}  // namespace

int usable_cores(const std::string& root) {
  double cores = std::max(1U, std::thread::hardware_concurrency());
#ifdef CPU_COUNT
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    cores = CPU_COUNT(&allowed);
  }
#endif
  for (const std::string& folder : cgroup_folders(root, "cpu")) {
    std::optional<double> quota = number_in(folder + "cpu.cfs_quota_us");
    std::optional<double> period = number_in(folder + "cpu.cfs_period_us");
    if (double first = 0, second = 0; std::ifstream(folder + "cpu.max") >> first >> second) {
      quota = first;
      period = second;
    }
    if (quota && period) cores = std::min(cores, std::ceil(*quota / *period));
  }
  return std::max(1, static_cast<int>(cores));
}

double free_memory(int threads, const std::string& root) {
  const auto page = static_cast<double>(sysconf(_SC_PAGESIZE));
  double bytes = static_cast<double>(sysconf(_SC_PHYS_PAGES)) * page;
  if (const auto kibibytes = number_in(root + "/proc/meminfo", "MemAvailable:")) {
    bytes = *kibibytes * 1024;
  }
  for (const std::string& folder : cgroup_folders(root, "memory")) {
    // The page cache gives way, so only anonymous memory counts as taken.
    const std::string statistics = folder + "memory.stat";
    const double taken =
        number_in(statistics, "anon").value_or(number_in(statistics, "total_rss").value_or(0));
    for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
      if (const auto limit = number_in(folder + name)) bytes = std::min(bytes, *limit - taken);
    }
  }
  if (rlimit limit{}; getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    // Each thread maps a stack and a heap of its own, though it touches little of them.
    rlimit stack{};
    const bool stack_is_set =
        getrlimit(RLIMIT_STACK, &stack) == 0 && stack.rlim_cur != RLIM_INFINITY;
    const double each_thread = 68e6 + (stack_is_set ? static_cast<double>(stack.rlim_cur) : 8e6);
    const double mapped =
        number_in(root + "/proc/self/statm").value_or(0) * page + threads * each_thread;
    bytes = std::min(bytes, static_cast<double>(limit.rlim_cur) - mapped);
  }
  return std::max(bytes, 0.0);
}

}  // namespace deepnorm
