#include "cli/sim/result_output.hpp"

#include <filesystem>

#include "cli/config_flag.hpp"
#include "cli/output.hpp"
#include "deepnorm/error.hpp"
#include "formats/files.hpp"
#include "report/figure.hpp"
#include "report/probe_report.hpp"
#include "theory/text.hpp"

namespace deepnorm {
namespace {

void require_distinct(const std::string& output, const std::vector<std::string>& others) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  const auto resolved = [&](const std::string& path) {
    return fs::weakly_canonical(fs::absolute(path, ignored), ignored);
  };
  for (const std::string& other : others) {
    if (resolved(output).empty() || resolved(output) != resolved(other)) continue;
    throw InputError(in_quotes(output) +
                     " is named twice, and would be overwritten. Choose another "
                     "name for the output.");
  }
}

}  // namespace

FlagGroup result_flags() {
  return {"Output",
          {json_flag(),
           {"--csv", "", "Print one row for each point, or each step."},
           {"--html", "FILE", "Also write a self-contained page, with plots."},
           {"--svg", "FILE", "Also write the main plot."}}};
}

void check_result_flags(const Arguments& arguments) {
  arguments.forbid_together("--json", "--csv");
  std::vector<std::string> taken = arguments.files();
  if (const ModelConfig* config = given_config(arguments)) taken.push_back(config->path());
  if (const auto scheme = arguments.text("--scheme")) taken.push_back(*scheme);
  const std::string compared = arguments.text("--compare").value_or("");
  for (const std::string_view scheme : split(compared, ',')) taken.emplace_back(scheme);
  for (const char* flag : {"--output", "--html", "--svg"}) {
    const std::optional<std::string> path = arguments.text(flag);
    if (!path) continue;
    require_writable(*path);
    require_distinct(*path, taken);
    taken.push_back(*path);
  }
}

void deliver(const Arguments& arguments, const Json& json, const std::function<std::string()>& csv,
             const std::function<std::string(bool colour)>& text) {
  print(arguments.has("--json") || arguments.has("--shard") ? json.dump()
        : arguments.has("--csv")                            ? csv()
                                                            : text(wants_colour()));
  if (!arguments.has("--html") && !arguments.has("--svg")) return;
  const Figure figure = figure_of(JsonField(json, "the result"));
  if (const auto path = arguments.text("--html")) write_file(*path, page_html({figure}));
  if (const auto path = arguments.text("--svg")) write_file(*path, plot_svg(figure.plots.front()));
}

Exit deliver(const Arguments& arguments, const ProbeResult& result) {
  deliver(
      arguments, probe_json(result), [&] { return probe_csv(result); },
      [&](bool colour) { return probe_text(result, colour); });
  if (result.partial) return Exit::interrupted;
  const std::optional<Judgement>& judgement = result.series.front().judgement;
  if (!judgement || judgement->verdict == Verdict::bounded) return Exit::done;
  return judgement->verdict == Verdict::grows ? Exit::failed : Exit::inconclusive;
}

}  // namespace deepnorm
