#include "formats/moments.hpp"

#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

namespace deepnorm {
namespace {

std::vector<float> every_float16() {
  std::vector<float> values(1U << 16U);
  for (int bits = 0; bits < 0x8000; ++bits) {
    const int exponent = bits >> 10;
    const auto fraction = static_cast<float>(bits & 0x3FF);
    float value =
        exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
    if (exponent == 31 && fraction == 0) value = std::numeric_limits<float>::infinity();
    if (exponent == 31 && fraction != 0) value = std::numeric_limits<float>::quiet_NaN();
    values[bits] = value;
    values[bits | 0x8000] = -value;
  }
  return values;
}

/// Independent lanes let the compiler use vectors without reordering a sum.
template <class Stored, class Decode>
void add_stored(Moments& moments, const char* bytes, std::size_t count, Decode decode) {
  constexpr std::size_t lanes = 8;
  constexpr std::size_t block = 256;
  std::array<double, lanes> sums{};
  std::array<double, lanes> squares{};
  std::array<double, block> values{};
  for (std::size_t done = 0; done < count; done += block) {
    const std::size_t filled = count - done < block ? count - done : block;
    for (std::size_t i = 0; i < filled; ++i) {
      Stored stored;
      std::memcpy(&stored, bytes + (done + i) * sizeof stored, sizeof stored);
      values[i] = decode(stored);
    }
    for (std::size_t i = filled; i % lanes != 0; ++i) values[i] = 0;
    for (std::size_t i = 0; i < filled; i += lanes) {
#pragma GCC unroll 1
      for (std::size_t lane = 0; lane < lanes; ++lane) {
        sums[lane] += values[i + lane];
        squares[lane] += values[i + lane] * values[i + lane];
      }
    }
  }
  for (std::size_t lane = 0; lane < lanes; ++lane) {
    moments.sum += sums[lane];
    moments.squares += squares[lane];
  }
}

}  // namespace

void Moments::add(const char* bytes, std::size_t values, Dtype dtype) {
  count += static_cast<std::int64_t>(values);
  const auto as_is = [](auto value) { return value; };
  switch (dtype) {
    case Dtype::f64: return add_stored<double>(*this, bytes, values, as_is);
    case Dtype::f32: return add_stored<float>(*this, bytes, values, as_is);
    case Dtype::bf16:
      return add_stored<std::uint16_t>(*this, bytes, values, [](std::uint32_t bits) {
        return std::bit_cast<float>(bits << 16U);
      });
    case Dtype::f16:
      static const std::vector<float> table = every_float16();
      return add_stored<std::uint16_t>(
          *this, bytes, values, [at = table.data()](std::uint16_t bits) { return at[bits]; });
  }
}

double Moments::deviation() const {
  const double mean_square = squares / static_cast<double>(count);
  const double variance = mean_square - mean() * mean();
  // What is left of a constant tensor is the rounding of the sums.
  return variance < 1e-12 * mean_square ? 0 : std::sqrt(variance);
}

}  // namespace deepnorm
