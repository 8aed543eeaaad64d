#include "model/gradient.hpp"

namespace deepnorm {

bool moves(const Unit& unit, Part part, Trained trained) {
  if (part == Part::bias && !unit.has_bias) return false;
  if (unit.is_norm()) return trained == Trained::all;
  return part == Part::weight || trained != Trained::matrices;
}

void write_gradient(Backend& backend, const Matrix& out, const Unit& unit, Part part,
                    const Matrix& x, const Matrix& dy) {
  if (part == Part::bias) return backend.sum_rows(out, unit.scale, dy, {});
  if (unit.is_norm()) return backend.sum_rows(out, unit.scale, dy, x);
  backend.multiply(out, {.a = dy, .b = x, .transpose_b = true, .scale = unit.scale});
}

void write_gradient(const Matrix& out, const Frame& frame, int unit, Part part) {
  const Unit& own = frame.unit(unit);
  write_gradient(frame.backend, out, own, part, frame.value(own.input),
                 frame.cotangent(own.output));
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
