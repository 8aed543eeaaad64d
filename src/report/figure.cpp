#include "report/figure.hpp"

#include <cmath>

#include "deepnorm/error.hpp"
#include "formats/numbers.hpp"
#include "report/settings_json.hpp"
#include "theory/text.hpp"

namespace deepnorm {
namespace {

std::string setting_text(const JsonField& field) {
  if (field.is_text()) return field.text();
  std::vector<std::string> parts;
  if (field.is_array()) {
    for (const JsonField& item : field.items()) parts.push_back(setting_text(item));
  } else if (field.is_object()) {
    for (const auto& [key, member] : field.members()) {
      if (!member.is_null()) parts.push_back(key + ' ' + setting_text(member));
    }
  } else if (!field.is_null()) {
    parts.push_back(field.json().line());
  }
  return join(parts, ", ");
}

}  // namespace

std::string cell_text(double value) { return std::isnan(value) ? "-" : significant(value, 3); }

Figure figure_of(const JsonField& document) {
  const std::string command = saved_command(document);
  if (document.optional("shard")) {
    throw InputError(document.place() +
                     " is one shard of a run. Join them first: deepnorm-sim merge FILE... --json");
  }
  Figure figure = command == "train" ? training_figure(document) : ladder_figure(document);
  if (const auto partial = document.optional("partial"); partial && partial->boolean()) {
    figure.notes.insert(figure.notes.begin(), "Partial: the run was interrupted.");
    for (Plot& plot : figure.plots) plot.title += " (partial)";
  }
  for (const std::string& caveat : read_simulation(document["settings"]).caveats) {
    figure.notes.push_back("Note: " + caveat);
  }
  for (const auto& [key, field] : document["settings"].members()) {
    const std::string text = key == "recipes" || key == "caveats" ? "" : setting_text(field);
    if (!text.empty()) figure.settings.push_back({key, text});
  }
  figure.settings.push_back({"instruction set", setting_text(document["backend"]["target"])});
  figure.settings.push_back({"version", setting_text(document["version"])});
  figure.commands = reproducing_commands(document);
  return figure;
}

}  // namespace deepnorm
