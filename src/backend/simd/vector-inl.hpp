// Vectors, and loops over rows of any length.
// Compiled once for each instruction set, so the include guard toggles.
#if defined(DEEPNORM_SIMD_VECTOR) == defined(HWY_TARGET_TOGGLE)
#ifdef DEEPNORM_SIMD_VECTOR
#undef DEEPNORM_SIMD_VECTOR
#else
#define DEEPNORM_SIMD_VECTOR
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <cstring>

#include "backend/simd/tile.hpp"

HWY_BEFORE_NAMESPACE();
namespace deepnorm::simd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
constexpr Floats floats;
constexpr auto lanes = static_cast<Index>(hn::MaxLanes(floats));

HWY_INLINE Vector splat(float value) { return hn::Set(floats, value); }
HWY_INLINE Vector zeros() { return hn::Zero(floats); }
HWY_INLINE float lane_sum(Vector v) { return hn::GetLane(hn::SumOfLanes(floats, v)); }

/// 0, or NaN where `v` is not finite.
HWY_INLINE Vector poison(Vector v) { return hn::Mul(v, zeros()); }

/// Horner's rule, from the highest power down.
template <class... Lower>
HWY_INLINE Vector polynomial(Vector x, float highest, Lower... lower) {
  Vector sum = splat(highest);
  ((sum = hn::MulAdd(sum, x, splat(lower))), ...);
  return sum;
}

/// For x up to 88, and 0 below −87.7. It takes half the operations of Highway's Exp, which also
/// turns NaN into 0, and so would hide a run that blew up.
HWY_INLINE Vector exponential(Vector x) {
  // Adding this rounds to a whole number, and leaves it in the low bits as a biased exponent.
  const Vector rounder = splat(0x1.8p23F + 127);
  const Vector bounded = hn::Max(x, splat(-88));
  const Vector biased = hn::MulAdd(bounded, splat(1.44269504F), rounder);
  const Vector twos = hn::Sub(biased, rounder);
  // ln 2 in two parts, of which the first multiplies exactly.
  const Vector rest =
      hn::MulAdd(twos, splat(2.12194440e-4F), hn::NegMulAdd(twos, splat(0.693359375F), bounded));
  const auto power = hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Floats>(), biased));
  // A least-squares fit at Chebyshev nodes, good to 4e-9.
  return hn::MulAdd(polynomial(rest, 0.00137511503F, 0.00836898723F, 0.0416695443F, 0.166665179F,
                               0.499999885F, 1.0F, 1.0F),
                    hn::BitCast(floats, power), poison(x));
}

/// Access to one vector of columns in a tile's rows.
struct WholeVector {
  Index column;

  [[nodiscard]] HWY_INLINE Vector load(const Tile& tile, Index row) const {
    return hn::LoadU(floats, tile.at(row, column));
  }
  HWY_INLINE void store(const Tile& tile, Index row, Vector v) const {
    hn::StoreU(v, floats, tile.at(row, column));
  }
};

/// The same for the last `count` columns. The other lanes read as 0, and their memory is untouched.
struct PartVector {
  Index column;
  Index count;

  [[nodiscard]] HWY_INLINE Vector load(const Tile& tile, Index row) const {
#if HWY_MEM_OPS_MIGHT_FAULT
    float padded[lanes] = {};
    std::memcpy(padded, tile.at(row, column), count * sizeof(float));
    return hn::LoadU(floats, padded);
#else
    return hn::MaskedLoad(hn::FirstN(floats, count), floats, tile.at(row, column));
#endif
  }
  HWY_INLINE void store(const Tile& tile, Index row, Vector v) const {
#if HWY_MEM_OPS_MIGHT_FAULT
    float padded[lanes];
    hn::StoreU(v, floats, padded);
    std::memcpy(tile.at(row, column), padded, count * sizeof(float));
#else
    hn::BlendedStore(v, hn::FirstN(floats, count), floats, tile.at(row, column));
#endif
  }
};

/// Calls visit(access) for each vector of `columns`.
template <class Visit>
HWY_INLINE void for_each_vector(Range columns, const Visit& visit) {
  Index column = columns.begin;
  for (; column + lanes <= columns.end; column += lanes) visit(WholeVector{column});
  if (column < columns.end) visit(PartVector{column, columns.end - column});
}

/// Σ term(row). Four chains hide the latency of an addition.
template <class Term>
HWY_INLINE Vector sum_over_rows(Index rows, const Term& term) {
  Vector a = zeros();
  Vector b = zeros();
  Vector c = zeros();
  Vector d = zeros();
  Index row = 0;
  for (; row + 4 <= rows; row += 4) {
    a = hn::Add(a, term(row));
    b = hn::Add(b, term(row + 1));
    c = hn::Add(c, term(row + 2));
    d = hn::Add(d, term(row + 3));
  }
  for (; row < rows; ++row) a = hn::Add(a, term(row));
  return hn::Add(hn::Add(a, b), hn::Add(c, d));
}

}  // namespace deepnorm::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
