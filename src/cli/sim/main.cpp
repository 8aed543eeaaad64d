#include "cli/sim/commands.hpp"

int main(int argc, char** argv) {
  using namespace deepnorm;
  const Command program{
      .name = "",
      .summary = "Run random Transformer stacks, and measure how far a training step moves them.",
      .examples = {"deepnorm-sim verify --arch encdec -N 100 -M 100",
                   "deepnorm-sim train --arch encdec -N 18 -M 18 --compare postln",
                   "deepnorm-sim verify --help"},
      .groups = {},
      .run = {}};
  return run_program(
      "deepnorm-sim",
      {program, measure_command(), verify_command(), merge_command(), train_command(),
       vector_command(), report_command(), backends_command(), selftest_command()},
      argc, argv);
}
