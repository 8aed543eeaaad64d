#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <thread>

#include "bench/bench.hpp"
#include "bench/process.hpp"
#include "deepnorm/error.hpp"
#include "support/numbers.hpp"
#include "support/table.hpp"

namespace deepnorm::bench {
namespace {

struct Workload {
  std::string name;
  std::string flags;
  /// Twice the multiply-adds that its products need.
  double operations;
  /// Times are for one of these.
  int steps = 1;
  /// The peer's command, if there is one.
  std::optional<std::string> peer{};
  /// Any bytes serve as text, so a sweep learns those of the program.
  std::vector<std::string> text{};

  [[nodiscard]] Process run(const std::string& more = "",
                            const std::string& program = own_simulator()) const {
    Process process = run_simulator(program, flags + ' ' + more, text);
    process.seconds = process.succeeded ? process.seconds / steps : HUGE_VAL;
    return process;
  }
};

Process succeeded(Process process) {
  if (!process.succeeded) throw InputError("deepnorm-sim failed:\n" + process.output);
  return process;
}

std::optional<std::string> with_arguments(const std::optional<std::string>& peer,
                                          const std::string& arguments) {
  return peer ? std::optional(*peer + ' ' + arguments) : std::nullopt;
}

double encdec_parameters(double layers, double width, double ffn) {
  return layers * (12 * width + 4 * ffn) * width;
}

/// Under SGD it makes three passes, and takes the step through Gram matrices.
Workload encdec_probe(const std::string& name, int layers, int trials, double width, double ffn,
                      int heads, const std::optional<std::string>& peer = {}) {
  const double attention = layers * 3 * width * 10 * 16;
  const double gram = layers * double{tokens} * (22 * width + 4 * ffn);
  return {
      name,
      fmt::format("measure --arch encdec --layers {} --trials {} --width {} --ffn {} --heads {}",
                  layers, trials, width, ffn, heads),
      2.0 * tokens * trials * (3 * encdec_parameters(layers, width, ffn) + attention + gram), 1,
      with_arguments(peer, fmt::format("{} {} {} {} {}", layers, trials, width, ffn, heads))};
}

/// With this many tokens the gradient is formed, so a weight is in five products.
Workload long_probe(int length) {
  return {fmt::format("{} tokens", length),
          fmt::format("measure --arch decoder -M 4 --width 256 --ffn 1024 --heads 4 --trials 2 "
                      "--batch 1 --seq {}",
                      length),
          2.0 * length * 2 * 4 * 256 * (5 * 12 * 256 + 10 * length / 2.0)};
}

std::vector<Workload> workloads(int threads, const WorkloadOptions& options) {
  std::vector<std::string> sweep_peers(threads);
  for (std::string& each : sweep_peers)
    each = fmt::format("{} deepnorm 24 1e-3 40 0 --text '{}' &", options.train_peer.value_or(""),
                       own_simulator());
  const int steps = options.quick ? 10 : 100;
  std::vector<Workload> all{
      encdec_probe("small and deep", 100, 8, 64, 128, 2, options.probe_peer),
      encdec_probe("wide", 18, 2, 512, 2048, 8, options.probe_peer),
      {"a training step",
       fmt::format("train --arch encdec --layers 500 --base-layers 18 --steps {}", steps),
       2.0 * tokens * (3 * encdec_parameters(500, 64, 128) + 500 * 3 * 64 * 6 * 8), steps,
       with_arguments(options.train_peer, "deepnorm 500 5e-4 20 0")},
      {"a sweep's step",
       fmt::format("sweep --arch decoder -M 24 --lrs 1e-3 --steps 150 --trials {}", threads),
       2.0 * 256 * (3 * (24 * 8 * 64 + 256) * 64 + 24 * 64 * 6 * 32),
       150 * threads,
       // The peer is faster too with one run on each core.
       options.train_peer ? std::optional(fmt::format(
                                "({} wait) | awk '{{ s += 1 / $(NF - 1) }} END {{ print 1 / s }}'",
                                fmt::join(sweep_peers, " ")))
                          : std::nullopt,
       {"--text", own_simulator()}},
      long_probe(512)};
  if (options.quick) return all;
  all.push_back(long_probe(2048));
  all.push_back(
      {"width 8192",
       "measure --arch decoder -M 1 --width 8192 --ffn 28672 --heads 64 --activation swiglu "
       "--trials 2 --optimizer adam --train all",
       2.0 * tokens * 2 * 5 * 8192 * (4 * 8192 + 3 * 28672)});
  return all;
}

/// One program's best times for a workload.
struct Best {
  double cold = HUGE_VAL;
  Process warm{};

