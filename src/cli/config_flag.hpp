#pragma once

#include "cli/arguments.hpp"
#include "formats/model_config.hpp"

namespace deepnorm {

/// The file that --config names, or null. It is read once, since it may be a pipe.
ModelConfig* given_config(const Arguments& arguments);
/// Says on standard error which keys were used and what was assumed, leaving out what it has said.
void report_config(const Arguments& arguments);
/// Prints a note, unless it has been printed.
void note_once(const std::string& note);
/// Adds "config": {"file", "family", "keys", "assumptions"} to a result, if --config was given.
void add_config_json(const Arguments& arguments, Json& result);

}  // namespace deepnorm
