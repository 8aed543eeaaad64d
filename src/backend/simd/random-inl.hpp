// Normal numbers, as philox.hpp defines them.
// Compiled once for each instruction set, so the include guard toggles.
#if defined(DEEPNORM_SIMD_RANDOM) == defined(HWY_TARGET_TOGGLE)
#ifdef DEEPNORM_SIMD_RANDOM
#undef DEEPNORM_SIMD_RANDOM
#else
#define DEEPNORM_SIMD_RANDOM
#endif

#include "backend/backend.hpp"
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

/// Calls step(i) for a counter's four words. Taking them through each step together gives the
/// processor four independent chains.
template <class Step>
HWY_INLINE void for_four(const Step& step) {
  step(0);
  step(1);
  step(2);
  step(3);
}

/// Horner's rule on four vectors. The coefficients below are least-squares fits at Chebyshev nodes,
/// good to 4e-7.
template <class... Lower>
HWY_INLINE void four_polynomials(Vector (&sum)[4], const Vector (&x)[4], float highest,
                                 Lower... lower) {
  for_four([&](int i) HWY_ATTR { sum[i] = splat(highest); });
  const auto next = [&](float coefficient) HWY_ATTR {
    for_four([&](int i) HWY_ATTR { sum[i] = hn::MulAdd(sum[i], x[i], splat(coefficient)); });
  };
  (next(lower), ...);
}

/// The vectors that each of the three loops below makes at a time. As short loops, the processor
/// overlaps their rounds, as it cannot in one long chain.
constexpr Index draw_batch = 16;

HWY_NOINLINE inline void draw_words(WordVector (*HWY_RESTRICT drawn)[4], Index vectors,
                                    std::uint64_t key, std::uint32_t trial, Index row_group,
                                    Index left) {
  for (Index v = 0; v < vectors; ++v) generate(key, trial, row_group, left + v * lanes, drawn[v]);
}

/// −2·ln of philox::normal_pair's uniform number.
HWY_NOINLINE HWY_FLATTEN inline void draw_squared_radii(Vector (*HWY_RESTRICT squares)[4],
                                                        const WordVector (*HWY_RESTRICT drawn)[4],
                                                        Index vectors) {
  constexpr std::int32_t root_half = 0x3F3504F3;
  for (Index v = 0; v < vectors; ++v) {
    Vector exponent[4];
    Vector x[4];
    Vector quotient[4];
    // An odd number of 2^−21ths, split into 2^exponent·(1 + x) with 1 + x between √½ and √2.
    for_four([&](int i) HWY_ATTR {
      const Vector odd = to_floats(hn::Or(hn::ShiftRight<11>(drawn[v][i]), hn::Set(words, 1)));
      const auto above =
          hn::Sub(hn::BitCast(integers, odd), hn::Set(integers, root_half + (21 << 23)));
      const auto mantissa =
          hn::Add(hn::And(above, hn::Set(integers, 0x7FFFFF)), hn::Set(integers, root_half));
      exponent[i] = hn::ConvertTo(floats, hn::ShiftRight<23>(above));
      x[i] = hn::Sub(hn::BitCast(floats, mantissa), splat(1));
    });
    four_polynomials(quotient, x, 0.202681135F, -0.324683796F, 0.344940266F, -0.397971301F,
                     0.499401434F, -0.666702283F, 1.00000726F, -1.99999989F);
    for_four([&](int i) HWY_ATTR {
      squares[v][i] = hn::MulAdd(x[i], quotient[i], hn::Mul(exponent[i], splat(-1.38629436F)));
    });
  }
}

/// Writes eight whole rows of whole vectors.
HWY_NOINLINE HWY_FLATTEN inline void turn_radii(float* HWY_RESTRICT out, Index stride,
                                                const Vector (*HWY_RESTRICT squares)[4],
                                                const WordVector (*HWY_RESTRICT drawn)[4],
                                                Index vectors, float deviation) {
  for (Index v = 0; v < vectors; ++v, out += lanes) {
    Vector radius[4];
    Vector half_turns[4];
    Vector z[4];
    Vector factor[4];
    for_four([&](int i) HWY_ATTR {
      const WordVector sign = hn::ShiftLeft<31>(hn::ShiftRight<11>(drawn[v][i]));
      radius[i] =
          hn::Mul(hn::Sqrt(squares[v][i]), hn::Xor(splat(deviation), hn::BitCast(floats, sign)));
      half_turns[i] = hn::MulAdd(to_floats(hn::And(drawn[v][i], hn::Set(words, 0x7FF))),
                                 splat(1.0F / 2048), splat(-1023.5F / 2048));
      z[i] = hn::Mul(half_turns[i], half_turns[i]);
    });
    // The cosine, and then the sine over the angle.
    four_polynomials(factor, z, 0.219689611F, -1.33187657F, 4.05841135F, -4.93479283F,
                     0.999999953F);
    for_four([&](int i) HWY_ATTR {
      hn::StoreU(hn::Mul(radius[i], factor[i]), floats, out + 2 * i * stride);
      radius[i] = hn::Mul(radius[i], half_turns[i]);
    });
    four_polynomials(factor, z, 0.0776576603F, -0.598291286F, 2.55007752F, -5.16771008F,
                     3.14159264F);
    for_four([&](int i) HWY_ATTR {
      hn::StoreU(hn::Mul(radius[i], factor[i]), floats, out + (2 * i + 1) * stride);
    });
  }
}

/// Draws the `rows` of `out`, which start at a multiple of philox::rows_per_counter.
inline void draw_normal(Tile out, Range rows, const RandomStream& stream, std::uint32_t trial,
                        float deviation) {
  constexpr Index height = philox::rows_per_counter;
  constexpr Index width = draw_batch * lanes;
  WordVector drawn[draw_batch][4];
  Vector squares[draw_batch][4];
  float edge[height * width];
  for (Index top = rows.begin; top < rows.end; top += height) {
    for (Index left = 0; left < out.columns; left += width) {
      const Tile part = out.part({top, std::min(top + height, out.rows)},
                                 {left, std::min(left + width, out.columns)});
      const Index vectors = (part.columns + lanes - 1) / lanes;
      draw_words(drawn, vectors, stream.key, trial, (stream.first_row + top) / height,
                 stream.first_column + left);
      draw_squared_radii(squares, drawn, vectors);
      const bool is_whole = part.rows == height && part.columns == vectors * lanes;
      turn_radii(is_whole ? part.data : edge, is_whole ? part.stride : width, squares, drawn,
                 vectors, deviation);
      for (Index row = 0; !is_whole && row < part.rows; ++row) {
        std::memcpy(part.at(row, 0), edge + row * width, part.columns * sizeof(float));
      }
    }
  }
}

}  // namespace deepnorm::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