  /// A virtual machine takes back the pages that have been free for some seconds, so a short run
  /// goes once after a pause, and then three times warm.
  Process take_turn(const Workload& load, const std::string& program, bool quick) {
    if (!quick) std::this_thread::sleep_for(std::chrono::seconds(3));
    Process run = load.run("", program);
    if (!quick) cold = std::min(cold, run.seconds);
    for (int again = run.seconds * load.steps < (quick ? 2 : 4) ? 3 : 0;; --again) {
      if (run.seconds < warm.seconds) warm = run;
      if (again == 0) return run;
      run = load.run("", program);
    }
  }
};

std::string cell(double value) { return value < HUGE_VAL ? significant(value, 3) : "-"; }

}  // namespace

std::string workload_tables(double peak, int threads, bool has_gpu,
                            const WorkloadOptions& options) {
  std::vector<Row> own{
      {"workload", "seconds", "cold", "GFLOP/s", "of peak", "memory", "on the GPU"}};
  std::vector<Row> others{
      {"workload", "baseline", "its memory", "x baseline", "cold", "peer", "x peer"}};
  std::string errors;
  for (const Workload& load : workloads(threads, options)) {
    if (load.name.find(options.only.value_or("")) == std::string::npos) continue;
    Best best;
    Best baseline;
    double peer = HUGE_VAL;
    double gpu = HUGE_VAL;
    // They take turns, so all meet the same disturbances.
    const std::int64_t turns = options.quick ? 1 : options.repeats;
    for (int repeat = 0; repeat < turns; ++repeat) {
      announce(fmt::format("{}, turn {} of {}", load.name, repeat + 1, turns));
      succeeded(best.take_turn(load, own_simulator(), options.quick));
      if (options.baseline) baseline.take_turn(load, *options.baseline, options.quick);
      if (load.peer) peer = std::min(peer, number_from(*load.peer));
      if (!has_gpu) continue;
      const Process run = load.run("--backend cuda");
      gpu = std::min(gpu, run.seconds);
      if (!run.succeeded && repeat == 0) errors += fmt::format("{}: {}", load.name, run.output);
    }
    const double seconds = best.warm.seconds;
    const double gflops = load.operations / seconds / 1e9;
    own.push_back({load.name, cell(seconds), cell(best.cold), fmt::format("{:.0f}", gflops),
                   fmt::format("{:.0f}%", 100 * gflops / peak), bytes_text(best.warm.peak_bytes),
                   cell(gpu)});
    others.push_back({load.name, cell(baseline.warm.seconds),
                      baseline.warm.succeeded ? bytes_text(baseline.warm.peak_bytes) : "-",
                      cell(baseline.warm.seconds / seconds),
                      cell(options.quick ? HUGE_VAL : baseline.cold / best.cold), cell(peer),
                      cell(peer / seconds)});
  }
  const bool compares = options.baseline || options.probe_peer || options.train_peer;
  return table_text(own, "lr") + errors + (compares ? '\n' + table_text(others, "lr") : "");
}

std::string block_table(const WorkloadOptions& options) {
  struct Contender {
    std::string flags;
    /// In the matrices of a layer, over the squared width.
    double parameters = 1;
  };
  std::vector<Row> rows{{"case", "seconds", "against", "seconds", "ratio per parameter"}};
  const auto add = [&](const Row& names, const std::string& command, const Contender& own,
                       const Contender& other) {
    announce(names[0]);
    std::array<double, 2> best{HUGE_VAL, HUGE_VAL};
    for (int turn = 0; turn < 4 * options.repeats; ++turn) {
      const std::string& flags = (turn % 2 == 0 ? own : other).flags;
      const Process run =
          succeeded(run_simulator(own_simulator(), fmt::format("{} {}", command, flags)));
      best.at(turn % 2) = std::min(best.at(turn % 2), run.seconds);
    }
    rows.push_back({names[0], significant(best[0], 3), names[1], significant(best[1], 3),
                    fmt::format("{:.2f}", best[0] / own.parameters / best[1] * other.parameters)});
  };
  // LLaMA 3 8B's ratios: four heads to a key, and a gated branch 3.5 times the width.
  const auto llama = [](int width, int heads) {
    return Contender{
        fmt::format("--ffn {} --heads {} --kv-heads {} --activation swiglu --norm rmsnorm "
                    "--positions rotary --biases none",
                    width * 7 / 2, heads, heads / 4),
        2.5 + 3 * 3.5};
  };
  const std::string narrow = "--arch decoder -M 100 --width 64";
  const std::string broad = "measure --arch decoder -M 24 --width 512 --trials 2";
  add({"LLaMA, width 64", "default block"}, "measure " + narrow, llama(64, 4), {"", 8});
  add({"LLaMA, width 512", "default block"}, broad, llama(512, 8), {"--heads 8", 8});
  add({"LLaMA, training", "default block"}, "train --steps 20 " + narrow, llama(64, 4), {"", 8});
  add({"Muon, width 512", "Adam"}, broad + " --ffn 2048 --heads 8", {"--optimizer muon"},
      {"--optimizer adam"});
  return table_text(rows, "lrlr");
}

std::string scale_table() {
  std::vector<Row> rows{
      {"with --max-memory 2G", "seconds", "memory", "ns per parameter and trial"}};
  const auto add = [&](int layers, int trials, int width, int ffn, const std::string& optimizer) {
    const Workload load = encdec_probe("", layers, trials, width, ffn, std::max(2, width / 64));
    announce(load.flags);
    const Process run = succeeded(load.run("--max-memory 2G --optimizer " + optimizer));
    rows.push_back(
        {fmt::format("{0} + {0} layers, width {1}, {2} x {3}", layers, width, trials, optimizer),
         significant(run.seconds, 3), bytes_text(run.peak_bytes),
         significant(1e9 * run.seconds / encdec_parameters(layers, width, ffn) / trials, 3)});
  };
  for (const char* optimizer : {"sgd", "adam"}) {
    add(18, 2, 512, 2048, optimizer);
    add(500, 1, 512, 2048, optimizer);
  }
  for (const int layers : {100, 1000, 10000}) add(layers, 8, 64, 128, "sgd");
  return table_text(rows, "lr");
}

}  // namespace deepnorm::bench
