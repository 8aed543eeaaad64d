#pragma once

#include <cmath>
#include <string>
#include <vector>

namespace deepnorm::bench {

struct Process {
  double seconds = HUGE_VAL;
  double peak_bytes = 0;
  std::string output{};
  bool succeeded = false;
};

/// The deepnorm-sim that lies beside this program.
std::string own_simulator();
/// `flags` are split at spaces, and the words of `more` are not. It needs no shell.
Process run_simulator(const std::string& program, const std::string& flags,
                      std::vector<std::string> more = {});
/// The last number that a shell command prints. Throws InputError.
double number_from(const std::string& command);

}  // namespace deepnorm::bench
