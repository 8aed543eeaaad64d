#include "formats/json_field.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "deepnorm/error.hpp"
#include "formats/numbers.hpp"
#include "theory/text.hpp"

namespace deepnorm {

JsonField::JsonField(const Json& document, std::string source)
    : json_(&document), source_(std::move(source)) {}

bool JsonField::is_null() const { return std::holds_alternative<std::nullptr_t>(json_->value()); }
bool JsonField::is_object() const { return std::holds_alternative<Json::Object>(json_->value()); }
bool JsonField::is_array() const { return std::holds_alternative<Json::Array>(json_->value()); }
bool JsonField::is_text() const { return std::holds_alternative<std::string>(json_->value()); }

JsonField JsonField::child(const Json& json, std::string_view step) const {
  JsonField field(json, source_);
  field.path_ = path_ + (path_.empty() || step.starts_with('[') ? "" : ".") + printable(step);
  return field;
}

JsonField JsonField::operator[](std::string_view key) const {
  if (!is_object()) refuse("an object");
  const Json* member = json_->find(key);
  if (member == nullptr) throw InputError(fmt::format("{} lacks the key \"{}\".", place(), key));
  return child(*member, key);
}

std::optional<JsonField> JsonField::optional(std::string_view key) const {
  if (!is_object()) refuse("an object");
  const Json* member = json_->find(key);
  if (member == nullptr || std::holds_alternative<std::nullptr_t>(member->value())) {
    return std::nullopt;
  }
  return child(*member, key);
}

std::vector<JsonField> JsonField::items() const {
  if (!is_array()) refuse("a list");
  std::vector<JsonField> fields;
  for (const Json& item : std::get<Json::Array>(json_->value())) {
    fields.push_back(child(item, fmt::format("[{}]", fields.size())));
  }
  return fields;
}

std::vector<std::pair<std::string, JsonField>> JsonField::members() const {
  if (!is_object()) refuse("an object");
  std::vector<std::pair<std::string, JsonField>> fields;
  for (const auto& [key, member] : std::get<Json::Object>(json_->value())) {
    fields.emplace_back(key, child(member, key));
  }
  return fields;
}

void JsonField::allow_only(const std::vector<std::string>& keys) const {
  for (const auto& [key, member] : members()) {
    if (std::find(keys.begin(), keys.end(), key) == keys.end()) {
      throw InputError(fmt::format("{} has the unknown key {}. Choose from: {}.", place(),
                                   in_quotes(key), join(keys, ", ")));
    }
    if (json_->find(key) != member.json_) {
      throw InputError(fmt::format("{} has the key {} twice. Keep one.", place(), in_quotes(key)));
    }
  }
}

double JsonField::number() const {
  const Json::Value& value = json_->value();
  if (const auto* real = std::get_if<double>(&value)) return *real;
  if (const auto* whole = std::get_if<std::int64_t>(&value)) return static_cast<double>(*whole);
  if (const auto* whole = std::get_if<std::uint64_t>(&value)) return static_cast<double>(*whole);
  const std::optional<double> parsed = is_text() ? parse_real(text()) : std::nullopt;
  if (!parsed) refuse("a finite number");
  return *parsed;
}

double JsonField::number_or_nan() const {
  return is_null() ? std::numeric_limits<double>::quiet_NaN() : number();
}

std::int64_t JsonField::whole(std::int64_t least, std::int64_t most) const {
  const double value = number();
  constexpr double exact_up_to = 0x1p53;
  if (value != std::floor(value) || value < static_cast<double>(least) ||
      value > static_cast<double>(most) || std::abs(value) > exact_up_to) {
    refuse(fmt::format("a whole number from {} to {}", least, most));
  }
  return static_cast<std::int64_t>(value);
}

std::uint64_t JsonField::unsigned_whole() const {
  if (const auto* exact = std::get_if<std::uint64_t>(&json_->value())) return *exact;
  if (const auto parsed = is_text() ? parse_unsigned(text()) : std::nullopt) return *parsed;
  return static_cast<std::uint64_t>(whole(0, std::numeric_limits<std::int64_t>::max()));
}

bool JsonField::boolean() const {
  if (const auto* value = std::get_if<bool>(&json_->value())) return *value;
  const std::string word = is_text() ? fold_name(text()) : "";
  if (word == "true" || *json_ == Json(1)) return true;
  if (word == "false" || *json_ == Json(0)) return false;
  refuse("true or false");
}

const std::string& JsonField::text() const {
  if (!is_text()) refuse("a string");
  return std::get<std::string>(json_->value());
}

std::string JsonField::place() const { return path_.empty() ? source_ : source_ + ": " + path_; }

void JsonField::refuse(std::string_view wanted) const {
  std::string shown = is_object() ? "an object" : is_array() ? "a list" : "";
  if (is_text()) shown = in_quotes(std::get<std::string>(json_->value()));
  if (shown.empty()) shown = json_->line();
  throw InputError(fmt::format("{} is {}, but must be {}.", place(), shown, wanted));
}

void require_known_schema(const JsonField& schema) {
  if (schema.number() != json_schema) schema.refuse("1. A later format needs a later deepnorm");
}

}  // namespace deepnorm
