#include "cli/command.hpp"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <csignal>
#include <new>
#include <utility>

#include "cli/output.hpp"
#include "deepnorm/error.hpp"
#include "deepnorm/version.hpp"
#include "formats/table.hpp"
#include "theory/text.hpp"

namespace deepnorm {
namespace {

std::string long_name(const Flag& flag) { return std::string(split(flag.names, ',').back()); }

std::string subcommand_names(const std::vector<Command>& commands) {
  std::vector<std::string> names;
  for (const Command& command : commands) {
    if (!command.name.empty()) names.push_back(command.name);
  }
  return join(names, ", ");
}

std::string help_entry(const std::string& term, const std::string& meaning) {
  constexpr std::size_t column = 30;
  const std::string text = wrapped(std::string(column, ' ') + meaning, column);
  if (term.size() + 4 > column) return fmt::format("  {}\n{}", term, text);
  return "  " + term + text.substr(term.size() + 2);
}

/// CLI11's own layout differs between its versions, and the man pages are made from this text.
std::string help_text(const std::string& invocation, const Command& command,
                      const std::vector<Command>& commands) {
  const bool is_root = command.name.empty();
  std::string text = fmt::format("Usage: {}{} [OPTIONS]{}\n\n{}", invocation,
                                 !is_root      ? ""
                                 : command.run ? " [SUBCOMMAND]"
                                               : " SUBCOMMAND",
                                 command.files.empty() ? "" : " FILE...", wrapped(command.summary));
  if (is_root) {
    text += "\nSubcommands:\n";
    for (const Command& other : commands) {
      if (!other.name.empty()) text += help_entry(other.name, other.summary);
    }
  }
  if (!command.files.empty()) text += "\nArguments:\n" + help_entry("FILE...", command.files);
  for (const FlagGroup& group : command.groups) {
    text += fmt::format("\n{}:\n", group.title);
    for (const Flag& flag : group.flags) {
      const std::vector<std::string_view> names = split(flag.names, ',');
      text += help_entry(
          join({names.begin(), names.end()}, ", ") + (flag.value.empty() ? "" : " " + flag.value),
          flag.help);
    }
  }
  text += "\nOther:\n" + help_entry("-h, --help", "Print this help.") +
          help_entry("--version", "Print the version.") + "\nExamples:\n";
  for (const std::string& example : command.examples) text += "  " + example + '\n';
  return text +
         "\nExit codes:\n  0 done, or a check passed; 1 a check failed; 2 bad input, or it cannot "
         "run here;\n  3 a check was inconclusive; 130 interrupted.\n";
}

[[noreturn]] void refuse_word(const std::string& word, const std::string& invocation,
                              const std::vector<Command>& commands) {
  const bool is_subcommand = std::any_of(commands.begin(), commands.end(), [&](const Command& c) {
    return !word.empty() && c.name == word;
  });
  if (is_subcommand) {
    throw InputError(fmt::format("the subcommand {} must come first, before any flag.", word));
  }
  throw InputError(fmt::format("{} is not {} here. See {} --help.", in_quotes(word),
                               word.starts_with('-') ? "a flag" : "expected", invocation));
}

/// Every value is taken as a string: CLI11 reads 010 as 8, and wraps or saturates on overflow.
Arguments parse_words(const Command& command, std::vector<std::string> words,
                      const std::string& invocation, const std::vector<Command>& commands) {
  CLI::App app;
  app.set_help_flag();
  app.allow_extras();
  std::vector<std::pair<const Flag*, CLI::Option*>> options;
  for (const FlagGroup& group : command.groups) {
    for (const Flag& flag : group.flags) {
      options.emplace_back(&flag, flag.value.empty()
                                      ? app.add_flag(flag.names)->disable_flag_override()
                                      : app.add_option(flag.names)->take_all());
    }
  }
  std::reverse(words.begin(), words.end());
  try {
    app.parse(words);
  } catch (const CLI::ParseError& error) {
    const std::string cause = error.what();
    const std::string flag = cause.substr(0, cause.find_first_of(": "));
    const auto says = [&](const char* word) { return cause.find(word) != std::string::npos; };
    throw InputError(fmt::format("{}. See {} --help.",
                                 printable(says("missing")         ? flag + " needs a value"
                                           : says("flag override") ? "--" + flag + " takes no value"
                                                                   : cause),
                                 invocation));
  }
  std::map<std::string, std::string> values;
  for (const auto& [flag, option] : options) {
    if (option->count() == 0) continue;
    if (option->count() > 1 && !flag->value.empty()) {
      throw InputError(fmt::format("{} is given more than once. Keep one.", long_name(*flag)));
    }
    values[long_name(*flag)] = option->results().front();
  }
  std::vector<std::string> files;
  bool flags_ended = false;
  for (const std::string& word : app.remaining()) {
    if (word == "--" && !std::exchange(flags_ended, true)) continue;
    if (command.files.empty() || (word.starts_with('-') && !flags_ended)) {
      refuse_word(word, invocation, commands);
    }
    files.push_back(word);
  }
  if (files.empty() && !command.files.empty()) {
    throw InputError(fmt::format("no file is given. For example: {}", command.examples.front()));
  }
  return {std::move(values), std::move(files)};
}

Exit dispatch(const std::string& program, const std::vector<Command>& commands,
              std::vector<std::string> words) {
  auto command = commands.begin();
  std::string invocation = program;
  if (!words.empty() && !words.front().starts_with('-')) {
    command = std::find_if(commands.begin() + 1, commands.end(),
                           [&](const Command& other) { return other.name == words.front(); });
    if (command == commands.end()) {
      throw InputError(fmt::format("the subcommand {} is unknown. Choose from: {}.",
                                   in_quotes(words.front()), subcommand_names(commands)));
    }
    invocation += ' ' + command->name;
    words.erase(words.begin());
  }
  const auto asks = [&](const char* flag) { return std::count(words.begin(), words.end(), flag); };
  if (asks("--help") + asks("-h") > 0) {
    print(help_text(invocation, *command, commands));
    return Exit::done;
  }
  if (asks("--version") > 0) {
    print(fmt::format("{} {}\n", program, version));
    return Exit::done;
  }
  if (!command->run) {
    throw InputError(fmt::format("a subcommand must come first. Choose from: {}.\nFor example: {}",
                                 subcommand_names(commands), command->examples.front()));
  }
  return command->run(parse_words(*command, std::move(words), invocation, commands));
}

}  // namespace

int run_program(const std::string& program, const std::vector<Command>& commands, int argc,
                const char* const* argv) {
  // print() then sees a closed pipe as an error code, and the exit code stays that of the result.
  std::signal(SIGPIPE, SIG_IGN);
  try {
    return static_cast<int>(dispatch(program, commands, {argv + 1, argv + argc}));
  } catch (const std::bad_alloc&) {
    print_error("out of memory. Free some, or ask for a smaller model.");
  } catch (const std::exception& error) {
    print_error(error.what());
  }
  return static_cast<int>(Exit::bad_input);
}

}  // namespace deepnorm
