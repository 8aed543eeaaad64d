#include "commands/command.hpp"

#include <algorithm>

#include "audit/mistakes.hpp"
#include "deepnorm/error.hpp"

namespace deepnorm {

std::vector<std::string> warn_about(Arguments& arguments, const Model& model, const Recipe& recipe,
                                    std::vector<std::string> more) {
  for (const std::string& warning : warnings_about(model, recipe)) more.push_back(warning);
  if (ModelConfig* config = arguments.config()) {
    const Constants constants = derive(model, recipe);
    const auto cancels_beta = [&](Side side) {
      const std::optional<NormSites> sites = if_readable([&] { return config->norm_sites(side); });
      return sites && sites->output && scales_branch_weights(constants[side]);
    };
    // A scheme with that norm has a warning of its own.
    if (!recipe.scheme.norm_sites.output && std::ranges::any_of(model.sides(), cancels_beta)) {
      more.push_back(
          "as published, this model has a norm on a branch's output, which cancels beta. " +
          recipe.scheme.name + "'s numbers hold only once those norms are removed.");
    }
  }
  for (const std::string& warning : more) arguments.say("warning", warning);
  return more;
}

Report finish(const Arguments& arguments, Draft draft) {
  arguments.add_config_to(draft.json);
  return draft.finish();
}

Report run(const Command& command, const Request& request, const Listener& listener) {
  if (!command.action || command.examples.empty())
    throw InputError("a command must come from calculator_commands() or simulator_commands().");
  Arguments arguments(command, request, listener);
  try {
    Report report = command.action(arguments);
    report.messages = arguments.send_messages();
    return report;
  } catch (const InputError&) {
    arguments.send_messages();  // What was assumed may be the cause.
    throw;
  }
}

}  // namespace deepnorm
