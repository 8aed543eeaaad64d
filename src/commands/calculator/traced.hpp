#pragma once

#include "deepnorm/command.hpp"

namespace deepnorm {

/// "inspect", "apply", "param_groups" and "audit" of deepnorm.torch. Each takes a request's
/// document from src/python, which is private to a release, so they are not part of the public
/// library.
std::vector<Command> traced_commands();

}  // namespace deepnorm
