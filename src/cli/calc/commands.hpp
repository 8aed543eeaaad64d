#pragma once

#include "cli/calc/answer.hpp"
#include "cli/command.hpp"

namespace deepnorm {

Command constants_command();
Command check_command();
Command plan_command();
Command audit_command();

/// The constants for the model, scheme and optimizer that the flags name.
Answer read_answer(const Arguments& arguments);

/// --base-init, whose help begins with `purpose`.
Flag base_init_flag(const std::string& purpose);

}  // namespace deepnorm
