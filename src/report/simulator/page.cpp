#include <fmt/format.h>

#include "report/simulator/figure.hpp"

namespace deepnorm {
namespace {

constexpr const char* page_head = R"(<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 Helvetica, Arial, sans-serif; color: #222; background: #fff;
       max-width: 1320px; margin: 1.5em auto; padding: 0 1em; overflow-wrap: anywhere }
section + section { border-top: 1px solid #bbb; margin-top: 2em }
h1 { font-size: 1.4em } h2 { font-size: 1.05em; margin-bottom: .4em }
.row { display: flex; flex-wrap: wrap; gap: 1em 2em; align-items: flex-start }
svg { max-width: 100%; height: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: .5em 0 }
th, td { text-align: left; padding: .15em 1em .15em 0; border-bottom: 1px solid #e4e4e4;
         max-width: 22em }
dl { display: flex; flex-wrap: wrap; gap: .2em 1.6em; margin: 0 }
dt, dd { display: inline; margin: 0 } dt { color: #555 }
pre { white-space: pre-wrap; background: #f4f4f4; padding: .7em; margin: 0 }
</style>
)";

std::string table_html(const std::vector<Row>& rows) {
  std::string html = "<table>\n";
  for (const Row& row : rows) {
    html += "<tr>";
    for (const std::string& cell : row) {
      html += fmt::format("<{0}>{1}</{0}>", &row == &rows.front() ? "th" : "td", escaped(cell));
    }
    html += "</tr>\n";
  }
  return html + "</table>\n";
}

std::string section_html(const Figure& figure) {
  const auto paragraph = [](const std::string& text) { return "<p>" + escaped(text) + "</p>\n"; };
  const bool has_answer = !figure.answer.empty();
  std::string html = fmt::format("<section>\n<h1>{}</h1>\n{}<div class=\"row\">\n",
                                 escaped(has_answer ? figure.answer : figure.title),
                                 has_answer ? paragraph(figure.title) : "");
  html += main_svg({figure}) + table_html(figure.tables.front()) + "</div>\n";
  html += join(figure.notes, "", paragraph) + "<div class=\"row\">\n";
  for (std::size_t i = 1; i < figure.plots.size() && !figure.is_grid; ++i)
    html += plot_svg(figure.plots[i]);
  for (std::size_t i = 1; i < figure.tables.size(); ++i) html += table_html(figure.tables[i]);
  html += "</div>\n<h2>Settings</h2>\n<dl>\n";
  for (const Row& row : figure.settings) {
    html += fmt::format("<div><dt>{}</dt> <dd>{}</dd></div>\n", escaped(row[0]), escaped(row[1]));
  }
  if (figure.commands.empty()) return html + "</dl>\n</section>\n";
  html += "</dl>\n<h2>To reproduce</h2>\n<pre>";
  for (const std::string& command : figure.commands) html += escaped(command) + '\n';
  return html + "</pre>\n</section>\n";
}

}  // namespace

std::string page_html(const std::vector<Figure>& figures) {
  std::string html = fmt::format("{}<title>deepnorm {}</title>\n</head>\n<body>\n", page_head,
                                 escaped(figures.size() == 1 ? figures.front().title : "report"));
  for (const Figure& figure : figures) html += section_html(figure);
  return html + "</body>\n</html>\n";
}

}  // namespace deepnorm
