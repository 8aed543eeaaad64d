#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "support/names.hpp"

namespace deepnorm {

/// What we write keeps its keys in order. What we read is a plain nlohmann::json, whose look-up is
/// not linear.
using Json = nlohmann::ordered_json;

/// The version of every JSON document that the commands write.
inline constexpr int json_schema = 1;
inline constexpr std::size_t max_nesting = 64;

/// Refuses a list or an object that lies `level` deep, if that is over max_nesting.
void require_nesting(std::size_t level, const std::string& source);

struct JsonDocument {
  /// Begins each error message.
  std::string source;
  std::shared_ptr<const nlohmann::json> root{};
  /// Keys that some object has twice. The last value counts.
  std::set<std::string> repeated_keys{};
  /// The paths of the keys whose values YAML's !include leaves to another file.
  std::vector<std::string> included_keys{};
};

/// A place in a document, read by type. Each accessor throws an InputError that names the file, the
/// key and the value. Numbers may be strings, and whole numbers may be written as 12.0.
class JsonField {
 public:
  explicit JsonField(JsonDocument document);

  [[nodiscard]] const std::set<std::string>& repeated_keys() const {
    return document_->repeated_keys;
  }
  [[nodiscard]] const std::vector<std::string>& included_keys() const {
    return document_->included_keys;
  }
  /// As JSON on one line. A number has one form, whether it was written 12, 12.0 or "12".
  [[nodiscard]] std::string line() const;
  /// Whether this is an object with that key, though its value may be null.
  [[nodiscard]] bool has(std::string_view key) const;
  [[nodiscard]] bool is_null() const;
  [[nodiscard]] bool is_object() const;
  [[nodiscard]] bool is_array() const;
  [[nodiscard]] bool is_text() const;

  /// A member that must be there, though it may be null.
  JsonField operator[](std::string_view key) const;
  /// A member, unless it is missing or null.
  [[nodiscard]] std::optional<JsonField> optional(std::string_view key) const;
  [[nodiscard]] std::vector<JsonField> items() const;
  /// The same, where a single value stands for a list of one.
  [[nodiscard]] std::vector<JsonField> one_or_more() const {
    return is_array() ? items() : std::vector{*this};
  }
  [[nodiscard]] std::vector<std::pair<std::string, JsonField>> members() const;
  /// Refuses any key but these, since it is most likely a typing mistake.
  void allow_only(const std::vector<std::string>& keys) const;

  /// A finite number.
  [[nodiscard]] double number() const;
  /// Null, which stands for a result that was not finite, reads as NaN.
  [[nodiscard]] double number_or_nan() const;
  [[nodiscard]] std::int64_t whole(std::int64_t least, std::int64_t most) const;
  [[nodiscard]] std::uint64_t unsigned_whole() const;
  [[nodiscard]] bool boolean() const;
  [[nodiscard]] const std::string& text() const;
  template <class Enum>
  [[nodiscard]] Enum choice() const {
    return parse_name<Enum>(text(), place());
  }

  /// A member's value, unless it is missing or null.
  [[nodiscard]] std::optional<double> number_at(std::string_view key) const;
  [[nodiscard]] std::optional<std::int64_t> whole_at(std::string_view key, std::int64_t least,
                                                     std::int64_t most) const;
  /// The same, or else `otherwise`.
  [[nodiscard]] bool boolean_or(std::string_view key, bool otherwise) const;
  [[nodiscard]] std::string text_or(std::string_view key, const std::string& otherwise) const;

  /// "'file.json': results[2].rate".
  [[nodiscard]] std::string place() const;
  /// Throws: "<place> is <value>, but must be <wanted>."
  [[noreturn]] void refuse(std::string_view wanted) const;

 private:
  [[nodiscard]] JsonField child(const nlohmann::json& json, std::string_view step) const;

  std::shared_ptr<const JsonDocument> document_;
  const nlohmann::json* json_;
  std::string path_;
};

std::vector<std::string> texts_of(const JsonField& list);

/// Parses UTF-8 JSON as people write it: comments, trailing commas, and `Infinity` and `NaN`, which
/// become strings. Throws an InputError that begins with `source` and gives the line.
JsonField parse_json(std::string_view text, const std::string& source);

/// Refuses a stored file's "schema" unless this release reads it.
void require_known_schema(const JsonField& schema);

}  // namespace deepnorm
