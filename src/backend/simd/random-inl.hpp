// Normal numbers, as philox.hpp defines them.
// Compiled once for each instruction set, so the include guard toggles.
#if defined(DEEPNORM_SIMD_RANDOM) == defined(HWY_TARGET_TOGGLE)
#ifdef DEEPNORM_SIMD_RANDOM
#undef DEEPNORM_SIMD_RANDOM
#else
#define DEEPNORM_SIMD_RANDOM
#endif

#include "backend/philox.hpp"
#include "backend/simd/vector-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace deepnorm::simd::HWY_NAMESPACE {

using Integers = hn::RebindToSigned<Floats>;
using Words = hn::RebindToUnsigned<Floats>;
using WordVector = hn::Vec<Words>;
constexpr Integers integers;
constexpr Words words;

/// philox::words_for, for a vector of columns.
HWY_INLINE void generate(std::uint64_t key, std::uint32_t trial, Index row_group, Index column,
                         WordVector (&out)[4]) {
#if HWY_TARGET == HWY_SCALAR
  const philox::Words scalar = philox::words_for(key, trial, row_group, column);
  for (int i = 0; i < 4; ++i) out[i] = hn::Set(words, scalar.at[i]);
#else
  // The product of two words needs 64 bits. So even and odd columns run apart, each word in the
  // low half of a wide lane, and what gathers in the high halves is ignored.
  const hn::Repartition<std::uint64_t, Words> wide;
  const auto high_half = [&](WordVector v) HWY_ATTR {
    return hn::BitCast(words, hn::ShiftRight<32>(hn::BitCast(wide, v)));
  };
  const WordVector columns = hn::Iota(words, static_cast<std::uint32_t>(column));
  const WordVector group = hn::Set(words, static_cast<std::uint32_t>(row_group));
  WordVector x[2][4] = {{columns, group, hn::Set(words, trial), hn::Zero(words)},
                        {high_half(columns), group, hn::Set(words, trial), hn::Zero(words)}};
  auto key_0 = static_cast<std::uint32_t>(key);
  auto key_1 = static_cast<std::uint32_t>(key >> 32U);
#pragma GCC unroll 8
  for (int round = 0; round < philox::rounds; ++round) {
#pragma GCC unroll 2
    for (auto& state : x) {
      const WordVector first =
          hn::BitCast(words, hn::MulEven(state[0], hn::Set(words, philox::multiplier_0)));
      const WordVector second =
          hn::BitCast(words, hn::MulEven(state[2], hn::Set(words, philox::multiplier_1)));
      state[0] = hn::Xor(high_half(second), hn::Xor(state[1], hn::Set(words, key_0)));
      state[2] = hn::Xor(high_half(first), hn::Xor(state[3], hn::Set(words, key_1)));
      state[1] = second;
      state[3] = first;
    }
    key_0 += philox::key_step_0;
    key_1 += philox::key_step_1;
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    out[i] =
        hn::OddEven(hn::BitCast(words, hn::ShiftLeft<32>(hn::BitCast(wide, x[1][i]))), x[0][i]);
  }
#endif
}

HWY_INLINE Vector to_floats(WordVector v) {
  return hn::ConvertTo(floats, hn::BitCast(integers, v));
}

/// −2·ln of philox::normal_pair's uniform number. The polynomials here are least-squares fits at
/// Chebyshev nodes, good to 4e-7.
HWY_INLINE Vector squared_radius(WordVector word) {
  // An odd number of 2^−21ths, split into 2^exponent·(1 + x) with 1 + x between √½ and √2.
  const Vector odd = to_floats(hn::Or(hn::ShiftRight<11>(word), hn::Set(words, 1)));
  constexpr std::int32_t root_half = 0x3F3504F3;
  const auto above = hn::Sub(hn::BitCast(integers, odd), hn::Set(integers, root_half + (21 << 23)));
  const Vector exponent = hn::ConvertTo(floats, hn::ShiftRight<23>(above));
  const auto mantissa =
      hn::Add(hn::And(above, hn::Set(integers, 0x7FFFFF)), hn::Set(integers, root_half));
  const Vector x = hn::Sub(hn::BitCast(floats, mantissa), splat(1));
  const Vector quotient = polynomial(x, 0.202681135F, -0.324683796F, 0.344940266F, -0.397971301F,
                                     0.499401434F, -0.666702283F, 1.00000726F, -1.99999989F);
  return hn::MulAdd(x, quotient, hn::Mul(exponent, splat(-1.38629436F)));
}

template <class Access>
HWY_INLINE void store_pair(const Tile& out, Index row, Access access, WordVector word,
                           Vector radius) {
  const WordVector sign = hn::ShiftLeft<31>(hn::ShiftRight<11>(word));
  radius = hn::Xor(radius, hn::BitCast(floats, sign));
  const Vector half_turns = hn::MulAdd(to_floats(hn::And(word, hn::Set(words, 0x7FF))),
                                       splat(1.0F / 2048), splat(-1023.5F / 2048));
  const Vector z = hn::Mul(half_turns, half_turns);
  const Vector cosine =
      polynomial(z, 0.219689611F, -1.33187657F, 4.05841135F, -4.93479283F, 0.999999953F);
  const Vector sine = hn::Mul(half_turns, polynomial(z, 0.0776576603F, -0.598291286F, 2.55007752F,
                                                     -5.16771008F, 3.14159264F));
  access.store(out, row, hn::Mul(radius, cosine));
  if (row + 1 < out.rows) access.store(out, row + 1, hn::Mul(radius, sine));
}

/// Draws the `rows` of `out`, which start at a multiple of philox::rows_per_counter. Words, radii
/// and angles are three short loops: the processor overlaps their rounds, as it cannot in one long
/// chain.
inline void draw_normal(Tile out, Range rows, std::uint64_t key, std::uint32_t trial,
                        float deviation) {
  constexpr Index batch = 16;
  WordVector drawn[batch][4];
  Vector radii[batch][4];
  for (Index top = rows.begin; top < rows.end; top += philox::rows_per_counter) {
    const Index pairs = std::min<Index>(4, (out.rows - top + 1) / 2);
    for (Index left = 0; left < out.columns; left += batch * lanes) {
      const Range columns{left, std::min(left + batch * lanes, out.columns)};
      const Index vectors = (columns.size() + lanes - 1) / lanes;
      for (Index v = 0; v < vectors; ++v) {
        generate(key, trial, top / philox::rows_per_counter, left + v * lanes, drawn[v]);
      }
      for (Index v = 0; v < vectors; ++v) {
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          radii[v][i] = hn::Mul(hn::Sqrt(squared_radius(drawn[v][i])), splat(deviation));
        }
      }
      for (Index i = 0; i < pairs; ++i) {
        Index v = 0;
        for_each_vector(columns, [&](auto access) HWY_ATTR {
          store_pair(out, top + 2 * i, access, drawn[v][i], radii[v][i]);
          ++v;
        });
      }
    }
  }
}

}  // namespace deepnorm::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
