// The activations. Each is x·gate(x).
// Compiled once for each instruction set, so the include guard toggles.
#if defined(DEEPNORM_SIMD_ACTIVATION) == defined(HWY_TARGET_TOGGLE)
#ifdef DEEPNORM_SIMD_ACTIVATION
#undef DEEPNORM_SIMD_ACTIVATION
#else
#define DEEPNORM_SIMD_ACTIVATION
#endif

#include "backend/backend.hpp"
#include "backend/simd/vector-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace deepnorm::simd::HWY_NAMESPACE {

struct Gate {
  Vector value;
  Vector slope;
};

/// Beyond this, the gates are 0 or 1 in float32, and exp would overflow.
HWY_INLINE Vector within_range(Vector x) { return hn::Min(hn::Max(x, splat(-80)), splat(80)); }

/// The normal distribution, by Abramowitz and Stegun's 26.2.17, which is good to 7.5e-8.
HWY_INLINE Gate gelu_gate(Vector x) {
  const Vector size = hn::Abs(within_range(x));
  const Vector density =
      hn::Mul(exponential(hn::Mul(hn::Mul(size, size), splat(-0.5F))), splat(0.39894228F));
  const Vector t = hn::Div(splat(1), hn::MulAdd(size, splat(0.2316419F), splat(1)));
  const Vector tail = hn::Mul(
      hn::Mul(density, t),
      polynomial(t, 1.330274429F, -1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F));
  return {hn::IfThenElse(hn::Lt(x, zeros()), tail, hn::Sub(splat(1), tail)), density};
}

HWY_INLINE Gate silu_gate(Vector x) {
  const Vector odds = exponential(hn::Neg(within_range(x)));
  const Vector sigmoid = hn::Div(splat(1), hn::Add(splat(1), odds));
  return {sigmoid, hn::Mul(hn::Mul(sigmoid, odds), sigmoid)};
}

template <Nonlinearity Kind>
HWY_INLINE Gate gate(Vector x) {
  if constexpr (Kind == Nonlinearity::gelu) return gelu_gate(x);
  if constexpr (Kind == Nonlinearity::silu) return silu_gate(x);
  return {hn::IfThenElseZero(hn::Gt(x, zeros()), splat(1)), zeros()};
}

}  // namespace deepnorm::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
