#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace deepnorm {

/// A JSON value whose objects keep their order. nlohmann_json reads and writes it, in json.cpp
/// alone: its header costs seconds in every file that includes it.
class Json {
 public:
  using Array = std::vector<Json>;
  using Object = std::vector<std::pair<std::string, Json>>;
  using Value = std::variant<std::nullptr_t, bool, std::int64_t, std::uint64_t, double, std::string,
                             Array, Object>;

  Json();
  Json(std::nullptr_t);
  Json(bool value);
  /// A number that is not finite is written as null.
  Json(double value);
  Json(std::int64_t value);
  Json(std::uint64_t value);
  Json(int value) : Json(std::int64_t{value}) {}
  Json(const char* text);
  Json(std::string text);
  Json(Array items);
  Json(Object members);
  template <class T>
  Json(const std::optional<T>& value) : Json(value ? Json(*value) : Json()) {}
  template <class T>
  Json(const std::vector<T>& items) : Json(Array(items.begin(), items.end())) {}
  // Out of line, since a recursive variant's copy and destruction are slow to compile.
  Json(const Json& other);
  Json(Json&& other) noexcept;
  Json& operator=(const Json& other);
  Json& operator=(Json&& other) noexcept;
  ~Json();

  /// An object, from `{{"key", value}, …}`.
  static Json object(Object members = {});

  /// The member `key` of this object, added at the end if it is new.
  Json& operator[](std::string_view key);
  /// Null if this is no object or lacks the key. Of repeated keys, the last counts.
  [[nodiscard]] const Json* find(std::string_view key) const;
  [[nodiscard]] const Value& value() const { return value_; }
  /// Indented, with arrays of plain values on one line, and a final newline. Doubles round-trip.
  [[nodiscard]] std::string dump() const;
  /// The same on one line, with no newline.
  [[nodiscard]] std::string line() const;
  /// Numbers are equal by value, and the order of keys does not count.
  bool operator==(const Json& other) const;

 private:
  Value value_;
};

/// The version of every JSON document that the commands write.
inline constexpr int json_schema = 1;
inline constexpr int max_json_nesting = 64;

/// Parses UTF-8 JSON as people write it: comments, trailing commas, and `Infinity` and `NaN`, which
/// become strings. Throws an InputError that begins with `source` and gives the line.
Json parse_json(std::string_view text, const std::string& source);

}  // namespace deepnorm
