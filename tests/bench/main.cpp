#include <fmt/format.h>

#include "bench/bench.hpp"
#include "bench/process.hpp"
#include "cli/output.hpp"
#include "cli/program.hpp"
#include "commands/command.hpp"
#include "runtime/engine.hpp"

namespace deepnorm::bench {
namespace {

struct Benchmark {
  WorkloadOptions options{};
  bool kernels_only = false;
  bool scale = false;

  Table table() {
    return section(
        "Options",
        {option("--probe-peer", options.probe_peer, any_text("COMMAND"),
                "Takes LAYERS TRIALS [WIDTH FFN HEADS], and prints its seconds last."),
         option("--train-peer", options.train_peer, any_text("COMMAND"),
                "Takes SCHEME LAYERS LR STEPS WARMUP, and --text FILE for a sweep, and prints its "
                "seconds per step last."),
         option("--baseline", options.baseline, any_text("FILE"),
                "Another build's deepnorm-sim, to take turns with."),
         option("--repeats", options.repeats, whole("N", 1, 99),
                "Turns of each workload and its peer, of which the best counts. Default: 3."),
         option("--only", options.only, any_text("NAME"),
                "Time only the workloads whose names hold this."),
         option("--quick", options.quick, on_or_off(),
                "One turn of the short workloads, with fewer steps, in under a minute."),
         option("--kernels", kernels_only, on_or_off(), "Time the kernels only."),
         option("--scale", scale, on_or_off(),
                "Also time today's block, Muon and the large runs, which take a few minutes.")});
  }

  /// Prints each part as soon as it is done.
  [[nodiscard]] Report run(const Arguments& /*arguments*/) const {
    const BackendUsed used = choose_engine({}).used;
    const auto show = [](const std::string& flags) {
      const Process process = run_simulator(own_simulator(), flags);
      print(fmt::format("$ deepnorm-sim {}\n{}\n", flags, process.output));
      return process.succeeded;
    };
    bool passed = show("--version") && show("backends") && show("selftest");
    const bool has_gpu = backend_statuses().back().available;
    passed = (!has_gpu || show("selftest --backend cuda")) && passed;
    const double one = peak_gflops(1);
    const double all = peak_gflops(used.threads);
    print(
        fmt::format("{}. Multiply-adds peak at {:.0f} GFLOP/s on one thread, and {:.0f} on {}.\n\n",
                    used.targets.front(), one, all, used.threads));
    if (!options.only) print(kernel_table(one) + '\n');
    if (!kernels_only) print(workload_tables(all, used.threads, has_gpu, options));
    if (scale) print(fmt::format("\n{}\n{}", block_table(options), scale_table()));
    print(has_gpu ? "" : "\nCUDA was not tested: the list of back ends above says why.\n");
    Report report;
    report.status = passed ? Status::done : Status::failed;
    return report;
  }
};

}  // namespace

void announce(const std::string& what) { print_message({"timing", what}); }

}  // namespace deepnorm::bench

int main(int argc, char** argv) {
  using namespace deepnorm;
  const Command command = with_handler(
      bench::Benchmark{},
      {"",
       "Run the self-tests, with CUDA's if there is a GPU, and time the kernels and the workloads.",
       {"deepnorm-bench --quick", "deepnorm-bench > report.txt",
        "deepnorm-bench --scale --probe-peer 'python tests/bench/jax_probe.py'"}});
  return run_program("deepnorm-bench", {command}, argc, argv);
}
