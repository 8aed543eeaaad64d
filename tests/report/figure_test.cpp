#include "report/simulator/figure.hpp"

#include <filesystem>

#include "formats/files.hpp"
#include "formats/scheme_json.hpp"
#include "report/simulator/plot.hpp"
#include "report/simulator/reports.hpp"
#include "support/catch.hpp"
#include "support/process.hpp"

namespace deepnorm::test {
namespace {

JsonField saved(const std::string& path) { return read_json_file(path, max_result_bytes); }

TEST_CASE("files of every stored format, from every version, open whole") {
  int versions = 0;
  for (const auto& entry : std::filesystem::directory_iterator(source_path("tests/fixtures"))) {
    const std::string folder = entry.path().string() + '/';
    if (!entry.path().filename().string().starts_with("schema-")) continue;
    ++versions;
    CHECK(load_scheme(folder + "scheme.json").alpha.power == 0.5);
    const JsonField whole = saved(folder + "verify.json");
    const JsonField merged =
        parse_json(merge_report({folder + "shard-1.json", folder + "shard-2.json"}).json, "merged");
    const JsonField first = whole["results"].items().at(0);
    CHECK_CLOSE(merged["results"].items().at(0)["slope"].number(), first["slope"].number(), 1e-12);
    CHECK(merged["settings"]["optimizer"].text() == "adam");
    CHECK(read_scheme(merged["settings"]["recipes"].items().at(0)["definition"], "") ==
          load_scheme(folder + "scheme.json"));
    for (const char* name : {"measure.json", "verify.json", "train.json"}) {
      const JsonField document = saved(folder + name);
      for (const Plot& plot : figure_of(document).plots) {
        CHECK(plot.lines.size() == document["results"].items().size());
        CHECK(plot.lines.front().points.back().y > 0);
      }
    }
  }
  CHECK(versions > 0);
}

TEST_CASE("0.2.0's sweeps, verdicts and narrowed shards open whole") {
  const std::string folder = source_path("tests/fixtures/sweeps-1/");
  const auto merged = [&](const std::vector<std::string>& paths) {
    return parse_json(merge_report(paths).json, "merged");
  };
  const JsonField sweep = saved(folder + "sweep.json");
  const JsonField joined = merged({folder + "sweep-shard-1.json", folder + "sweep-shard-2.json"});
  for (const int point : {0, 1}) {
    const auto of = [&](const JsonField& result) {
      return result["results"].items().at(0)["points"].items().at(point)["runs"].line();
    };
    CHECK(of(joined) == of(sweep));
  }
  for (const JsonField& document : {sweep, saved(folder + "judge.json")})
    CHECK(figure_of(document).plots.at(0).lines.at(0).points.size() == 2);
  const JsonField narrowed = merged({folder + "narrow-shard.json"})["settings"];
  CHECK(narrowed["width"].number() == 64);
  CHECK(narrowed["narrowed_from"].number() == 512);
}

TEST_CASE("the drawn line has the fitted slope, and passes through the points' centre") {
  const JsonField document = saved(source_path("tests/fixtures/schema-1/verify.json"));
  const PlotLine line = figure_of(document).plots.at(0).lines.at(0);
  const double slope = std::log(line.fit.back().y / line.fit.front().y) /
                       std::log(line.fit.back().x / line.fit.front().x);
  CHECK_CLOSE(slope, document["results"].items()[0]["slope"].number(), 1e-9);
  double residuals = 0;
  for (std::size_t i = 0; i < line.points.size(); ++i) {
    residuals += std::log(line.points[i].y / line.fit.at(i).y);
  }
  CHECK(std::abs(residuals) < 1e-12);
}

TEST_CASE("a log axis puts equal ratios at equal distances, with round ticks") {
  const Axis axis({0.1, 0, no_value, 1000}, true, 0, 100);
  CHECK_CLOSE(axis.pixel(10), 50, 1e-12);
  CHECK_CLOSE(axis.pixel(1000) - axis.pixel(100), axis.pixel(1) - axis.pixel(0.1), 1e-12);
  CHECK(axis.ticks() == std::vector<double>{0.1, 1, 10, 100, 1000});
  CHECK(Axis({7}, true, 0, 100).ticks() == std::vector<double>{5, 10, 20});
}

TEST_CASE("missing values leave gaps and are counted, and labels stay text") {
  const std::string svg =
      plot_svg({.title = "t",
                .x_label = "x",
                .y_label = "y",
                .lines = {{"</text><script>", {{1, 2}, {2}, {3, 0}, {4, HUGE_VAL}}}, {"none"}}});
  CHECK_CONTAINS(svg, "(3 missing or 0)");
  CHECK_CONTAINS(svg, "none (no values)");
  for (const char* part : {"<script", "nan", "inf"}) CHECK(svg.find(part) == std::string::npos);
}

}  // namespace
}  // namespace deepnorm::test
