#include "bench/process.hpp"

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <iterator>
#include <sstream>

#include "bench/bench.hpp"
#include "deepnorm/error.hpp"
#include "support/numbers.hpp"

namespace deepnorm::bench {
namespace {

std::vector<std::string> words_of(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

Process run_process(std::vector<std::string> words) {
  std::vector<char*> arguments(words.size() + 1);
  for (std::size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
  Process process;
  std::array<int, 2> ends{};
  if (pipe(ends.data()) != 0) throw InputError("cannot make a pipe.");
  int status = -1;
  rusage usage{};
  process.seconds = seconds_of([&] {
    const pid_t child = fork();
    if (child == 0) {
      dup2(ends[1], STDOUT_FILENO);
      dup2(ends[1], STDERR_FILENO);
      execv(arguments.front(), arguments.data());
      _exit(127);
    }
    close(ends[1]);
    std::array<char, 4096> chunk{};
    for (ssize_t count = 0; (count = read(ends[0], chunk.data(), chunk.size())) > 0;)
      process.output.append(chunk.data(), count);
    close(ends[0]);
    wait4(child, &status, 0, &usage);
  });
  process.succeeded = status == 0;
  process.peak_bytes = static_cast<double>(usage.ru_maxrss) * 1024;
  return process;
}

}  // namespace

std::string own_simulator() {
  return std::filesystem::read_symlink("/proc/self/exe").replace_filename("deepnorm-sim");
}

Process run_simulator(const std::string& program, const std::string& flags,
                      std::vector<std::string> more) {
  const std::vector<std::string> words = words_of(flags);
  more.insert(more.begin(), words.begin(), words.end());
  more.insert(more.begin(), program);
  return run_process(more);
}

double number_from(const std::string& command) {
  const Process process = run_process({"/bin/sh", "-c", command});
  std::optional<double> last;
  for (const std::string& word : words_of(process.output)) {
    if (const auto number = parse_real(word)) last = number;
  }
  if (!process.succeeded || !last)
    throw InputError(command + " failed, or printed no number:\n" + process.output);
  return *last;
}

}  // namespace deepnorm::bench
