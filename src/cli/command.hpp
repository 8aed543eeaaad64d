#pragma once

#include <functional>
#include <string>
#include <vector>

#include "cli/arguments.hpp"

namespace deepnorm {

enum class Exit { done = 0, failed = 1, bad_input = 2, inconclusive = 3, interrupted = 130 };

struct Flag {
  /// "-N,--encoder-layers". The last name is the one to ask Arguments for.
  std::string names;
  /// The value's name in the help; empty for a switch.
  std::string value;
  std::string help;
};

struct FlagGroup {
  std::string title;
  std::vector<Flag> flags;
};

struct Command {
  /// Empty for what the program does without a subcommand.
  std::string name;
  std::string summary;
  /// Whole command lines.
  std::vector<std::string> examples;
  std::vector<FlagGroup> groups;
  /// What the FILE operands are; empty if it takes none.
  std::string files{};
  std::function<Exit(const Arguments&)> run;
};

/// Runs the command that `argv` names and returns the exit code. The first of `commands` is the
/// program itself; it may lack `run`. Errors go to standard error.
int run_program(const std::string& program, const std::vector<Command>& commands, int argc,
                const char* const* argv);

}  // namespace deepnorm
