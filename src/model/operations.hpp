#pragma once

#include "model/first_step.hpp"
#include "model/frame.hpp"

namespace deepnorm {

/// Computes a block's values from its input.
void forward(const Frame& frame);

/// Computes its cotangents from that of its output. Those of the block's input and of the encoder's
/// output are left alone unless `passes_on` is set.
void backward(const Frame& frame, bool passes_on);

/// Computes its tangents from that of its input, as the parameters move along `step`.
void tangent(const Frame& frame, const Store& tangents, FirstStep& step);

}  // namespace deepnorm
