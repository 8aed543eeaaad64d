#include "formats/config_keys.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "deepnorm/error.hpp"
#include "support/text.hpp"

namespace deepnorm {
namespace {

std::optional<JsonField> at_path(const JsonField& document, std::string_view path) {
  const std::string_view step = path.substr(0, path.find('.'));
  if (!document.has(step)) return std::nullopt;
  std::optional<JsonField> field = document.optional(step);
  return field && step != path ? at_path(*field, path.substr(step.size() + 1)) : field;
}

}  // namespace

std::string ConfigKey::text() const {
  if (value.is_array() && value.items().size() == 1)
    return ConfigKey{path, value.items()[0]}.text();
  if (value.is_array() || value.is_object()) return path;
  const std::string shown = value.is_text() ? value.text() : value.line();
  constexpr std::size_t longest = 40;
  return shown.size() > longest ? path : path + '=' + printable(shown);
}

void ConfigKey::require_resolved() const {
  if (!value.is_text() || value.text().find("${") == std::string::npos) return;
  throw InputError(
      fmt::format("{} is the unresolved reference {}.", value.place(), in_quotes(value.text())));
}

ConfigKeys::ConfigKeys(const JsonField& document, const JsonField& families,
                       const std::vector<std::string>& depths)
    : document_(document) {
  if (!document.is_object()) document.refuse("an object of a model's settings");
  const auto holds_depth = [&](const std::string& scope) {
    return !in_scope(scope, depths, {}).empty() ||
           !in_scope(scope, depths, Side::encoder).empty() ||
           !in_scope(scope, depths, Side::decoder).empty();
  };
  const auto exists = [&](const std::string& scope) {
    const std::optional<JsonField> part = at_path(document, scope);
    return part && part->is_object();
  };
  const std::vector<std::string> towers = texts_of(families["towers"]);
  std::vector<std::string> sections = towers;
  for (const std::string& name : texts_of(families["sections"])) sections.push_back(name);
  // A tower is one model of several, so the keys around it may be another's. It is the model even
  // if it leaves its depth to a default.
  auto chosen = std::find_if(sections.begin(), sections.begin() + std::ssize(towers), exists);
  const bool is_tower = chosen - sections.begin() < std::ssize(towers);
  if (!is_tower) chosen = std::find_if(sections.begin(), sections.end(), holds_depth);
  if (chosen == sections.end()) chosen = std::find_if(sections.begin(), sections.end(), exists);
  if (chosen != sections.end()) section_ = *chosen;
  if (!is_tower && holds_depth("")) {
    // Beside a depth at the top, only the usual names of a model's section count.
    const auto usual = texts_of(families["sections_over_the_top"]);
    const auto found = std::find_if(usual.begin(), usual.end(), exists);
    section_ = found == usual.end() ? "" : *found;
  }
  if (is_tower && (holds_depth(section_) || !holds_depth("")))
    outer_keys_ = texts_of(families["outer_keys"]);
}

bool ConfigKeys::is_outside(const ConfigKey& key) const {
  return !section_.empty() && !key.path.starts_with(section_ + '.');
}

ConfigKey ConfigKeys::shortened(const ConfigKey& key) const {
  if (section_.empty() || is_outside(key)) return key;
  return {key.path.substr(section_.size() + 1), key.value};
}

std::vector<ConfigKey> ConfigKeys::in_scope(const std::string& scope,
                                            const std::vector<std::string>& names,
                                            std::optional<Side> side) const {
  std::vector<ConfigKey> found;
  const std::optional<JsonField> part = scope.empty() ? document_ : at_path(document_, scope);
  if (!part) return found;
  const auto look = [&](const std::string& path) {
    if (const auto value = at_path(*part, path))
      found.push_back({scope.empty() ? path : scope + '.' + path, *value});
  };
  const auto collect = [&](const std::string& path) {
    // NeoX writes num-layers too, and Megatron --num-layers.
    std::string hyphens = path;
    std::replace(hyphens.begin(), hyphens.end(), '_', '-');
    look(path);
    look("--" + hyphens);
    if (hyphens != path) look(hyphens);
  };
  const std::string stack = side ? name_of(*side) : "";
  for (const std::string& name : names) {
    if (!side) {
      collect(name);
      continue;
    }
    for (const char joint : {'_', '.'}) collect(fmt::format("{}{}{}", stack, joint, name));
    if (name.starts_with("num_")) collect("num_" + stack + name.substr(3));
  }
  return found;
}

std::vector<ConfigKey> ConfigKeys::named(const std::vector<std::string>& names,
                                         std::optional<Side> side) const {
  std::vector<ConfigKey> found = in_scope(section_, names, side);
  if (section_.empty()) return found;
  // Bonito describes one layer in a table of its own.
  for (const ConfigKey& key : in_scope(section_ + ".layer", names, side)) found.push_back(key);
  if (!found.empty()) return found;
  found = in_scope("", names, side);
  std::erase_if(found, [&](const ConfigKey& key) {
    return !outer_keys_.empty() && std::ranges::count(outer_keys_, key.path) == 0;
  });
  return found;
}

std::vector<ConfigKey> ConfigKeys::all(
    const std::function<bool(std::string_view)>& is_wanted) const {
  constexpr std::size_t max_keys = 5000;
  constexpr std::size_t longest_name = 64;
  std::size_t seen = 0;
  std::vector<ConfigKey> found;
  const auto add = [&](const auto& add_inner, const JsonField& part, const std::string& prefix,
                       int levels) -> void {
    for (auto& [name, value] : part.members()) {
      if (++seen > max_keys) {
        throw InputError(fmt::format("{} has over {} keys, too many to check in an unknown family.",
                                     document_.place(), max_keys));
      }
      if (name.size() > longest_name) continue;
      ConfigKey key{prefix + printable(name), std::move(value)};
      const bool leads_in = (section_ + '.').starts_with(key.path + '.');
      if (!leads_in && !is_wanted(name)) continue;
      if (key.value.is_object() && (leads_in || (levels > 1 && !is_outside(key))))
        add_inner(add_inner, key.value, key.path + '.', leads_in ? levels : levels - 1);
      if (!leads_in && (outer_keys_.empty() || !is_outside(key))) found.push_back(std::move(key));
    }
  };
  add(add, document_, "", 3);
  return found;
}

std::vector<ConfigKey> ConfigKeys::nearest(const std::vector<std::string>& names,
                                           std::optional<Side> side) const {
  std::vector<ConfigKey> found = named(names, side);
  if (found.empty() && side) found = named(names, {});
  return found;
}

}  // namespace deepnorm
