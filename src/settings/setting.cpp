#include "settings/setting.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "deepnorm/error.hpp"
#include "support/numbers.hpp"

namespace deepnorm {
namespace {

/// A value as it is typed after its flag; empty if it is null or an empty list.
std::string typed(const Json& value) {
  if (value.is_string()) return value;
  return value.is_number() ? json_text(value) : join(value, ",", typed);
}

}  // namespace

std::string flag_of(std::string key) {
  std::replace(key.begin(), key.end(), '_', '-');
  return "--" + key;
}

Setting saved(Setting option, const std::string& key, Json schema, bool may_be_null,
              const std::function<Json()>& value,
              const std::function<void(const JsonField&)>& set) {
  std::string& help = option.flags.front().help;
  if (help.find("Default") == std::string::npos) help += " Default: " + typed(value()) + '.';
  option.schema[key] =
      may_be_null ? Json{{"anyOf", {schema, {{"type", "null"}}}}} : std::move(schema);
  option.save = [=](Json& json) { json[key] = value(); };
  option.load = [=](const JsonField& json) {
    if (!may_be_null || json.optional(key)) set(json[key]);
  };
  // Every word is rebuilt from a parsed value, so nothing in a file can reach the reader's shell.
  option.reproduce = [=](Script& script) {
    if (!typed(value()).empty()) script.back() += ' ' + flag_of(key) + ' ' + typed(value());
  };
  return option;
}

Table section(const std::string& title, std::vector<Setting> settings) {
  for (Setting& setting : settings) {
    for (Flag& flag : setting.flags) flag.section = title;
  }
  return {std::move(settings)};
}

Table operator+(Table first, Table more) {
  std::move(more.settings.begin(), more.settings.end(), std::back_inserter(first.settings));
  return first;
}

Table Table::without(const std::vector<std::string>& names) const {
  Table table = *this;
  for (Setting& setting : table.settings) {
    std::erase_if(setting.flags, [&](const Flag& f) { return std::ranges::count(names, f.name); });
  }
  return table;
}

std::vector<Flag> Table::flags() const {
  std::vector<Flag> all;
  for (const Setting& each : settings) all.insert(all.end(), each.flags.begin(), each.flags.end());
  return all;
}

void Table::read(Arguments& arguments) const {
  for (const Setting& each : settings) {
    if (each.read) each.read(arguments);
  }
}

Json Table::save() const {
  Json json = Json::object();
  for (const Setting& each : settings) {
    if (each.save) each.save(json);
  }
  return json;
}

void Table::load(const JsonField& saved) const {
  for (const Setting& each : settings) {
    if (each.load && (each.is_in_every_file || saved.optional(each.schema.begin().key())))
      each.load(saved);
  }
}

Script Table::reproduce(const std::string& command) const {
  Script script{command};
  for (const Setting& each : settings) {
    if (each.reproduce) each.reproduce(script);
  }
  return script;
}

Kind<std::int64_t> whole(const std::string& name, std::int64_t least, std::int64_t most) {
  const auto parse = [=](std::string_view text, const std::string& flag) {
    const std::optional<std::uint64_t> value = parse_unsigned(text);
    if (value && std::cmp_greater_equal(*value, least) && std::cmp_less_equal(*value, most))
      return static_cast<std::int64_t>(*value);
    throw InputError(fmt::format("{} is {}. Give a whole number from {} to {}, in plain digits.",
                                 shown_name(flag), in_quotes(text), least, most));
  };
  return {
      name, parse, [=](const JsonField& f) { return f.whole(least, most); }, {{"type", "integer"}}};
}

Kind<double> positive() {
  const auto parse = [](std::string_view text, const std::string& flag) {
    if (const double value = parse_real(text).value_or(0); value > 0) return value;
    throw InputError(fmt::format("{} is {}. Give a positive, finite number, such as 0.5 or 1e-3.",
                                 flag, in_quotes(text)));
  };
  return {"X", parse, &JsonField::number, {{"type", "number"}}};
}

Kind<bool> on_or_off() {
  return {"", [](std::string_view, const std::string&) { return true; }};
}

Kind<std::string> any_text(const std::string& name) {
  return {name, [](std::string_view text, const std::string&) { return std::string(text); }};
}

}  // namespace deepnorm
