#include "audit/file/slices.hpp"

#include <algorithm>
#include <cmath>

#include "audit/base_init.hpp"
#include "audit/file/fused.hpp"

namespace deepnorm {
namespace {

std::vector<double> fused_deviations(const PlacedMatrix& source, const MatrixSpec& matrix) {
  std::vector<double> deviations;
  const auto add = [&](std::int64_t rows, std::int64_t columns) {
    if (rows != matrix.rows || columns != matrix.columns) {
      deviations.push_back(xavier_deviation(rows, columns));
    }
  };
  add(source.rows, source.columns);
  if (source.name.fusion != Fusion::none) {
    const std::vector<std::int64_t> rows = FusedLayout{}.outputs(source);
    if (!is_value(matrix.role)) add(rows[0] + rows[1], source.columns);
    if (matrix.role != Role::query) add(rows[1] + rows[2], source.columns);
  }
  const std::vector<std::int64_t>& shape = source.tensor->shape;
  if (shape.size() == 3) {
    add(source.experts * source.rows, source.columns);
    // PyTorch takes the last axis for a convolution's window, and Keras and JAX the first.
    add(shape[0] * shape[2], shape[1] * shape[2]);
    add(shape[0] * shape[1], shape[0] * shape[2]);
  }
  return deviations;
}

}  // namespace

void observe_matrices(const StackLayout& stack, Side side, const AuditTarget& target,
                      const BeforeReading& before_reading, Observation& seen) {
  const std::int64_t heads = target.heads[side] != 0 ? target.heads[side] : stack.heads;
  // Only T5 has a table of position biases under that name.
  const bool is_unscaled = heads != 0 && (stack.heads != 0 || target.family == "gpt_neo");
  const std::ptrdiff_t first = std::ssize(seen.tensors);
  // By the kind of fusion that the names suggest.
  std::map<Fusion, FusedLayout> layouts;
  for (const PlacedMatrix& matrix : stack.matrices) {
    before_reading(*matrix.tensor);
    const TensorName& name = matrix.name;
    const bool has_repeats = repeats(*matrix.tensor);
    const auto add = [&](Role role, std::int64_t rows, std::vector<Moments> moments) {
      const std::int64_t fused_rows = name.fusion == Fusion::none ? 3 * rows : matrix.rows;
      MatrixSpec spec{role,
                      rows,
                      matrix.columns,
                      fused_rows,
                      heads == 0 ? 0 : rows / heads,
                      stack.stack.layers};
      if (is_unscaled && role == Role::query && spec.head_size > 0)
        spec.query_factor = 1 / std::sqrt(static_cast<double>(spec.head_size));
      seen.tensors.push_back({.name = matrix.tensor->name,
                              .purpose = Purpose::matrix,
                              .role = plan_name(role, name.cross),
                              .matrix = spec,
                              .stored_shape = matrix.tensor->shape,
                              .side = side,
                              .layer = *name.layer - stack.first_layer,
                              .moments = std::move(moments),
                              .fused_deviations = fused_deviations(matrix, spec),
                              .is_in_layer = true,
                              .is_fused = name.fusion != Fusion::none,
                              .repeats = has_repeats});
    };
    if (name.fusion == Fusion::none) {
      const bool holds_gate = name.role == Role::up && matrix.rows == 2 * matrix.inner;
      const std::vector<std::int64_t> lengths(matrix.experts, matrix.rows * matrix.columns);
      add(*name.role, holds_gate ? matrix.inner : matrix.rows,
          read_moments(*matrix.tensor, lengths));
      continue;
    }
    if (!layouts.contains(name.fusion))
      layouts[name.fusion] = find_fused_layout(matrix, stack, side, heads, target, seen);
    const FusedLayout layout =
        layouts[name.fusion].fits(matrix) ? layouts[name.fusion] : FusedLayout{};
    std::vector<std::int64_t> lengths = layout.outputs(matrix);
    for (std::int64_t& length : lengths) length *= matrix.transposed ? 1 : matrix.columns;
    std::vector<Moments> moments = read_moments(*matrix.tensor, lengths);
    if (layout.value_before_key) std::swap(moments[1], moments[2]);
    const std::vector<std::int64_t> rows = FusedLayout{}.outputs(matrix);
    add(Role::query, rows[0], {moments[0]});
    add(Role::key, rows[1], {moments[1]});
    add(name.cross ? Role::cross_value : Role::value, rows[2], {moments[2]});
  }
  std::stable_sort(seen.tensors.begin() + first, seen.tensors.end(),
                   [](const SeenTensor& a, const SeenTensor& b) { return a.layer < b.layer; });
}

}  // namespace deepnorm
