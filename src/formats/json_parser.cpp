#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "deepnorm/error.hpp"
#include "formats/json_field.hpp"
#include "support/text.hpp"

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

/// Builds the document. Unlike the library's parser, it stops at bad nesting and sees repeated
/// keys.
struct Builder final : nlohmann::json_sax<nlohmann::json> {
  explicit Builder(JsonDocument& into, std::size_t bytes) : document(into), size(bytes) {}

  bool null() override { return put(nullptr); }
  bool boolean(bool value) override { return put(value); }
  bool number_integer(std::int64_t value) override { return put(value); }
  bool number_unsigned(std::uint64_t value) override { return put(value); }
  bool number_float(double value, const std::string& /*text*/) override { return put(value); }
  bool string(std::string& value) override { return put(value); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_array(std::size_t /*count*/) override { return start(nlohmann::json::array()); }
  bool start_object(std::size_t /*count*/) override { return start(nlohmann::json::object()); }
  bool end_array() override { return end_object(); }
  bool end_object() override {
    open.pop_back();
    return true;
  }
  bool key(std::string& name) override {
    const auto [member, is_new] =
        open.back()->get_ref<nlohmann::json::object_t&>().try_emplace(name);
    if (!is_new) document.repeated_keys.insert(name);
    place = &member->second;
    return true;
  }
  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    std::string_view cause = error.what();
    cause = cause.substr(cause.find(' ') + 1, 200);
    throw InputError(fmt::format("{} is {}: {}.", document.source,
                                 position > size ? "cut short" : "not valid JSON",
                                 printable(cause)));
  }

  bool put(nlohmann::json value) {
    if (!open.empty() && open.back()->is_array()) place = &open.back()->emplace_back();
    *place = std::move(value);
    return true;
  }
  bool start(nlohmann::json empty) {
    require_nesting(open.size() + 1, document.source);
    put(std::move(empty));
    open.push_back(place);
    return true;
  }

  JsonDocument& document;
  std::size_t size;
  std::shared_ptr<nlohmann::json> root = std::make_shared<nlohmann::json>();
  /// Where the next value goes, and the objects and lists that are open.
  nlohmann::json* place = root.get();
  std::vector<nlohmann::json*> open;
};

}  // namespace

JsonField parse_json(std::string_view text, const std::string& source) {
  const std::string strict = made_strict(text);
  JsonDocument document{.source = source};
  Builder builder(document, strict.size());
  nlohmann::json::sax_parse(strict, &builder);
  document.root = builder.root;
  return JsonField(std::move(document));
}

}  // namespace deepnorm
