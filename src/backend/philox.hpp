#pragma once

// The definition of every random number, for the host and the GPU. C++17.

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define DEEPNORM_ANYWHERE __host__ __device__
#else
#define DEEPNORM_ANYWHERE
#endif

namespace deepnorm::philox {

/// Philox4x32 (Salmon et al., 2011) with seven rounds, the fewest that pass BigCrush.
constexpr int rounds = 7;
constexpr std::uint32_t multiplier_0 = 0xD2511F53;
constexpr std::uint32_t multiplier_1 = 0xCD9E8D57;
constexpr std::uint32_t key_step_0 = 0x9E3779B9;
constexpr std::uint32_t key_step_1 = 0xBB67AE85;

struct Words {
  std::uint32_t at[4];
};

DEEPNORM_ANYWHERE inline Words generate(Words x, std::uint64_t key) {
  auto key_0 = static_cast<std::uint32_t>(key);
  auto key_1 = static_cast<std::uint32_t>(key >> 32U);
  for (int round = 0; round < rounds; ++round) {
    const std::uint64_t first = std::uint64_t{multiplier_0} * x.at[0];
    const std::uint64_t second = std::uint64_t{multiplier_1} * x.at[2];
    x = {{static_cast<std::uint32_t>(second >> 32U) ^ x.at[1] ^ key_0,
          static_cast<std::uint32_t>(second),
          static_cast<std::uint32_t>(first >> 32U) ^ x.at[3] ^ key_1,
          static_cast<std::uint32_t>(first)}};
    key_0 += key_step_0;
    key_1 += key_step_1;
  }
  return x;
}

/// One counter gives the normals of eight rows in one column, so a vector of any width can run
/// along the columns and draw the same matrix.
constexpr int rows_per_counter = 8;

DEEPNORM_ANYWHERE inline Words words_for(std::uint64_t key, std::uint32_t trial,
                                         std::int64_t row_group, std::int64_t column) {
  return generate(
      {{static_cast<std::uint32_t>(column), static_cast<std::uint32_t>(row_group), trial, 0}}, key);
}

/// Box and Muller's transform of one word: 20 bits of radius, its sign, and 11 bits of angle in a
/// half turn. The largest value is 5.4.
template <class Real>
DEEPNORM_ANYWHERE void normal_pair(std::uint32_t word, Real& first, Real& second) {
  const Real uniform = (static_cast<Real>(word >> 12U) + Real(0.5)) / Real(1 << 20);
  const Real radius = std::sqrt(-2 * std::log(uniform)) * Real((word & 0x800U) != 0 ? -1 : 1);
  const Real half_turns = (static_cast<Real>(word & 0x7FFU) - Real(1023.5)) / 2048;
  first = radius * std::cos(Real(3.141592653589793) * half_turns);
  second = radius * std::sin(Real(3.141592653589793) * half_turns);
}

/// A whole number from 0 to `count` − 1.
DEEPNORM_ANYWHERE inline std::int64_t uniform_index(std::uint64_t key, std::uint32_t trial,
                                                    std::int64_t column, std::int64_t count) {
  return (words_for(key, trial, 0, column).at[0] * count) >> 32U;
}

/// An independent key for the part `name` of the stream `key`.
inline std::uint64_t subkey(std::uint64_t key, std::uint64_t name) {
  const Words words = generate(
      {{static_cast<std::uint32_t>(name), static_cast<std::uint32_t>(name >> 32U), 0, 1}}, key);
  return std::uint64_t{words.at[0]} << 32U | words.at[1];
}

}  // namespace deepnorm::philox
