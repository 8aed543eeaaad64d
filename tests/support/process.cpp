#include "support/process.hpp"

#include <fmt/format.h>
#include <sys/wait.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "support/catch.hpp"

namespace deepnorm::test {
namespace {

/// The folder of the commands; in a cross build, of scripts that start them in the emulator.
std::string commands_folder() {
  std::string emulator = DEEPNORM_EMULATOR;
  if (emulator.empty()) return DEEPNORM_BIN;
  static const Scratch scripts;
  for (const char* name : {"deepnorm-calc", "deepnorm-sim"}) {
    const std::string script = scripts.write(
        name, fmt::format("#!/bin/sh\nexec {} '{}/{}' \"$@\"\n", emulator, DEEPNORM_BIN, name));
    std::filesystem::permissions(script, std::filesystem::perms::owner_all);
  }
  return scripts.path();
}

}  // namespace

std::string source_path(std::string_view relative) {
  return fmt::format("{}/{}", DEEPNORM_ROOT, relative);
}

Scratch::Scratch() : folder_(std::filesystem::temp_directory_path() / "deepnorm-test-XXXXXX") {
  if (mkdtemp(folder_.data()) == nullptr) throw std::runtime_error("cannot create " + folder_);
}

Scratch::~Scratch() {
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

std::string Scratch::path(std::string_view name) const {
  return fmt::format("{}/{}", folder_, name);
}

std::string Scratch::write(std::string_view name, std::string_view contents) const {
  std::ofstream(path(name), std::ios::binary) << contents;
  return path(name);
}

std::string Scratch::read(std::string_view name) const {
  std::ostringstream contents;
  contents << std::ifstream(path(name), std::ios::binary).rdbuf();
  return contents.str();
}

JsonField Outcome::json() const {
  return parse_json(out, "the output (standard error: " + err + ")");
}

Outcome shell(const std::string& command) {
  static const std::string folder = commands_folder();
  const Scratch scratch;
  const std::string script = scratch.write("script", command);
  const int status =
      // NOLINTNEXTLINE(bugprone-command-processor)
      std::system(fmt::format("PATH='{}':\"$PATH\" bash '{}' </dev/null >'{}' 2>'{}'", folder,
                              script, scratch.path("out"), scratch.path("err"))
                      .c_str());
  return {.code = WIFEXITED(status) ? WEXITSTATUS(status) : -1,
          .out = scratch.read("out"),
          .err = scratch.read("err")};
}

void check_bad_input(const Outcome& outcome, std::string_view part) {
  INFO(outcome.err);
  CHECK(outcome.code == 2);
  CHECK(outcome.out.empty());
  const std::size_t start = outcome.err.find("error: ");
  REQUIRE(start != std::string::npos);
  const std::string message = outcome.err.substr(start);
  CHECK(std::count(message.begin(), message.end(), '\n') <= 2);
  CHECK_CONTAINS(message, part);
}

}  // namespace deepnorm::test
