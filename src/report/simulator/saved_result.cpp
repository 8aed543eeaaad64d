#include "deepnorm/error.hpp"
#include "deepnorm/version.hpp"
#include "report/simulator/reports.hpp"
#include "support/table.hpp"

namespace deepnorm {

Json result_json(const std::string& command, const Json& settings, const BackendUsed& backend,
                 bool partial) {
  const Json machine{{"name", name_of(backend.kind)},
                     {"target", join(backend.targets, ", ")},
                     {"targets", backend.targets},
                     {"threads", backend.threads}};
  return {{"schema", json_schema}, {"command", command}, {"version", version},
          {"settings", settings},  {"backend", machine}, {"partial", partial}};
}

Json shard_json(const std::optional<Shard>& shard) {
  return shard ? Json::object({{"index", shard->index}, {"count", shard->count}}) : Json();
}

Row csv_row(const std::vector<nlohmann::json>& cells) {
  Row row;
  for (const nlohmann::json& cell : cells)
    row.push_back(cell.is_string() ? csv_label(cell) : cell.is_null() ? "" : cell.dump());
  return row;
}

std::string saved_command(const JsonField& document) {
  if (!document.is_object() || !document.optional("command") || !document.optional("results")) {
    throw InputError(
        document.place() +
        " is no saved result. Save one with deepnorm-sim measure, verify, train or sweep, "
        "and --json.");
  }
  require_known_schema(document["schema"]);
  std::string command = document["command"].text();
  if (command != "measure" && command != "verify" && command != "train" && command != "sweep" &&
      (command != "judge" || !document.optional("source"))) {
    document["command"].refuse("measure, verify, judge, train or sweep");
  }
  return command;
}

}  // namespace deepnorm
