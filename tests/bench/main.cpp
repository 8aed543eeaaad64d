#include <fmt/format.h>

#include "backend/engine.hpp"
#include "bench/bench.hpp"
#include "cli/output.hpp"

namespace deepnorm::bench {
namespace {

Exit run_benchmark(const Arguments& arguments) {
  const WorkloadOptions options{static_cast<int>(arguments.whole("--repeats", 1, 99).value_or(3)),
                                arguments.text("--probe-peer"), arguments.text("--train-peer")};
  const BackendUsed used = choose_engine({}).used;
  const double one = peak_gflops(1);
  const double all = peak_gflops(used.threads);
  print(fmt::format("{}. Multiply-adds peak at {:.0f} GFLOP/s on one thread, and {:.0f} on {}.\n\n",
                    used.targets.front(), one, all, used.threads));
  print(kernel_table(one) + '\n');
  if (arguments.has("--kernels")) return Exit::done;
  print(workload_table(all, options));
  if (arguments.has("--scale")) print('\n' + scale_table());
  return Exit::done;
}

}  // namespace
}  // namespace deepnorm::bench

int main(int argc, char** argv) {
  using namespace deepnorm;
  const Command command{
      .name = "",
      .summary = "Time the kernels and the workloads, beside the reference and any peer.",
      .examples = {"tests/bench/run --scale --probe-peer 'python jax_probe.py'"},
      .groups = {{"Options",
                  {{"--probe-peer", "COMMAND",
                    "Takes LAYERS TRIALS [WIDTH FFN HEADS], and prints its seconds last."},
                   {"--train-peer", "COMMAND",
                    "Takes SCHEME LAYERS LR STEPS WARMUP, and prints its seconds per step last."},
                   {"--repeats", "N",
                    "Turns of each workload and its peer, of which the best counts. Default: 3."},
                   {"--kernels", "", "Time the kernels only."},
                   {"--scale", "", "Also time the large runs, which take a few minutes."}}}},
      .run = bench::run_benchmark};
  return run_program("tests/bench/run", {command}, argc, argv);
}
