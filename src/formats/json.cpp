#include "formats/json.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "deepnorm/error.hpp"
#include "theory/text.hpp"

namespace deepnorm {
namespace {

std::size_t end_of_string(std::string_view text, std::size_t opening_quote) {
  std::size_t at = opening_quote + 1;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2U : 1U;
  return std::min(at + 1, text.size());
}

/// The length of the comment that starts `text`, or 0.
std::size_t comment_length(std::string_view text) {
  if (text.starts_with("//") || text.starts_with('#'))
    return std::min(text.find('\n'), text.size());
  if (!text.starts_with("/*")) return 0;
  const std::size_t end = text.find("*/", 2);
  return end == std::string_view::npos ? text.size() : end + 2;
}

std::size_t non_finite_length(std::string_view text) {
  for (const std::string_view word : {"Infinity", "-Infinity", "NaN"}) {
    if (text.starts_with(word)) return word.size();
  }
  return 0;
}

/// Rewrites the common extensions as strict JSON. Lines keep their numbers.
std::string made_strict(std::string_view text) {
  std::string strict;
  strict.reserve(text.size());
  std::size_t pending_comma = std::string::npos;
  for (std::size_t at = 0; at < text.size();) {
    const char next = text[at];
    if (const std::size_t length = comment_length(text.substr(at))) {
      for (const char hidden : text.substr(at, length)) strict += hidden == '\n' ? '\n' : ' ';
      at += length;
      continue;
    }
    if ((next == '}' || next == ']') && pending_comma != std::string::npos) {
      strict[pending_comma] = ' ';
    }
    if (next != ' ' && next != '\n' && next != '\r' && next != '\t') {
      pending_comma = next == ',' ? strict.size() : std::string::npos;
    }
    if (const std::size_t length = non_finite_length(text.substr(at))) {
      strict += fmt::format("\"{}\"", text.substr(at, length));
      at += length;
      continue;
    }
    const std::size_t end = next == '"' ? end_of_string(text, at) : at + 1;
    strict += text.substr(at, end - at);
    at = end;
  }
  return strict;
}

/// Receives nlohmann_json's events, so that the limit on nesting holds before anything is built.
class JsonBuilder final : public nlohmann::json_sax<nlohmann::json> {
 public:
  explicit JsonBuilder(std::string source) : source_(std::move(source)) {}

  Json take() { return std::move(root_); }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(std::int64_t value) override { return add(value); }
  bool number_unsigned(std::uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string& /*text*/) override { return add(value); }
  bool string(std::string& value) override { return add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(std::size_t /*size*/) override { return open(true); }
  bool start_array(std::size_t /*size*/) override { return open(false); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }
  bool key(std::string& name) override {
    open_.back().members.emplace_back(std::move(name), nullptr);
    return true;
  }
  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    std::string_view cause = error.what();
    cause.remove_prefix(std::min(cause.find("] ") + 2, cause.size()));
    const bool cut_short = cause.find("unexpected end of input") != std::string_view::npos ||
                           cause.find("missing closing quote") != std::string_view::npos;
    cause = cause.substr(0, cause.find("; last read"));
    throw InputError(fmt::format("{} is {}: {}.", source_,
                                 cut_short ? "cut short" : "not valid JSON",
                                 printable(cause.substr(0, 200))));
  }

 private:
  struct Container {
    bool is_object = false;
    Json::Object members{};
    Json::Array items{};
  };

  bool add(Json value) {
    if (open_.empty()) {
      root_ = std::move(value);
    } else if (open_.back().is_object) {
      open_.back().members.back().second = std::move(value);
    } else {
      open_.back().items.push_back(std::move(value));
    }
    return true;
  }

  bool open(bool is_object) {
    if (open_.size() == max_json_nesting) {
      throw InputError(
          fmt::format("{} is nested more than {} levels deep.", source_, max_json_nesting));
    }
    open_.push_back({.is_object = is_object});
    return true;
  }

  bool close() {
    Container done = std::move(open_.back());
    open_.pop_back();
    return add(done.is_object ? Json(std::move(done.members)) : Json(std::move(done.items)));
  }

