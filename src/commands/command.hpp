#pragma once

#include "report/draft.hpp"
#include "settings/settings.hpp"

namespace deepnorm {

/// Completes a command from its handler: a struct of settings, whose table() declares them and
/// whose run() serves a request once they are read.
template <class Handler>
Command with_handler(Handler defaults, Command command) {
  command.flags = defaults.table().flags();
  command.action = [defaults](Arguments& arguments) {
    Handler handler = defaults;
    handler.table().read(arguments);
    return handler.run(arguments);
  };
  return command;
}

/// A report has every form, so this flag is for the command line to act on.
inline Setting json_flag() { return {{{"--json", "", "Print one JSON object and nothing else."}}}; }

/// Says where the recipe is known not to hold, after any `more` warnings, and returns them all.
std::vector<std::string> warn_about(Arguments& arguments, const Model& model, const Recipe& recipe,
                                    std::vector<std::string> more = {});
/// The report, with what was read from --config.
Report finish(const Arguments& arguments, Draft draft);

}  // namespace deepnorm
