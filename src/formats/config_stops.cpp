#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "deepnorm/error.hpp"
#include "formats/config_rules.hpp"
#include "support/numbers.hpp"
#include "support/text.hpp"

namespace deepnorm {
namespace {

using Words = std::vector<std::string>;

/// "attn.useGLU" has the words attn, use and glu, and "LSTMModel" has lstm and model.
Words words_in(std::string_view text) {
  Words words;
  unsigned char last = 0;
  for (std::size_t i = 0; i < std::min<std::size_t>(text.size(), 200); ++i) {
    const auto letter = static_cast<unsigned char>(text[i]);
    if (std::isalpha(letter)) {
      const bool leads = i + 1 < text.size() && text[i + 1] >= 'a' && text[i + 1] <= 'z';
      if (!std::isalpha(last) || (std::isupper(letter) && (std::islower(last) || leads)))
        words.emplace_back();
      words.back() += static_cast<char>(std::tolower(letter));
    }
    last = letter;
  }
  return words;
}

bool shares(const Words& words, const Words& list) {
  return std::find_first_of(words.begin(), words.end(), list.begin(), list.end()) != words.end();
}

Words listed(const JsonField& list) {
  const std::vector<std::string_view> parts = split(list.text(), ' ');
  return {parts.begin(), parts.end()};
}

/// A setting that is switched off bears on nothing, unless the row looks for that. One that is a
/// reference may be anything.
bool is_suspect(const JsonField& value, const JsonField& row) {
  if (value.is_null()) return false;
  const std::string line = value.is_object() ? "" : value.line();
  if (line.find("${") != std::string::npos) return !row.has("value");
  if (row.has("above")) return parse_real(line).value_or(0) > row["above"].number();
  const Words words = words_in(line);
  const bool is_off = words == Words{"false"} || words == Words{"none"};
  if (row.has("off")) return is_off;
  if (is_off || parse_real(line) == 0) return false;
  if (row.has("value")) return shares(words, listed(row["value"]));
  if (!row.has("plain")) return true;
  const Words plain = listed(row["plain"]);
  const auto is_foreign = [&](const std::string& word) { return !shares({word}, plain); };
  return value.is_text() && std::ranges::any_of(words, is_foreign);
}

}  // namespace

std::vector<ConfigKey> ConfigRules::unread(Side side) const {
  std::vector<ConfigKey> read = used_;
  // The shared names are understood, even where another key or a flag sets them aside.
  for (const JsonField& rule : {rules_[rules_.size() - 2], rules_.back()}) {
    for (const auto& [setting, names] : rule.members()) {
      if (!names.is_array()) continue;
      for (const std::optional<Side> own : {std::optional(side), std::optional<Side>()})
        for (const ConfigKey& key : keys_.named(texts_of(names), own)) read.push_back(key);
    }
  }
  Words others = listed(model_families()["other_parts"]);
  others.push_back(name_of(side == Side::encoder ? Side::decoder : Side::encoder));
  std::vector<ConfigKey> all =
      keys_.all([&](std::string_view name) { return !shares(words_in(name), others); });
  std::erase_if(all, [&](const ConfigKey& key) {
    return std::ranges::count(read, key.path, &ConfigKey::path) > 0;
  });
  return all;
}

void ConfigRules::require_whole(const std::string& own_name) const {
  const Words others = listed(model_families()["other_parts"]);
  for (const std::string& path : keys_.document().included_keys()) {
    // Neither the model's own section nor Lightning's wrapper names another part.
    const std::string own = keys_.shortened({path, keys_.document()}).path;
    const auto is_other = [&](std::string_view key) {
      return key != "init_args" && shares(words_in(key), others);
    };
    if (std::ranges::any_of(split(own, '.'), is_other)) continue;
    throw InputError(fmt::format(
        "{} takes {} from another file, which may change the model and is not read. Give one file "
        "with the keys of both, or remove the key if this file describes the whole model.",
        keys_.document().place(), in_quotes(path)));
  }
  for (const JsonField& row : model_families()["includes"].items()) {
    if (!fit(row, {})) continue;
    Words harmless = listed(row["harmless"]);
    harmless.push_back(own_name);
    const auto names_a_file = [&](const JsonField& name) {
      return name.is_text() && !name.text().empty() &&
             !shares({name.text().substr(name.text().rfind('/') + 1)}, harmless);
    };
    // In Hydra's `group: name`, the group says which part of the config the file sets.
    const auto sets_the_model = [&](const JsonField& item) {
      if (!item.is_object()) return names_a_file(item);
      return std::ranges::any_of(item.members(), [&](const auto& member) {
        const Words group = words_in(member.first);
        return !shares(group, others) && !shares(group, harmless) &&
               std::ranges::any_of(member.second.one_or_more(), &JsonField::is_text);
      });
    };
    for (const std::string& name : listed(row["key"])) {
      std::vector<ConfigKey> found = keys_.named({name}, {});
      if (const auto top = keys_.document().optional(name)) found.push_back({name, *top});
      for (const ConfigKey& key : found) {
        // A mapping holds its values itself, as under a YAML anchor.
        if (key.value.is_object() || std::ranges::none_of(key.value.one_or_more(), sets_the_model))
          continue;
        throw InputError(fmt::format(
            "{} has {}, which names another file. That file may change the model, and is not read. "
            "Give {}, or remove the key if this file describes the whole model.",
            keys_.document().place(), key.text(), row["give"].text()));
      }
    }
  }
}

void ConfigRules::require_settled(std::string_view setting, Side side, bool is_given) const {
  const auto stop = [&](const ConfigKey& key, const std::string& why) {
    throw InputError(fmt::format("{} has {}, {}.", keys_.document().place(), key.text(), why));
  };
  std::vector<JsonField> rows;
  for (const JsonField& row : model_families()["stops"].items()) {
    if (!shares({std::string(setting)}, listed(row["for"]))) continue;
    const std::optional<std::vector<ConfigKey>> evidence = fit(row, side);
    if (!evidence) continue;
    if (row.has("why")) stop(evidence->front(), row["why"].text());
    if (!knows_family_ && (!is_given || row.has("always"))) rows.push_back(row);
  }
  if (rows.empty()) return;
  const std::vector<ConfigKey> keys = unread(side);
  std::vector<Words> names;
  names.reserve(keys.size());
  for (const ConfigKey& key : keys) names.push_back(words_in(keys_.shortened(key).path));
  // More values than any model has layers are not read one by one.
  int patience = 10'000;
  for (const JsonField& row : rows) {
    std::vector<Words> groups;
    for (const JsonField& group : row["key"].items()) groups.push_back(listed(group));
    const Words exceptions = row.has("unless") ? listed(row["unless"]) : Words{};
    const Words allowed = row.has("only") ? listed(row["only"]) : Words{};
    const auto is_foreign = [&](const std::string& word) { return !shares({word}, allowed); };
    for (std::size_t index = 0; index < keys.size(); ++index) {
      const ConfigKey& key = keys[index];
      const auto has_one = [&](const Words& group) { return shares(names[index], group); };
      if (!std::all_of(groups.begin(), groups.end(), has_one) || has_one(exceptions)) continue;
      if (!allowed.empty() && std::ranges::any_of(names[index], is_foreign)) continue;
      for (const JsonField& item : key.value.one_or_more()) {
        if (--patience > 0 && !is_suspect(item, row)) continue;
        stop(key,
             fmt::format("which deepnorm cannot read in an unknown family, and which may set {}",
                         model_families()["subjects"][setting].text()));
      }
    }
  }
}

}  // namespace deepnorm
