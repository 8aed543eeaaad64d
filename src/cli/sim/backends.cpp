#include <fmt/format.h>

#include "backend/engine.hpp"
#include "cli/output.hpp"
#include "cli/sim/commands.hpp"
#include "formats/json.hpp"
#include "formats/table.hpp"
#include "theory/text.hpp"

namespace deepnorm {
namespace {

std::string status_text(const BackendStatus& status) {
  std::string state = status.built ? "built, but cannot run here: " : "not built: ";
  state += status.reason;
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
  return Json::object({{"name", name_of(status.kind)},
                       {"built", status.built},
                       {"available", status.available},
                       {"target", status.available ? Json(status.targets.front()) : Json()},
                       {"targets", status.targets},
                       {"reason", status.available ? Json() : Json(status.reason)},
                       {"note", status.note}});
}

Exit run_backends(const Arguments& arguments) {
  const BackendUsed chosen = choose_engine({}).used;
  Json::Array list;
  std::string text;
  for (const BackendStatus& status : backend_statuses()) {
    list.push_back(status_json(status));
    text += status_text(status);
  }
  text += fmt::format("\nauto is {}, on {}.\n", name_of(chosen.kind),
                      counted(chosen.threads, "thread"));
  const Json json = Json::object({{"schema", json_schema},
                                  {"command", "backends"},
                                  {"auto", name_of(chosen.kind)},
                                  {"threads", chosen.threads},
                                  {"backends", list}});
  print(arguments.has("--json") ? json.dump() : text);
  return Exit::done;
}

}  // namespace

Command backends_command() {
  return {.name = "backends",
          .summary = "List the back ends: which were built, which can run here, and why not.",
          .examples = {"deepnorm-sim backends"},
          .groups = {{"Output", {json_flag()}}},
          .run = run_backends};
}

}  // namespace deepnorm
