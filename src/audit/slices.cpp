#include "audit/slices.hpp"

#include <algorithm>
#include <cmath>

#include "audit/base_init.hpp"
#include "audit/fused.hpp"
#include "support/lists.hpp"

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

std::string Slice::name() const { return plan_name(matrix.role, cross); }

void add_slice(WeightFinding& finding, const Slice& slice) {
  add_once(finding.roles, slice.name());
  finding.tensors.push_back(slice.tensor);
}

std::vector<Slice> measure_slices(const StackLayout& stack, Side side, WeightAudit& audit,
                                  const std::function<void(const StoredTensor&)>& before_reading) {
  const std::int64_t given = audit.target.value().heads[side];
  const std::int64_t heads = given != 0 ? given : stack.heads;
  std::vector<Slice> slices;
  // By the kind of fusion that the names suggest.
  std::map<Fusion, FusedLayout> layouts;
  for (const PlacedMatrix& matrix : stack.matrices) {
    before_reading(*matrix.tensor);
    const TensorName& name = matrix.name;
    const auto add = [&](Role role, std::int64_t rows, const Moments& moments) {
      const std::int64_t fused_rows = name.fusion == Fusion::none ? 3 * rows : matrix.rows;
      const MatrixSpec spec{role,
                            rows,
                            matrix.columns,
                            fused_rows,
                            heads == 0 ? 0 : rows / heads,
                            stack.stack.layers};
      slices.push_back({matrix.tensor->name, spec, moments, *name.layer - stack.first_layer,
                        name.cross, name.fusion != Fusion::none, fused_deviations(matrix, spec)});
    };
    if (name.fusion == Fusion::none) {
      const bool holds_gate = name.role == Role::up && matrix.rows == 2 * matrix.inner;
      const std::vector<std::int64_t> stretches(matrix.experts, matrix.rows * matrix.columns);
      for (const Moments& moments : read_moments(*matrix.tensor, stretches)) {
        add(*name.role, holds_gate ? matrix.inner : matrix.rows, moments);
      }
      continue;
    }
    if (!layouts.contains(name.fusion)) {
      layouts[name.fusion] = find_fused_layout(matrix, stack, side, heads, audit);
    }
    const FusedLayout layout =
        layouts[name.fusion].fits(matrix) ? layouts[name.fusion] : FusedLayout{};
    std::vector<std::int64_t> stretches = layout.outputs(matrix);
    for (std::int64_t& stretch : stretches) stretch *= matrix.transposed ? 1 : matrix.columns;
    std::vector<Moments> moments = read_moments(*matrix.tensor, stretches);
    if (layout.value_before_key) std::swap(moments[1], moments[2]);
    const std::vector<std::int64_t> rows = FusedLayout{}.outputs(matrix);
    add(Role::query, rows[0], moments[0]);
    add(Role::key, rows[1], moments[1]);
    add(name.cross ? Role::cross_value : Role::value, rows[2], moments[2]);
  }
  std::stable_sort(slices.begin(), slices.end(),
                   [](const Slice& a, const Slice& b) { return a.layer < b.layer; });
  return slices;
}

}  // namespace deepnorm
