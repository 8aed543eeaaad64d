#pragma once

#include <string>
#include <vector>

#include "cli/command.hpp"
#include "deepnorm/probe.hpp"

namespace deepnorm {

/// The groups that measure, verify and train share. `own` are the command's further flags.
std::vector<FlagGroup> simulation_flags(const Simulation& defaults,
                                        const std::string& default_compare, std::vector<Flag> own);
/// `defaults` holds the model. Notes and warnings about it go to standard error.
Simulation read_simulation(const Arguments& arguments, const Simulation& defaults,
                           const std::string& default_compare);

Flag seed_flag();
std::uint64_t read_seed(const Arguments& arguments);

FlagGroup execution_flags();
Execution read_execution(const Arguments& arguments);

}  // namespace deepnorm
