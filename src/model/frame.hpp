#pragma once

#include "model/store.hpp"
#include "model/weights.hpp"

namespace deepnorm {

/// One visit to one block: all that its passes read and write.
struct Frame {
  Backend& backend;
  Block block;
  Weights& weights;
  const Store& values;
  const Store& cotangents;

  [[nodiscard]] const Module& module(int index) const { return block.graph().modules[index]; }
  [[nodiscard]] int modules() const { return static_cast<int>(block.graph().modules.size()); }
  [[nodiscard]] Parameters parameters(int index) const {
    return weights.get(backend, block, index);
  }
  /// scale·W·b, with the rest of `product`.
  void multiply(const Matrix& out, int index, Product product, bool with_bias = false) const {
    product.scale = module(index).scale;
    weights.multiply(backend, block, index, out, product, with_bias);
  }
  [[nodiscard]] Matrix value(ValueId id) const { return values.at(block, id); }
  [[nodiscard]] Matrix cotangent(ValueId id) const { return cotangents.at(block, id); }
};

class FirstStep;

/// Computes a block's values from its input.
void forward(const Frame& frame);

/// Computes its cotangents from that of its output. Those of the block's input and of the encoder's
/// output are right only if `passes_on` is set.
void backward(const Frame& frame, bool passes_on);

/// Computes its tangents from that of its input, as the parameters move along `step`.
void tangent(const Frame& frame, const Store& tangents, FirstStep& step);

}  // namespace deepnorm
