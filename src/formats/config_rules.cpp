#include "formats/config_rules.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "deepnorm/error.hpp"
#include "support/lists.hpp"
#include "support/numbers.hpp"
#include "support/text.hpp"

namespace deepnorm {
namespace {

bool lists_family(const JsonField& rule, const std::string& family) {
  return rule.optional("types") && std::ranges::count(split(rule["types"].text(), ' '), family) > 0;
}

bool meets(const ConfigKey& key, const JsonField& wanted) {
  const JsonField& value = key.value;
  if (wanted.is_null()) return false;
  if (wanted.is_text() && wanted.text() == "*") return true;
  key.require_resolved();
  if (value.is_object()) return false;
  if (!wanted.is_text()) return !value.is_array() && value.boolean() == wanted.boolean();
  const std::string& test = wanted.text();
  if (test == ">1")
    return value.is_array() ? value.items().size() > 1 : parse_real(value.line()).value_or(0) > 1;
  const std::vector<JsonField> items = value.one_or_more();
  if (items.empty() || !items.front().is_text()) return false;
  const std::string text = fold_name(items.front().text());
  return std::ranges::any_of(split(test, '|'), [&](std::string_view choice) {
    return choice.starts_with('~') ? text.ends_with(fold_name(choice.substr(1)))
                                   : text == fold_name(choice);
  });
}

}  // namespace

const JsonField& model_families() {
  static const JsonField families = parse_json(model_families_text(), "model_families.json");
  return families;
}

ConfigRules::ConfigRules(const JsonField& document)
    : rules_(model_families()["rules"].items()),
      keys_(document, model_families(), texts_of(rules_.back()["layers"])) {
  const std::vector<ConfigKey> names = keys_.named(texts_of(model_families()["family_keys"]), {});
  if (names.empty() || !names.front().value.is_text()) return;
  for (const unsigned char letter : names.front().value.text()) {
    if (letter != ' ') family_ += static_cast<char>(std::tolower(letter));
  }
  const std::string spelled = family_;
  const std::string key = keys_.shortened(names.front()).path;
  if (const auto alias = model_families()["aliases"].optional(key + '=' + family_))
    family_ = alias->text();
  for (const JsonField& rule : rules_) knows_family_ = knows_family_ || lists_family(rule, family_);
  if (knows_family_) use({names.front().path, parse_json('"' + spelled + '"', "")});
}

void ConfigRules::use(const ConfigKey& key) {
  if (std::ranges::count(used_, key.path, &ConfigKey::path) == 0) used_.push_back(key);
}

std::optional<std::vector<ConfigKey>> ConfigRules::fit(const JsonField& rule,
                                                       std::optional<Side> side) const {
  std::vector<ConfigKey> evidence;
  if (rule.optional("types") && !lists_family(rule, family_)) return std::nullopt;
  if (rule.has("section") && !keys_.section().ends_with(rule["section"].text()))
    return std::nullopt;
  if (!rule.optional("if")) return evidence;
  for (const auto& [names, wanted] : rule["if"].members()) {
    bool is_missing = true;
    const std::size_t before = evidence.size();
    for (const std::string_view name : split(names, '|')) {
      for (const ConfigKey& key : keys_.nearest({std::string(name)}, side)) {
        is_missing = false;
        if (evidence.size() == before && meets(key, wanted)) evidence.push_back(key);
      }
    }
    if (is_missing ? !wanted.is_null() : evidence.size() == before) return std::nullopt;
  }
  return evidence;
}

void ConfigRules::note_contradiction(std::string_view setting, std::optional<Side> side,
                                     std::size_t decider, const Reading& reading) {
  const std::optional<JsonField> subject = model_families()["contested"].optional(setting);
  if (!subject) return;
  const auto witness = [&](const std::vector<ConfigKey>& evidence) {
    return evidence.empty() ? "the family " + family_ : join(evidence, " with ", &ConfigKey::text);
  };
  // A family has one voice: its first rule that fits, which is meant to differ from its default.
  bool family_spoke = rules_[decider].has("types");
  for (std::size_t later = decider + 1; later < rules_.size(); ++later) {
    const JsonField& rule = rules_[later];
    if (!rule.has(setting) || rule.has("hint") || rule[setting].is_array()) continue;
    if (rule.has("types") && family_spoke) continue;
    const std::optional<std::vector<ConfigKey>> evidence = fit(rule, side);
    if (!evidence) continue;
    family_spoke = family_spoke || rule.has("types");
    if (rule[setting].line() == reading.value.line()) continue;
    for (const ConfigKey& key : *evidence) use(key);
    add_once(contradictions_,
             fmt::format("{} and {} contradict each other on {}. The first is followed.",
                         witness(reading.evidence), witness(*evidence), subject->text()));
    return;
  }
}

std::optional<ConfigRules::Reading> ConfigRules::read(std::string_view setting,
                                                      std::optional<Side> side, bool own_only) {
  for (std::size_t index = 0; index < rules_.size(); ++index) {
    const JsonField& rule = rules_[index];
    if (!rule.has(setting)) continue;
    const std::optional<std::vector<ConfigKey>> evidence = fit(rule, side);
    if (!evidence) continue;
    Reading reading{rule[setting], *evidence};
    if (reading.value.is_array()) {
      const std::vector<std::string> names = texts_of(reading.value);
      const auto found = own_only ? keys_.named(names, side) : keys_.nearest(names, side);
      if (found.empty()) continue;
      for (const ConfigKey& other : found) {
        other.require_resolved();
        if (other.value.line() == found.front().value.line()) continue;
        throw InputError(fmt::format("{} is ambiguous: {} and {} disagree.",
                                     keys_.document().place(), found.front().path, other.path));
      }
      reading.value = found.front().value;
      reading.evidence.push_back(found.front());
    }
    for (const ConfigKey& one : reading.evidence) use(one);
    if (reading.value.is_null()) return std::nullopt;
    note_contradiction(setting, side, index, reading);
    return reading;
  }
  return std::nullopt;
}

std::optional<JsonField> ConfigRules::find(std::string_view setting, std::optional<Side> side,
                                           bool own_only) {
  const std::optional<Reading> reading = read(setting, side, own_only);
  return reading ? std::optional(reading->value) : std::nullopt;
}

std::vector<ConfigKey> ConfigRules::find_all(std::string_view setting, Side side) {
  std::vector<ConfigKey> all;
  for (const JsonField& rule : rules_) {
    if (!rule.has(setting) || !fit(rule, side)) continue;
    for (const ConfigKey& key : keys_.nearest(texts_of(rule[setting]), side)) {
      key.require_resolved();
      use(key);
      all.push_back(key);
    }
  }
  return all;
}

bool ConfigRules::has_key(std::string_view setting, std::optional<Side> side) const {
  return !keys_.named(texts_of(rules_.back()[setting]), side).empty();
}

bool family_has(const std::string& family, std::string_view setting) {
  return std::ranges::any_of(model_families()["rules"].items(), [&](const JsonField& rule) {
    return lists_family(rule, family) && rule.has(setting) && rule[setting].boolean();
  });
}

}  // namespace deepnorm
