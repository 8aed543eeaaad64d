#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "theory/names.hpp"

namespace deepnorm {

/// A command line's values by long flag name, read by type. An accessor is empty if the flag was
/// not given, and throws an InputError with the remedy if its value is bad.
class Arguments {
 public:
  Arguments(std::map<std::string, std::string> values, std::vector<std::string> files);

  [[nodiscard]] const std::vector<std::string>& files() const { return files_; }
  [[nodiscard]] bool has(const std::string& flag) const { return values_.contains(flag); }
  [[nodiscard]] std::optional<std::string> text(const std::string& flag) const;
  [[nodiscard]] std::optional<std::int64_t> whole(const std::string& flag, std::int64_t least,
                                                  std::int64_t most) const;
  /// A list split by commas.
  [[nodiscard]] std::vector<std::int64_t> wholes(const std::string& flag, std::int64_t least,
                                                 std::int64_t most) const;
  [[nodiscard]] std::optional<double> positive(const std::string& flag) const;
  template <class Enum>
  [[nodiscard]] std::optional<Enum> choice(const std::string& flag) const {
    if (!has(flag)) return std::nullopt;
    return parse_name<Enum>(values_.at(flag), flag);
  }
  /// Throws if both flags are given.
  void forbid_together(const std::string& first, const std::string& second) const;

 private:
  std::map<std::string, std::string> values_;
  std::vector<std::string> files_;
};

}  // namespace deepnorm
