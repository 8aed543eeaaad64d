#include "cli/model_flags.hpp"
#include "cli/sim/commands.hpp"
#include "cli/sim/progress.hpp"
#include "cli/sim/result_output.hpp"
#include "cli/sim/simulation_flags.hpp"
#include "report/training_report.hpp"

namespace deepnorm {
namespace {

Exit run_train(const Arguments& arguments) {
  check_result_flags(arguments);
  TrainingSettings settings(read_model(arguments));
  settings.simulation = read_simulation(arguments, settings.simulation, "none");
  settings.learning_rate = arguments.positive("--lr").value_or(settings.learning_rate);
  settings.steps = arguments.whole("--steps", 1, max_steps).value_or(settings.steps);
  settings.warmup = arguments.whole("--warmup", 0, max_steps).value_or(settings.warmup);
  const TrainingResult result = [&] {
    ProgressDisplay display;
    return train(settings, read_execution(arguments), display.callback());
  }();
  deliver(
      arguments, training_json(result), [&] { return training_csv(result); },
      [&](bool colour) { return training_text(result, colour); });
  return result.partial ? Exit::interrupted : Exit::done;
}

}  // namespace

Command train_command() {
  return {.name = "train",
          .summary = "Train the stacks to reverse a sequence, and say whether they learn or stall.",
          .examples = {"deepnorm-sim train --arch encdec -N 18 -M 18 --compare postln",
                       "deepnorm-sim train --arch encdec -N 500 -M 500 --base-layers 18",
                       "deepnorm-sim train --arch decoder -M 12 --scheme postln --warmup 100"},
          .groups = simulation_flags(
              TrainingSettings(Model{}).simulation, "none",
              {{"--lr", "X", "The learning rate. Default: 5e-4."},
               {"--steps", "N", "Optimizer steps. Default: 300."},
               {"--warmup", "N", "Steps over which the rate rises from 0. Default: 0."}}),
          .run = run_train};
}

}  // namespace deepnorm
