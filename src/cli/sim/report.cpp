#include "cli/sim/commands.hpp"
#include "cli/sim/result_output.hpp"
#include "deepnorm/error.hpp"
#include "formats/files.hpp"
#include "report/figure.hpp"
#include "report/settings_json.hpp"
#include "theory/text.hpp"

namespace deepnorm {
namespace {

Exit run_report(const Arguments& arguments) {
  const std::optional<std::string> page = arguments.text("--output");
  const std::optional<std::string> picture = arguments.text("--svg");
  if (!page && !picture) throw InputError("no output is named. Add -o report.html, or --svg FILE.");
  if (picture && arguments.files().size() > 1) {
    throw InputError("--svg draws one result. Give one file, or use -o for a page of several.");
  }
  check_result_flags(arguments);
  std::vector<Figure> figures;
  for (const std::string& path : arguments.files()) {
    const Json document = read_json_file(path, max_result_bytes);
    figures.push_back(figure_of(JsonField(document, in_quotes(path))));
  }
  if (page) write_file(*page, page_html(figures));
  if (picture) write_file(*picture, plot_svg(figures.front().plots.front()));
  return Exit::done;
}

}  // namespace

Command report_command() {
  return {.name = "report",
          .summary = "Draw saved JSON results as one self-contained page.",
          .examples = {"deepnorm-sim report verify.json train.json -o report.html",
                       "deepnorm-sim report verify.json --svg ladder.svg"},
          .groups = {{"Output",
                      {{"-o,--output", "FILE", "The HTML page to write."},
                       {"--svg", "FILE", "The main plot of a single result."}}}},
          .files = "Results saved with --json from measure, verify, merge or train.",
          .run = run_report};
}

}  // namespace deepnorm
