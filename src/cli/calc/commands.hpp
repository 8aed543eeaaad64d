#pragma once

#include "cli/command.hpp"

namespace deepnorm {

Command constants_command();
Command check_command();

}  // namespace deepnorm
