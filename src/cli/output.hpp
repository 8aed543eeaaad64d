#pragma once

#include <cstdio>
#include <string>
#include <string_view>

#include "cli/command.hpp"

namespace deepnorm {

/// Writes a result to standard output. A closed pipe is no error; any other failure throws.
void print(std::string_view text);
/// Each writes one message to standard error.
void print_note(std::string_view message);
void print_warning(std::string_view message);
void print_error(std::string_view message);

bool is_terminal(std::FILE* stream);
/// Whether standard output is a terminal, and NO_COLOR is not set.
bool wants_colour();

inline Flag json_flag() { return {"--json", "", "Print one JSON object and nothing else."}; }

}  // namespace deepnorm
