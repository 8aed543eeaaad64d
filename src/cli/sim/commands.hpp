#pragma once

#include "cli/command.hpp"

namespace deepnorm {

Command measure_command();
Command verify_command();
Command merge_command();
Command train_command();
Command vector_command();
Command report_command();
Command backends_command();
Command selftest_command();

}  // namespace deepnorm
