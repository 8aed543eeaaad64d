#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "support/names.hpp"

namespace deepnorm {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

enum class Dtype { f64, f32, f16, bf16 };
/// As a safetensors header spells them.
inline Spellings spellings(Dtype) { return {"F64", "F32", "F16", "BF16"}; }

constexpr std::size_t bytes_of(Dtype dtype) {
  return dtype == Dtype::f64 ? 8 : dtype == Dtype::f32 ? 4 : 2;
}

struct Moments {
  std::int64_t count = 0;
  double sum = 0;
  double squares = 0;
  /// The largest size of a value.
  double largest = 0;
  std::int64_t zeros = 0;

  /// Takes in `values` numbers, stored as `dtype` at any alignment.
  void add(const char* bytes, std::size_t values, Dtype dtype);
  [[nodiscard]] double mean() const { return sum / static_cast<double>(count); }
  [[nodiscard]] double rms() const;
  /// Of these values and another's together.
  Moments& operator+=(const Moments& other);
  /// Of the values divided by `factor`.
  [[nodiscard]] Moments over(double factor) const;
  /// About the mean. Not finite if a value was not.
  [[nodiscard]] double deviation() const;
};

/// Whether some byte has `bits` under `mask`.
bool has_byte(std::string_view bytes, std::uint8_t mask, std::uint8_t bits);

}  // namespace deepnorm
