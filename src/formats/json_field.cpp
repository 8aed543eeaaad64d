#include "formats/json_field.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "deepnorm/error.hpp"
#include "support/numbers.hpp"
#include "support/text.hpp"

namespace deepnorm {

void require_nesting(std::size_t level, const std::string& source) {
  if (level <= max_nesting) return;
  throw InputError(fmt::format("{} is nested more than {} levels deep.", source, max_nesting));
}

std::vector<std::string> texts_of(const JsonField& list) {
  std::vector<std::string> texts;
  for (const JsonField& item : list.items()) texts.push_back(item.text());
  return texts;
}

JsonField::JsonField(JsonDocument document)
    : document_(std::make_shared<JsonDocument>(std::move(document))),
      json_(document_->root.get()) {}

bool JsonField::is_null() const { return json_->is_null(); }
bool JsonField::is_object() const { return json_->is_object(); }
bool JsonField::is_array() const { return json_->is_array(); }
bool JsonField::is_text() const { return json_->is_string(); }
bool JsonField::has(std::string_view key) const { return json_->contains(key); }

std::string JsonField::line() const {
  const std::optional<double> real = is_text()                  ? parse_real(text())
                                     : json_->is_number_float() ? std::optional(number())
                                                                : std::nullopt;
  if (!real) return json_->dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  return fmt::format("{}", *real);
}

JsonField JsonField::child(const nlohmann::json& json, std::string_view step) const {
  JsonField field = *this;
  field.json_ = &json;
  field.path_ += (path_.empty() || step.starts_with('[') ? "" : ".") + printable(step);
  return field;
}

JsonField JsonField::operator[](std::string_view key) const {
  if (!is_object()) refuse("an object");
  const auto member = json_->find(key);
  if (member == json_->end())
    throw InputError(fmt::format("{} lacks the key \"{}\".", place(), key));
  return child(*member, key);
}

std::optional<JsonField> JsonField::optional(std::string_view key) const {
  if (is_object() && !has(key)) return std::nullopt;
  JsonField member = (*this)[key];
  return member.is_null() ? std::nullopt : std::optional(std::move(member));
}

std::vector<JsonField> JsonField::items() const {
  if (!is_array()) refuse("a list");
  std::vector<JsonField> fields;
  for (const auto& item : *json_) fields.push_back(child(item, fmt::format("[{}]", fields.size())));
  return fields;
}

std::vector<std::pair<std::string, JsonField>> JsonField::members() const {
  if (!is_object()) refuse("an object");
  std::vector<std::pair<std::string, JsonField>> fields;
  for (const auto& member : json_->items())
    fields.emplace_back(member.key(), child(member.value(), member.key()));
  return fields;
}

void JsonField::allow_only(const std::vector<std::string>& keys) const {
  for (const auto& [key, member] : members()) {
    if (std::find(keys.begin(), keys.end(), key) != keys.end()) continue;
    throw InputError(fmt::format("{} has the unknown key {}. Choose from: {}.", place(),
                                 in_quotes(key), join(keys, ", ")));
  }
}

double JsonField::number() const {
  if (json_->is_number()) return json_->get<double>();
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
  if (json_->is_number_unsigned()) return json_->get<std::uint64_t>();
  if (const auto parsed = is_text() ? parse_unsigned(text()) : std::nullopt) return *parsed;
  return static_cast<std::uint64_t>(whole(0, std::numeric_limits<std::int64_t>::max()));
}

bool JsonField::boolean() const {
  if (json_->is_boolean()) return json_->get<bool>();
  const std::string word = is_text() ? fold_name(text()) : "";
  if (word == "true" || *json_ == 1) return true;
  if (word == "false" || *json_ == 0) return false;
  refuse("true or false");
}

const std::string& JsonField::text() const {
  if (!is_text()) refuse("a string");
  return json_->get_ref<const std::string&>();
}

std::optional<double> JsonField::number_at(std::string_view key) const {
  return optional(key) ? std::optional((*this)[key].number()) : std::nullopt;
}

std::optional<std::int64_t> JsonField::whole_at(std::string_view key, std::int64_t least,
                                                std::int64_t most) const {
  return optional(key) ? std::optional((*this)[key].whole(least, most)) : std::nullopt;
}

bool JsonField::boolean_or(std::string_view key, bool otherwise) const {
  return optional(key) ? (*this)[key].boolean() : otherwise;
}

std::string JsonField::text_or(std::string_view key, const std::string& otherwise) const {
  return optional(key) ? (*this)[key].text() : otherwise;
}

std::string JsonField::place() const {
  return document_->source + (path_.empty() ? "" : ": " + path_);
}

void JsonField::refuse(std::string_view wanted) const {
  std::string shown = is_object() ? "an object" : is_array() ? "a list" : "";
  if (is_text()) shown = in_quotes(text());
  if (shown.empty()) shown = line();
  throw InputError(fmt::format("{} is {}, but must be {}.", place(), shown, wanted));
}

void require_known_schema(const JsonField& schema) {
  if (schema.number() != json_schema) schema.refuse("1. A later format needs a later deepnorm");
}

}  // namespace deepnorm
