#pragma once

#include "model/frame.hpp"

namespace deepnorm {

inline const Matrix& part_of(const Parameters& parameters, Part part) {
  return part == Part::weight ? parameters.weight : parameters.bias;
}

/// Whether a step moves this tensor.
bool moves(const Unit& unit, Part part, Trained trained);

/// Writes the loss's gradient for one tensor, from its unit's input and its output's cotangent.
void write_gradient(Backend& backend, const Matrix& out, const Unit& unit, Part part,
                    const Matrix& x, const Matrix& dy);
void write_gradient(const Matrix& out, const Frame& frame, int unit, Part part);

/// LAMB's trust ratio: rescales `direction` to the norm of `tensor`. `sums` is 1 × 2 scratch.
void rescale_to(Backend& backend, const Matrix& direction, const Matrix& tensor,
                const Matrix& sums);

}  // namespace deepnorm
