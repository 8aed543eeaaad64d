#include "cli/output.hpp"

#include <fmt/format.h>

#include <cerrno>
#include <cstdio>
#include <cstring>

#include "deepnorm/error.hpp"

namespace deepnorm {

void print(std::string_view text) {
  const bool written =
      std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0;
  if (!written && errno != EPIPE) {
    throw InputError(fmt::format("cannot write the result: {}.", std::strerror(errno)));
  }
}

void print_message(const Message& message) {
  std::fputs(fmt::format("{}: {}\n", message.kind, message.text).c_str(), stderr);
}

}  // namespace deepnorm
