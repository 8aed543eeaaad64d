// Kernels over each column: norms, softmax and the loss. Lanes are tokens, so none sums across.
// Compiled once for each instruction set, so the include guard toggles.
#if defined(DEEPNORM_SIMD_COLUMNS) == defined(HWY_TARGET_TOGGLE)
#ifdef DEEPNORM_SIMD_COLUMNS
#undef DEEPNORM_SIMD_COLUMNS
#else
#define DEEPNORM_SIMD_COLUMNS
#endif

#include "backend/simd/vector-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace deepnorm::simd::HWY_NAMESPACE {

inline void normalize(Tile out, Tile inverse_deviation, Tile x, Range columns, bool centre,
                      float epsilon) {
  const Vector per_row = splat(1 / static_cast<float>(x.rows));
  for_each_vector(columns, [&](auto at) HWY_ATTR {
    const auto value = [&](Index row) HWY_ATTR { return at.load(x, row); };
    const Vector mean = centre ? hn::Mul(sum_over_rows(x.rows, value), per_row) : zeros();
    const Vector squares = sum_over_rows(x.rows, [&](Index row) HWY_ATTR {
      const Vector z = hn::Sub(value(row), mean);
      return hn::Mul(z, z);
    });
    const Vector deviation = hn::Sqrt(hn::MulAdd(squares, per_row, splat(epsilon)));
    const Vector factor = hn::Add(hn::Div(splat(1), deviation), poison(squares));
    at.store(inverse_deviation, 0, factor);
    for (Index row = 0; row < x.rows; ++row) {
      at.store(out, row, hn::Mul(hn::Sub(value(row), mean), factor));
    }
  });
}

inline void normalize_derivative(Tile out, Tile v, Tile normalized, Tile inverse_deviation,
                                 Tile addend, Range columns, bool centre) {
  const Vector per_row = splat(1 / static_cast<float>(v.rows));
  for_each_vector(columns, [&](auto at) HWY_ATTR {
    const auto value = [&](Index row) HWY_ATTR { return at.load(v, row); };
    const auto product = [&](Index row)
                             HWY_ATTR { return hn::Mul(value(row), at.load(normalized, row)); };
    const Vector mean = centre ? hn::Mul(sum_over_rows(v.rows, value), per_row) : zeros();
    const Vector along = hn::Mul(sum_over_rows(v.rows, product), per_row);
    const Vector factor = at.load(inverse_deviation, 0);
    for (Index row = 0; row < v.rows; ++row) {
      const Vector across =
          hn::NegMulAdd(at.load(normalized, row), along, hn::Sub(value(row), mean));
      at.store(out, row, hn::MulAdd(across, factor, addend ? at.load(addend, row) : zeros()));
    }
  });
}

/// Writes the softmax of one vector of columns, and returns the log of its denominator's parts:
/// the maximum in `top`, and the sum of exp(score − top). If `causal`, a row beyond the column's
/// own index gets 0.
template <class Access>
HWY_INLINE Vector softmax_vector(Tile out, Tile scores, Access at, bool causal, Vector& top) {
  const Vector last_row = causal ? hn::Iota(floats, static_cast<float>(at.column))
                                 : splat(static_cast<float>(scores.rows));
  const Index rows = causal ? std::min(scores.rows, at.column + lanes) : scores.rows;
  const auto visible = [&](Index row)
                           HWY_ATTR { return hn::Le(splat(static_cast<float>(row)), last_row); };
  top = at.load(scores, 0);
  for (Index row = 1; row < rows; ++row) {
    top = hn::IfThenElse(visible(row), hn::Max(top, at.load(scores, row)), top);
  }
  Vector total = zeros();
  for (Index row = 0; row < rows; ++row) {
    const Vector raised =
        hn::IfThenElseZero(visible(row), exponential(hn::Sub(at.load(scores, row), top)));
    total = hn::Add(total, raised);
    at.store(out, row, raised);
  }
  const Vector factor = hn::Div(splat(1), total);
  for (Index row = 0; row < rows; ++row) at.store(out, row, hn::Mul(at.load(out, row), factor));
  for (Index row = rows; row < scores.rows; ++row) at.store(out, row, zeros());
  return total;
}

inline void softmax_in_place(Tile scores, bool causal) {
  for_each_vector({0, scores.columns}, [&](auto at) HWY_ATTR {
    Vector top = zeros();
    softmax_vector(scores, scores, at, causal, top);
  });
}

/// Multiplies v by the softmax's Jacobian, which is symmetric.
inline void softmax_derivative_in_place(Tile v, Tile weights) {
  for_each_vector({0, v.columns}, [&](auto at) HWY_ATTR {
    const Vector mean = sum_over_rows(v.rows, [&](Index row) HWY_ATTR {
      return hn::Mul(at.load(v, row), at.load(weights, row));
    });
    for (Index row = 0; row < v.rows; ++row) {
      at.store(v, row, hn::Mul(hn::Sub(at.load(v, row), mean), at.load(weights, row)));
    }
  });
}

inline float cross_entropy(Tile gradient, Tile logits, Tile targets, float weight) {
  double loss = 0;
  for_each_vector({0, logits.columns}, [&](auto at) HWY_ATTR {
    Vector top = zeros();
    const Vector total = softmax_vector(gradient, logits, at, false, top);
    const Vector log_total = hn::Add(hn::Log(floats, total), poison(total));
    const Vector scored =
        sum_over_rows(logits.rows, [&](Index row) HWY_ATTR { return at.load(targets, row); });
    loss += lane_sum(sum_over_rows(logits.rows, [&](Index row) HWY_ATTR {
      const Vector wanted = at.load(targets, row);
      at.store(gradient, row,
               hn::Mul(hn::MulSub(at.load(gradient, row), scored, wanted), splat(weight)));
      return hn::Mul(wanted, hn::Sub(log_total, hn::Sub(at.load(logits, row), top)));
    }));
  });
  return weight * static_cast<float>(loss);
}

}  // namespace deepnorm::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
