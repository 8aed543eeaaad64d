#include "cli/config_flag.hpp"

#include <fmt/format.h>

#include <set>

#include "cli/output.hpp"
#include "theory/text.hpp"

namespace deepnorm {
namespace {

bool is_news(const std::string& text) {
  static std::set<std::string> said;
  return said.insert(text).second;
}

std::string key_text(const std::string& key, const Json& value) {
  const JsonField field(value, "");
  if (field.is_array() && field.items().size() == 1) return key_text(key, field.items()[0].json());
  if (field.is_array() || field.is_object()) return key;
  const std::string text = field.is_text() ? field.text() : value.line();
  constexpr std::size_t longest = 40;
  return text.size() > longest ? key : key + '=' + printable(text);
}

}  // namespace

ModelConfig* given_config(const Arguments& arguments) {
  static std::map<std::string, ModelConfig> configs;
  const std::optional<std::string> path = arguments.text("--config");
  return path ? &configs.try_emplace(*path, *path).first->second : nullptr;
}

void note_once(const std::string& note) {
  if (is_news(note)) print_note(note);
}

void report_config(const Arguments& arguments) {
  const ModelConfig* config = given_config(arguments);
  if (config == nullptr) return;
  std::vector<std::string> keys;
  for (const auto& [key, value] : std::get<Json::Object>(config->rules().used().value())) {
    if (is_news(key)) keys.push_back(key_text(key, value));
  }
  if (!keys.empty()) {
    print_note(fmt::format("from {}: {}.", in_quotes(config->path()), join(keys, ", ")));
  }
  for (const std::string& assumption : config->assumptions()) note_once(assumption);
}

void add_config_json(const Arguments& arguments, Json& result) {
  const ModelConfig* config = given_config(arguments);
  if (config == nullptr) return;
  const std::string& family = config->rules().family();
  result["config"] = Json::object({{"file", config->path()},
                                   {"family", family.empty() ? Json() : Json(family)},
                                   {"keys", config->rules().used()},
                                   {"assumptions", config->assumptions()}});
}

}  // namespace deepnorm
