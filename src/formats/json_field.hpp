#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "formats/json.hpp"
#include "theory/names.hpp"

namespace deepnorm {

/// A place in a document, read by type. Each accessor throws an InputError that names the file, the
/// key and the value. Numbers may be strings, and whole numbers may be written as 12.0. The
/// document must outlive the field.
class JsonField {
 public:
  JsonField(const Json& document, std::string source);

  [[nodiscard]] const Json& json() const { return *json_; }
  [[nodiscard]] bool is_null() const;
  [[nodiscard]] bool is_object() const;
  [[nodiscard]] bool is_array() const;
  [[nodiscard]] bool is_text() const;

  /// A member that must be there, though it may be null.
  JsonField operator[](std::string_view key) const;
  /// A member, unless it is missing or null.
  [[nodiscard]] std::optional<JsonField> optional(std::string_view key) const;
  [[nodiscard]] std::vector<JsonField> items() const;
  [[nodiscard]] std::vector<std::pair<std::string, JsonField>> members() const;
  /// Refuses a repeated key, or any other than these, since it is most likely a typing mistake.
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

  /// "'file.json': results[2].rate".
  [[nodiscard]] std::string place() const;
  /// Throws: "<place> is <value>, but must be <wanted>."
  [[noreturn]] void refuse(std::string_view wanted) const;

 private:
  [[nodiscard]] JsonField child(const Json& json, std::string_view step) const;

  const Json* json_;
  std::string source_;
  std::string path_;
};

/// Refuses a stored file's "schema" unless this release reads it.
void require_known_schema(const JsonField& schema);

}  // namespace deepnorm
