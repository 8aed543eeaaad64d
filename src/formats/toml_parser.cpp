#include <fmt/format.h>
#include <toml++/toml.h>

#include <algorithm>
#include <cmath>

#include "deepnorm/error.hpp"
#include "formats/config_file.hpp"
#include "formats/json.hpp"
#include "support/text.hpp"

namespace deepnorm {
namespace {

/// toml++ takes quadratic time over dotted keys.
constexpr std::size_t max_toml_bytes = 150'000;

/// The place of the last quote of the string that opens at `at`.
std::size_t last_quote(std::string_view text, std::size_t at) {
  const char quote = text[at];
  const std::string_view marks =
      text.substr(at, text.substr(at, 3) == std::string(3, quote) ? 3 : 1);
  at += marks.size();
  while (at < text.size() && !text.substr(at).starts_with(marks))
    at += text[at] == '\\' && quote == '"' ? 2U : 1U;
  // A string in triple quotes may end in quotes of its own.
  return marks.size() == 1 ? at : std::min(text.find_first_not_of(quote, at), text.size()) - 1;
}

/// toml++ limits the nesting of brackets, but a long dotted key overflows its stack.
void require_short_keys(std::string_view text, const std::string& source) {
  std::size_t dots = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '"' || letter == '\'') at = last_quote(text, at);
    if (letter == '#') at = std::min(text.find('\n', at), text.size());
    if (letter == '#' || letter == '\n' || letter == ',' || letter == '=') dots = 0;
    if (letter == '.') require_nesting(++dots, source);
  }
}

nlohmann::json from_toml(const toml::node& node, std::size_t level, const std::string& source) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* whole = node.as_integer()) return whole->get();
  if (const auto* truth = node.as_boolean()) return truth->get();
  if (const auto* real = node.as_floating_point()) {
    if (std::isfinite(real->get())) return real->get();
    return fmt::format("{}", real->get());
  }
  if (node.is_value()) return "a date or time";
  require_nesting(level, source);
  nlohmann::json json = node.is_table() ? nlohmann::json::object() : nlohmann::json::array();
  if (const toml::table* table = node.as_table()) {
    for (const auto& [key, value] : *table)
      json[std::string(key.str())] = from_toml(value, level + 1, source);
  } else {
    for (const toml::node& item : *node.as_array())
      json.push_back(from_toml(item, level + 1, source));
  }
  return json;
}

}  // namespace

JsonField parse_toml(std::string_view text, const std::string& source) {
  require_config_size(text, source, "TOML", max_toml_bytes, max_toml_bytes);
  require_short_keys(text, source);
  try {
    return JsonField(
        {source, std::make_shared<nlohmann::json>(from_toml(toml::parse(text), 1, source))});
  } catch (const toml::parse_error& error) {
    throw InputError(fmt::format("{} is not valid TOML at line {}: {}.", source,
                                 error.source().begin.line,
                                 printable(error.description().substr(0, 200))));
  }
}

}  // namespace deepnorm
