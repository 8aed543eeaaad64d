#include "cli/sim/commands.hpp"
#include "cli/sim/result_output.hpp"
#include "report/probe_report.hpp"

namespace deepnorm {

Command merge_command() {
  return {.name = "merge",
          .summary = "Join the JSON of shards into what the whole run would have printed.",
          .examples = {"deepnorm-sim merge shard-*.json",
                       "deepnorm-sim merge shard-*.json --json --html report.html"},
          .groups = {result_flags()},
          .files = "Every shard of one run, from measure or verify with --shard.",
          .run = [](const Arguments& arguments) {
            check_result_flags(arguments);
            return deliver(arguments, merge_shards(arguments.files()));
          }};
}

}  // namespace deepnorm
