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

/// Calls visit(count, first) for groups of `count` vectors side by side. A group reads whole cache
/// lines, and its sums are independent, which hides the latency of an addition.
template <class Visit>
HWY_INLINE void for_each_group(Range columns, const Visit& visit) {
  constexpr int group = 4;
  for (; columns.size() >= group * lanes; columns.begin += group * lanes) {
    visit(std::integral_constant<int, group>{}, WholeVector{columns.begin});
  }
  if (columns.size() >= 2 * lanes) {
    visit(std::integral_constant<int, 2>{}, WholeVector{columns.begin});
    columns.begin += 2 * lanes;
  }
  for_each_vector(columns, [&](auto at) HWY_ATTR { visit(std::integral_constant<int, 1>{}, at); });
}

/// Calls visit(i, access, row) over all rows of a group.
template <int Count, class Access, class Visit>
HWY_INLINE void down_group(Access first, Index rows, const Visit& visit) {
  for (Index row = 0; row < rows; ++row) {
#pragma GCC unroll 4
    for (int i = 0; i < Count; ++i) {
      Access at = first;
      at.column += i * lanes;
      visit(i, at, row);
    }
  }
}

template <int Count, class Access>
HWY_NOINLINE void normalize_group(Tile out, Tile inverse_deviation, Tile x, Access first,
                                  bool centre, float epsilon) {
  const Vector per_row = splat(1 / static_cast<float>(x.rows));
  Vector mean[Count];
  Vector factor[Count];
  down_group<Count>(first, 1, [&](int i, auto, Index) HWY_ATTR { mean[i] = factor[i] = zeros(); });
  down_group<Count>(first, centre ? x.rows : 0, [&](int i, auto at, Index row) HWY_ATTR {
    mean[i] = hn::MulAdd(at.load(x, row), per_row, mean[i]);
  });
  down_group<Count>(first, x.rows, [&](int i, auto at, Index row) HWY_ATTR {
    const Vector z = hn::Sub(at.load(x, row), mean[i]);
    factor[i] = hn::MulAdd(z, z, factor[i]);
  });
  down_group<Count>(first, 1, [&](int i, auto at, Index) HWY_ATTR {
    const Vector deviation = hn::Sqrt(hn::MulAdd(factor[i], per_row, splat(epsilon)));
    factor[i] = hn::Add(hn::Div(splat(1), deviation), poison(deviation));
    at.store(inverse_deviation, 0, factor[i]);
  });
  down_group<Count>(first, x.rows, [&](int i, auto at, Index row) HWY_ATTR {
    at.store(out, row, hn::Mul(hn::Sub(at.load(x, row), mean[i]), factor[i]));
  });
}

template <int Count, class Access>
HWY_NOINLINE void normalize_derivative_group(Tile out, Tile v, Tile normalized,
                                             Tile inverse_deviation, Tile addend, Access first,
                                             bool centre) {
  const float per_row = 1 / static_cast<float>(v.rows);
  Vector mean[Count];
  Vector along[Count];
  Vector factor[Count];
  down_group<Count>(first, 1, [&](int i, auto, Index) HWY_ATTR { mean[i] = along[i] = zeros(); });
  down_group<Count>(first, v.rows, [&](int i, auto at, Index row) HWY_ATTR {
    const Vector value = at.load(v, row);
    mean[i] = hn::Add(mean[i], value);
    along[i] = hn::MulAdd(value, at.load(normalized, row), along[i]);
  });
  down_group<Count>(first, 1, [&](int i, auto at, Index) HWY_ATTR {
    mean[i] = hn::Mul(mean[i], splat(centre ? per_row : 0));
    along[i] = hn::Mul(along[i], splat(per_row));
    factor[i] = at.load(inverse_deviation, 0);
  });
  down_group<Count>(first, v.rows, [&](int i, auto at, Index row) HWY_ATTR {
    const Vector across =
        hn::NegMulAdd(at.load(normalized, row), along[i], hn::Sub(at.load(v, row), mean[i]));
    at.store(out, row, hn::MulAdd(across, factor[i], addend ? at.load(addend, row) : zeros()));
  });
}

inline void normalize(Tile out, Tile inverse_deviation, Tile x, Range columns, bool centre,
                      float epsilon) {
  for_each_group(columns, [&](auto count, auto first) HWY_ATTR {
    normalize_group<count()>(out, inverse_deviation, x, first, centre, epsilon);
  });
}

inline void normalize_derivative(Tile out, Tile v, Tile normalized, Tile inverse_deviation,
                                 Tile addend, Range columns, bool centre) {
  for_each_group(columns, [&](auto count, auto first) HWY_ATTR {
    normalize_derivative_group<count()>(out, v, normalized, inverse_deviation, addend, first,
                                        centre);
  });
}

/// Writes the softmax of one vector of columns, with their maximum in `top`, and returns the sum of
/// exp(score − top). A row over `lead` beyond the column's own index gets 0.
template <class Access>
HWY_INLINE Vector softmax_vector(Tile out, Tile scores, Access at, Index lead, Vector& top) {
  const Vector last_row = hn::Iota(floats, static_cast<float>(lead + at.column));
  const Index rows = std::min(scores.rows, lead + at.column + lanes);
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

inline void softmax_in_place(Tile scores, Index lead) {
  for_each_vector({0, scores.columns}, [&](auto at) HWY_ATTR {
    Vector top = zeros();
    softmax_vector(scores, scores, at, lead, top);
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
    const Vector total = softmax_vector(gradient, logits, at, logits.rows, top);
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
