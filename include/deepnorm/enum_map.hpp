#pragma once

#include <array>
#include <cstddef>

namespace deepnorm {

/// One value for each enumerator of `Key`, whose enumerators run from 0 to `Size` − 1.
template <class Key, class Value, std::size_t Size>
struct EnumMap {
  std::array<Value, Size> values{};

  static constexpr EnumMap filled(const Value& value) {
    EnumMap map;
    map.values.fill(value);
    return map;
  }
  constexpr Value& operator[](Key key) { return values[static_cast<std::size_t>(key)]; }
  constexpr const Value& operator[](Key key) const { return values[static_cast<std::size_t>(key)]; }
  bool operator==(const EnumMap&) const = default;
};

}  // namespace deepnorm
