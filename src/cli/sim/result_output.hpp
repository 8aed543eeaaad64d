#pragma once

#include <functional>
#include <string>

#include "cli/command.hpp"
#include "deepnorm/probe.hpp"
#include "formats/json.hpp"

namespace deepnorm {

/// --json, --csv, --html and --svg.
FlagGroup result_flags();
/// Refuses flags that conflict, and files that cannot be written, before a run is spent on them.
void check_result_flags(const Arguments& arguments);

/// Prints a result in the form that the flags ask for, and writes its pictures.
void deliver(const Arguments& arguments, const Json& json, const std::function<std::string()>& csv,
             const std::function<std::string(bool colour)>& text);
/// Also returns the exit code, which is that of the first scheme's verdict.
Exit deliver(const Arguments& arguments, const ProbeResult& result);

}  // namespace deepnorm
