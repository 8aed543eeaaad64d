#include <algorithm>

#include "audit/file/layout.hpp"
#include "theory/roles.hpp"

namespace deepnorm {
namespace {

/// Each expert is measured alone, so this bounds the memory that one tensor can ask for.
constexpr std::int64_t max_stacked_experts = 4096;

/// A tensor with an axis of experts or of heads. Families order its axes differently, so the
/// width tells which is which. The sizes stay 0 if the shape is none that we know.
void size_by_width(PlacedMatrix& matrix, std::int64_t width) {
  const std::vector<std::int64_t>& shape = matrix.tensor->shape;
  const TensorName& name = matrix.name;
  const bool has_heads = name.is_kernel || name.is_from_rule;
  if (name.fusion == Fusion::none && shape.size() != 3) return;
  if (name.fusion != Fusion::none) {
    // [width][3][heads][head size] is three slices of columns.
    if (!has_heads || shape[0] != width || shape[1] != 3) return;
    matrix.transposed = true;
    matrix.name.fusion = Fusion::stacked;
  } else if (is_feed_forward(*name.role)) {
    if (!(name.expert || name.is_from_rule) || shape[0] > max_stacked_experts) return;
    if (shape[1] != width && shape[2] != width) return;
    matrix.experts = shape[0];
    matrix.name.expert = true;
  } else if (name.is_kernel && name.cross && !ends_branch(*name.role)) {
    width = shape[0];
  } else if (!has_heads || std::ranges::count(shape, width) == 0) {
    return;
  }
  matrix.rows = matrix.tensor->elements / matrix.experts / width;
  matrix.columns = width;
  if (ends_branch(*name.role)) std::swap(matrix.rows, matrix.columns);
}

bool fits_role(const PlacedMatrix& matrix, std::int64_t width) {
  const Role role = *matrix.name.role;
  if (matrix.rows == 0) return false;
  if (matrix.name.fusion != Fusion::none) {
    const std::int64_t keys_and_values = matrix.rows - matrix.inner;
    return matrix.columns == width && keys_and_values > 0 && keys_and_values % 2 == 0 &&
           (!matrix.name.cross || matrix.rows == 3 * matrix.inner);
  }
  if (ends_branch(role)) return matrix.rows == width;
  return matrix.columns == width || (matrix.name.cross && role != Role::query);
}

StackLayout shaped(StackLayout stack, bool weights_are_transposed) {
  std::map<std::int64_t, int> votes{{0, 0}};
  for (PlacedMatrix& matrix : stack.matrices) {
    const Role role = *matrix.name.role;
    if (matrix.tensor->shape.size() == 2) {
      matrix.transposed = matrix.name.is_kernel || weights_are_transposed;
      matrix.rows = matrix.tensor->shape[matrix.transposed ? 1 : 0];
      matrix.columns = matrix.tensor->shape[matrix.transposed ? 0 : 1];
      ++votes[ends_branch(role) ? matrix.rows : matrix.columns];
    } else if (matrix.name.is_kernel && ends_branch(role)) {
      ++votes[matrix.tensor->shape.back()];
    }
  }
  stack.width = std::ranges::max_element(votes, {}, [](auto vote) { return vote.second; })->first;
  std::map<std::pair<std::string, bool>, std::int64_t> inner_of;
  const auto inner = [&](const PlacedMatrix& matrix) -> std::int64_t& {
    return inner_of[{matrix.name.parent, is_feed_forward(*matrix.name.role)}];
  };
  for (PlacedMatrix& matrix : stack.matrices) {
    if (matrix.tensor->shape.size() > 2 && stack.width > 0) size_by_width(matrix, stack.width);
    if (ends_branch(*matrix.name.role)) inner(matrix) = matrix.columns;
  }
  for (PlacedMatrix& matrix : stack.matrices) {
    matrix.inner = inner(matrix);
    if (matrix.inner == 0 && matrix.name.fusion != Fusion::none) matrix.inner = stack.width;
  }
  std::erase_if(stack.matrices,
                [&](const PlacedMatrix& matrix) { return !fits_role(matrix, stack.width); });
  return stack;
}

}  // namespace

void read_shapes(StackLayout& stack) {
  const std::size_t named = stack.matrices.size();
  StackLayout best = shaped(stack, false);
  // The name `weight` does not say which way a matrix is stored, so the way that fits is taken.
  if (best.matrices.size() < named) {
    StackLayout turned = shaped(std::move(stack), true);
    if (turned.matrices.size() > best.matrices.size()) best = std::move(turned);
  }
  stack = std::move(best);
}

}  // namespace deepnorm
