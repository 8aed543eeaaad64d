#pragma once

#include <stdexcept>

namespace deepnorm {

/// Bad input, or a request that cannot run on this machine. The message names the cause and the
/// remedy, in the terms of the commands' flags. The commands print it and exit with code 2.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace deepnorm
