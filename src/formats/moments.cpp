#include "formats/moments.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

namespace deepnorm {
namespace {

/// In a float's fields, the same bits are the same number over 2¹¹², unless it is not finite.
float from_float16(std::uint32_t bits) {
  const std::uint32_t not_finite = (bits & 0x7C00U) == 0x7C00U ? 0x7F800000U : 0;
  return 0x1p112F *
         std::bit_cast<float>((bits & 0x8000U) << 16U | (bits & 0x7FFFU) << 13U | not_finite);
}

/// Two doubles: one register on every 64-bit processor.
using Pair [[gnu::vector_size(16)]] = double;
using Counts = decltype(Pair{} != Pair{});

/// Each block is decoded, then summed in independent lanes, so that no addition waits for another.
template <class Stored, class Decode>
void add_stored(Moments& moments, const char* bytes, std::size_t count, Decode decode) {
  constexpr std::size_t pairs = 4;
  constexpr std::size_t block = 256;
  std::array<Pair, pairs> sums{};
  std::array<Pair, pairs> squares{};
  std::array<Pair, pairs> largest{};
  std::array<Counts, pairs> nonzero{};
  std::array<double, block> values;
  for (std::size_t done = 0; done < count; done += block) {
    const std::size_t filled = count - done < block ? count - done : block;
    for (std::size_t i = 0; i < filled; ++i) {
      Stored stored;
      std::memcpy(&stored, bytes + (done + i) * sizeof stored, sizeof stored);
      values[i] = decode(stored);
    }
    for (std::size_t i = filled; i % (2 * pairs) != 0; ++i) values[i] = 0;
    for (std::size_t i = 0; i < filled; i += 2 * pairs) {
      for (std::size_t lane = 0; lane < pairs; ++lane) {
        Pair pair;
        std::memcpy(&pair, &values[i + 2 * lane], sizeof pair);
        sums[lane] += pair;
        const Pair square = pair * pair;
        squares[lane] += square;
        largest[lane] = square > largest[lane] ? square : largest[lane];
        nonzero[lane] -= pair != 0;  // True is −1.
      }
    }
  }
  moments.zeros += static_cast<std::int64_t>(count);
  for (std::size_t lane = 0; lane < pairs; ++lane) {
    moments.zeros -= nonzero[lane][0] + nonzero[lane][1];
    moments.largest =
        std::max(moments.largest, std::sqrt(std::max(largest[lane][0], largest[lane][1])));
    moments.sum += sums[lane][0] + sums[lane][1];
    moments.squares += squares[lane][0] + squares[lane][1];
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
    case Dtype::f16: return add_stored<std::uint16_t>(*this, bytes, values, from_float16);
  }
}

double Moments::rms() const { return std::sqrt(squares / static_cast<double>(count)); }

Moments& Moments::operator+=(const Moments& other) {
  return *this = {count + other.count, sum + other.sum, squares + other.squares,
                  std::max(largest, other.largest), zeros + other.zeros};
}

Moments Moments::over(double factor) const {
  return {count, sum / factor, squares / (factor * factor), largest / factor, zeros};
}

double Moments::deviation() const {
  const double mean_square = squares / static_cast<double>(count);
  const double variance = mean_square - mean() * mean();
  // What is left of a constant tensor is the rounding of the sums.
  return variance < 1e-12 * mean_square ? 0 : std::sqrt(variance);
}

bool has_byte(std::string_view bytes, std::uint8_t mask, std::uint8_t bits) {
  // With no early exit, the loop is vectorized.
  std::uint8_t found = 0;
  for (const char byte : bytes) {
    found |= static_cast<std::uint8_t>((static_cast<std::uint8_t>(byte) & mask) == bits);
  }
  return found != 0;
}

}  // namespace deepnorm
