#pragma once

// A setting is one entry, which binds a key to a field:
//
//     setting("seq", s.sequence_length, whole("T", 1, 16384), "Tokens in a sequence.")
//
// That gives the flag --seq, its help with the field's present value as the default, the key "seq"
// in a saved result and in its schema, the reading back, and the words that reproduce the run.

#include "formats/json.hpp"
#include "settings/arguments.hpp"
#include "support/text.hpp"
#include "theory/optimizers.hpp"

namespace deepnorm {

/// Shell commands that write the files that a run needs, and then the run's own.
using Script = std::vector<std::string>;

/// The functions hold references to the fields. Any of them may be empty.
struct Setting {
  std::vector<Flag> flags{};
  std::function<void(Arguments&)> read{};
  std::function<void(Json&)> save{};
  std::function<void(const JsonField&)> load{};
  std::function<void(Script&)> reproduce{};
  /// The JSON Schema of each key that save() writes.
  Json schema = Json::object();
  /// False where an earlier release's files may lack the key. The field then keeps its default.
  bool is_in_every_file = true;
};

/// For a setting that the first release did not have.
inline Setting added_later(Setting setting) {
  setting.is_in_every_file = false;
  return setting;
}

/// Settings are read in the order of their table, so a later one may depend on an earlier.
struct Table {
  std::vector<Setting> settings{};

  friend Table operator+(Table first, Table more);
  /// Leaves out the flags of a shared table that have no use in this command.
  [[nodiscard]] Table without(const std::vector<std::string>& names) const;

  [[nodiscard]] std::vector<Flag> flags() const;
  void read(Arguments& arguments) const;
  [[nodiscard]] Json save() const;
  void load(const JsonField& saved) const;
  [[nodiscard]] Script reproduce(const std::string& command) const;
};

/// Settings under one heading of the help.
Table section(const std::string& title, std::vector<Setting> settings);

/// A kind of value. Each reader throws an InputError that names the place and the remedy.
template <class Value>
struct Kind {
  /// In the help; empty for a switch.
  std::string name;
  std::function<Value(std::string_view text, const std::string& flag)> parse;
  std::function<Value(const JsonField&)> load{};
  Json schema{};
};

Kind<std::int64_t> whole(const std::string& name, std::int64_t least, std::int64_t most);
Kind<double> positive();
Kind<bool> on_or_off();
Kind<std::string> any_text(const std::string& name);

template <class Enum>
Kind<Enum> choice() {
  return {join(names_of<Enum>(), "|"),
          parse_name<Enum>,
          &JsonField::choice<Enum>,
          {{"enum", names_of<Enum>()}}};
}

/// Split by commas.
template <class Value>
Kind<std::vector<Value>> list_of(const Kind<Value>& kind) {
  return {kind.name + ',' + kind.name + ",...",
          [kind](std::string_view text, const std::string& flag) {
            std::vector<Value> values;
            for (const std::string_view piece : split(text, ','))
              values.push_back(kind.parse(piece, flag));
            return values;
          },
          [kind](const JsonField& field) {
            std::vector<Value> values;
            for (const JsonField& item : field.items()) values.push_back(kind.load(item));
            return values;
          },
          {{"type", "array"}, {"items", kind.schema}}};
}

/// A flag's value, if it was given.
template <class Value>
std::optional<Value> given(const Arguments& arguments, const std::string& flag,
                           const Kind<Value>& kind) {
  const std::optional<std::string> text = arguments.text(flag);
  return text ? std::optional(kind.parse(*text, flag)) : std::nullopt;
}

/// A setting that results do not save, since it changes none of their numbers.
template <class Field, class Value>
Setting option(const std::string& flag, Field& field, const Kind<Value>& kind, std::string help) {
  return {.flags = {{flag, kind.name, std::move(help)}}, .read = [=, &field](Arguments& arguments) {
            // NOLINTNEXTLINE(bugprone-optional-value-conversion): only some fields are optional.
            if (const auto value = given(arguments, flag, kind)) field = *value;
          }};
}

/// Completes setting(). `value` gives the field as JSON, and `set` takes it from there.
Setting saved(Setting option, const std::string& key, Json schema, bool may_be_null,
              const std::function<Json()>& value, const std::function<void(const JsonField&)>& set);
std::string flag_of(std::string key);

template <class Field, class Value>
Setting setting(const std::string& key, Field& field, const Kind<Value>& kind, std::string help) {
  const auto value = [&field]() -> Json {
    if constexpr (std::is_enum_v<Field>) {
      return name_of(field);
    } else {
      return field;
    }
  };
  return saved(option(flag_of(key), field, kind, std::move(help)), key, kind.schema,
               !std::is_same_v<Field, Value>, value,
               [kind, &field](const JsonField& stored) { field = kind.load(stored); });
}

}  // namespace deepnorm
