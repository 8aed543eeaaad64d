#include "model/gradient.hpp"

namespace deepnorm {

bool moves(const Unit& unit, Part part, Trained trained) {
  if (part == Part::bias && !unit.has_bias) return false;
  if (unit.is_norm()) return trained == Trained::all;
  return part == Part::weight || trained != Trained::matrices;
}

void write_gradient(const Matrix& out, const Frame& frame, int unit, Part part) {
  const Unit& own = frame.unit(unit);
  const Matrix dy = frame.cotangent(own.output);
  if (part == Part::bias) return frame.backend.sum_rows(out, own.scale, dy, {});
  const Matrix x = frame.value(own.input);
  if (own.is_norm()) return frame.backend.sum_rows(out, own.scale, dy, x);
  frame.backend.multiply(out, {.a = dy, .b = x, .transpose_b = true, .scale = own.scale});
}

void rescale_to(Backend& backend, const Matrix& direction, const Matrix& tensor,
                const Matrix& sums) {
  const Matrix wanted = sums.block(0, 0, 1, 1);
  const Matrix own = sums.block(0, 1, 1, 1);
  backend.fill(sums, 0);
  backend.add_dot(wanted, 1, tensor, tensor);
  backend.add_dot(own, 1, direction, direction);
  backend.match_norm(direction, wanted, own);
}

}  // namespace deepnorm
