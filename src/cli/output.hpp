#pragma once

#include <string_view>

#include "deepnorm/report.hpp"

namespace deepnorm {

/// Writes a result to standard output. A closed pipe is no error; any other failure throws.
void print(std::string_view text);
/// To standard error.
void print_message(const Message& message);

}  // namespace deepnorm
