#include <fmt/format.h>

#include "report/simulator/reports.hpp"
#include "support/numbers.hpp"
#include "support/table.hpp"

namespace deepnorm {
namespace {

const char* outcome_word(bool passed) { return passed ? "pass" : "fail"; }

std::string selftest_text(const SelfTest& test) {
  const auto name = [](const TimedProbe& timed) {
    return backend_text(timed.backend, timed.precision);
  };
  std::vector<Row> rows{{"check", "cases", "worst error", "limit", "result"}};
  const auto add = [&](const std::string& what, std::int64_t cases, double error, double limit,
                       bool passed) {
    rows.push_back({what, std::to_string(cases), fmt::format("{:.1e}", error),
                    fmt::format("{:.0e}", limit),
                    toned(outcome_word(passed), passed ? Tone::good : Tone::bad)});
  };
  for (const KernelCheck& check : test.kernels) {
    add(check.kernel, check.cases, check.worst_error, kernel_tolerance, check.passed());
  }
  add("whole probe", test.probe.trials, test.probe_error, probe_tolerance, test.probe_passed());
  std::vector<Row> times;
  for (const TimedProbe& timed : {test.tested, test.peer}) {
    times.push_back({name(timed), counted(timed.backend.threads, "thread"),
                     significant(timed.seconds, 3) + " s"});
  }
  return fmt::format(
      "{}: kernels against the float64 reference, and a probe against {}\n\n{}\n{} of {} "
      "layers:\n{}\n{}: at {} times the speed.\n",
      name(test.tested), name(test.peer), table_text(rows, "lrrrl"),
      counted(test.probe.trials, "trial"), depth_text(test.probe.simulation.model),
      table_text(times, "lr"), outcome_word(test.passed()),
      significant(test.peer.seconds / test.tested.seconds, 2));
}

Json timing_json(const TimedProbe& timed) {
  return {{"name", name_of(timed.backend.kind)},
          {"target", timed.backend.targets.front()},
          {"threads", timed.backend.threads},
          {"precision", name_of(timed.precision)},
          {"seconds", timed.seconds}};
}

std::string status_text(const BackendStatus& status) {
  std::string state =
      (status.built ? "built, but cannot run here: " : "not built: ") + status.reason;
  if (status.available) {
    const std::vector<std::string> others(status.targets.begin() + 1, status.targets.end());
    state = "ready, on " + status.targets.front() +
            (others.empty() ? "" : " (also " + join(others, ", ") + ")");
  }
  constexpr std::size_t indent = 11;
  return wrapped(fmt::format("{:<{}}{}", name_of(status.kind), indent, state), indent) +
         wrapped(std::string(indent, ' ') + status.note, indent);
}

Json status_json(const BackendStatus& status) {
  return {{"name", name_of(status.kind)},
          {"built", status.built},
          {"available", status.available},
          {"target", status.available ? Json(status.targets.front()) : Json()},
          {"targets", status.targets},
          {"reason", status.available ? Json() : Json(status.reason)},
          {"note", status.note}};
}

}  // namespace

Draft selftest_report(const SelfTest& test) {
  const Json kernels = json_list(test.kernels, [&](const KernelCheck& check) {
    return Json{{"name", check.kernel},
                {"cases", check.cases},
                {"error", check.worst_error},
                {"tolerance", kernel_tolerance},
                {"passed", check.passed()}};
  });
  const Json json{{"schema", json_schema},
                  {"command", "selftest"},
                  {"verdict", outcome_word(test.passed())},
                  {"backend", timing_json(test.tested)},
                  {"peer", timing_json(test.peer)},
                  {"kernels", kernels},
                  {"probe", Json::object({{"layers", test.probe.simulation.model.depth()},
                                          {"trials", test.probe.trials},
                                          {"error", test.probe_error},
                                          {"tolerance", probe_tolerance},
                                          {"passed", test.probe_passed()}})}};
  return {selftest_text(test), json, test.passed() ? Status::done : Status::failed};
}

Draft backends_report(const std::vector<BackendStatus>& statuses, const BackendUsed& chosen) {
  Draft draft{"",
              {{"schema", json_schema},
               {"command", "backends"},
               {"auto", name_of(chosen.kind)},
               {"threads", chosen.threads}}};
  for (const BackendStatus& status : statuses) {
    draft.json["backends"].push_back(status_json(status));
    draft.text += status_text(status);
  }
  draft.text += fmt::format("\nauto is {}, on {}.\n", name_of(chosen.kind),
                            counted(chosen.threads, "thread"));
  return draft;
}

}  // namespace deepnorm