  std::string source_;
  std::vector<Container> open_;
  Json root_;
};

bool is_container(const Json& json) {
  return std::holds_alternative<Json::Array>(json.value()) ||
         std::holds_alternative<Json::Object>(json.value());
}

nlohmann::json plain_value(const Json& json) {
  return std::visit(
      []<class T>(const T& value) -> nlohmann::json {
        if constexpr (std::is_same_v<T, Json::Array> || std::is_same_v<T, Json::Object>) {
          return nullptr;
        } else {
          return value;
        }
      },
      json.value());
}

std::string plain_text(const Json& json) {
  return plain_value(json).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

void write_json(const Json& json, const std::string& indent, std::string& text) {
  const std::string inner = indent + "  ";
  if (const auto* items = std::get_if<Json::Array>(&json.value())) {
    const bool one_line = std::none_of(items->begin(), items->end(), is_container);
    text += '[';
    for (const Json& item : *items) {
      if (&item != &items->front()) text += one_line ? ", " : ",";
      if (!one_line) text += '\n' + inner;
      write_json(item, inner, text);
    }
    text += one_line ? "]" : '\n' + indent + ']';
  } else if (const auto* members = std::get_if<Json::Object>(&json.value())) {
    text += '{';
    for (const auto& member : *members) {
      text += &member == &members->front() ? "\n" : ",\n";
      text += inner + plain_text(member.first) + ": ";
      write_json(member.second, inner, text);
    }
    text += members->empty() ? "}" : '\n' + indent + '}';
  } else {
    text += plain_text(json);
  }
}

}  // namespace

Json::Json() = default;
Json::Json(std::nullptr_t) {}
Json::Json(bool value) : value_(value) {}
Json::Json(double value) {
  if (std::isfinite(value)) value_ = value;
}
Json::Json(std::int64_t value) : value_(value) {}
Json::Json(std::uint64_t value) : value_(value) {}
Json::Json(const char* text) : value_(std::string(text)) {}
Json::Json(std::string text) : value_(std::move(text)) {}
Json::Json(Array items) : value_(std::move(items)) {}
Json::Json(Object members) : value_(std::move(members)) {}
Json::Json(const Json& other) = default;
Json::Json(Json&& other) noexcept = default;
Json& Json::operator=(const Json& other) = default;
Json& Json::operator=(Json&& other) noexcept = default;
Json::~Json() = default;

Json Json::object(Object members) { return {std::move(members)}; }

Json& Json::operator[](std::string_view key) {
  auto& members = std::get<Object>(value_);
  for (auto member = members.rbegin(); member != members.rend(); ++member) {
    if (member->first == key) return member->second;
  }
  return members.emplace_back(key, nullptr).second;
}

const Json* Json::find(std::string_view key) const {
  const auto* members = std::get_if<Object>(&value_);
  if (members == nullptr) return nullptr;
  for (auto member = members->rbegin(); member != members->rend(); ++member) {
    if (member->first == key) return &member->second;
  }
  return nullptr;
}

std::string Json::dump() const {
  std::string text;
  write_json(*this, "", text);
  return text + '\n';
}

std::string Json::line() const {
  std::string text;
  bool in_indent = false;
  for (const char letter : dump()) {
    in_indent = letter == '\n' || (in_indent && letter == ' ');
    if (!in_indent) text += letter;
  }
  return text;
}

bool Json::operator==(const Json& other) const {
  if (!is_container(*this) && !is_container(other)) return plain_value(*this) == plain_value(other);
  if (value_.index() != other.value_.index()) return false;
  if (const auto* items = std::get_if<Array>(&value_)) {
    return *items == std::get<Array>(other.value_);
  }
  const auto& members = std::get<Object>(value_);
  return members.size() == std::get<Object>(other.value_).size() &&
         std::all_of(members.begin(), members.end(), [&](const auto& member) {
           const Json* twin = other.find(member.first);
           return twin != nullptr && *twin == member.second;
         });
}

Json parse_json(std::string_view text, const std::string& source) {
  JsonBuilder builder(source);
  nlohmann::json::sax_parse(made_strict(text), &builder);
  return builder.take();
}

}  // namespace deepnorm
