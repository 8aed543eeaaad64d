#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/dtype.hpp"

namespace deepnorm {

struct Moments {
  std::int64_t count = 0;
  double sum = 0;
  double squares = 0;

  /// Takes in `values` numbers, stored as `dtype` at any alignment.
  void add(const char* bytes, std::size_t values, Dtype dtype);
  [[nodiscard]] double mean() const { return sum / static_cast<double>(count); }
  /// About the mean. Not finite if a value was not.
  [[nodiscard]] double deviation() const;
};

}  // namespace deepnorm
