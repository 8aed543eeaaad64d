#include "experiment/selftest.hpp"

#include <fmt/format.h>

#include "backend/engine.hpp"
#include "cli/output.hpp"
#include "cli/sim/commands.hpp"
#include "cli/sim/simulation_flags.hpp"
#include "formats/json.hpp"
#include "formats/numbers.hpp"
#include "formats/table.hpp"
#include "report/wording.hpp"
#include "theory/text.hpp"

namespace deepnorm {
namespace {

const char* outcome_word(bool passed) { return passed ? "pass" : "fail"; }

std::string selftest_text(const SelfTest& test) {
  const auto name = [](const TimedProbe& run) { return backend_text(run.backend, run.precision); };
  std::vector<Row> rows{{"check", "cases", "worst error", "limit", "result"}};
  const auto add = [&](const std::string& what, std::int64_t cases, double error, double limit,
                       bool passed) {
    rows.push_back({what, std::to_string(cases), fmt::format("{:.1e}", error),
                    fmt::format("{:.0e}", limit),
                    toned(outcome_word(passed), passed ? Tone::good : Tone::bad, wants_colour())});
  };
  for (const KernelCheck& check : test.kernels) {
    add(check.kernel, check.cases, check.worst_error, kernel_tolerance, check.passed());
  }
  add("whole probe", test.probe.trials, test.probe_error, probe_tolerance, test.probe_passed());
  std::vector<Row> times;
  for (const TimedProbe& run : {test.tested, test.peer}) {
    times.push_back(
        {name(run), counted(run.backend.threads, "thread"), significant(run.seconds, 3) + " s"});
  }
  return fmt::format(
      "{}: kernels against the float64 reference, and a probe against {}\n\n{}\n{} of {} "
      "layers:\n{}\n{}: at {} times the speed.\n",
      name(test.tested), name(test.peer), table_text(rows, "lrrrl"),
      counted(test.probe.trials, "trial"), depth_text(test.probe.simulation.model),
      table_text(times, "lr"), outcome_word(test.passed()),
      significant(test.peer.seconds / test.tested.seconds, 2));
}

Json timing_json(const TimedProbe& run) {
  return Json::object({{"name", name_of(run.backend.kind)},
                       {"target", run.backend.targets.front()},
                       {"threads", run.backend.threads},
                       {"precision", name_of(run.precision)},
                       {"seconds", run.seconds}});
}

Json selftest_json(const SelfTest& test) {
  Json::Array kernels;
  for (const KernelCheck& check : test.kernels) {
    kernels.push_back(Json::object({{"name", check.kernel},
                                    {"cases", check.cases},
                                    {"error", check.worst_error},
                                    {"tolerance", kernel_tolerance},
                                    {"passed", check.passed()}}));
  }
  return Json::object({{"schema", json_schema},
                       {"command", "selftest"},
                       {"verdict", outcome_word(test.passed())},
                       {"backend", timing_json(test.tested)},
                       {"peer", timing_json(test.peer)},
                       {"kernels", kernels},
                       {"probe", Json::object({{"layers", test.probe.simulation.model.depth()},
                                               {"trials", test.probe.trials},
                                               {"error", test.probe_error},
                                               {"tolerance", probe_tolerance},
                                               {"passed", test.probe_passed()}})}});
}

Exit run_selftest(const Arguments& arguments) {
  const SelfTest test =
      self_test(read_execution(arguments), arguments.whole("--layers", 1, max_layers),
                arguments.whole("--trials", 1, max_trials));
  print(arguments.has("--json") ? selftest_json(test).dump() : selftest_text(test));
  return test.passed() ? Exit::done : Exit::failed;
}

}  // namespace

Command selftest_command() {
  return {.name = "selftest",
          .summary = "Check every kernel of a back end against the reference, and time a probe.",
          .examples = {"deepnorm-sim selftest", "deepnorm-sim selftest --backend cuda"},
          .groups = {execution_flags(),
                     {"Probe",
                      {{"--layers", "L", "Of each stack. Default: 24, or 100 on cuda."},
                       {"--trials", "N", "Default: 8, or 256 on cuda."}}},
                     {"Output", {json_flag()}}},
          .run = run_selftest};
}

}  // namespace deepnorm
