#pragma once

#include "commands/command.hpp"
#include "report/calculator/answer.hpp"

namespace deepnorm {

Command check_command();
Command audit_command();

/// --base-init, whose help begins with `purpose`.
Setting base_init_option(std::optional<BaseInit>& base, const std::string& purpose);

}  // namespace deepnorm
