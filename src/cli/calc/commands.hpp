#pragma once

#include "cli/command.hpp"

namespace deepnorm {

Command constants_command();
Command check_command();
Command plan_command();
Command audit_command();

/// --base-init, whose help begins with `purpose`.
Flag base_init_flag(const std::string& purpose);

}  // namespace deepnorm
