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

  [[nodiscard]] const Unit& unit(int index) const { return block.graph->units[index]; }
  [[nodiscard]] int units() const { return static_cast<int>(block.graph->units.size()); }
  [[nodiscard]] Parameters parameters(int index) const {
    return weights.get(backend, block, index);
  }
  [[nodiscard]] Matrix value(ValueId id) const { return values.at(block, id); }
  [[nodiscard]] Matrix cotangent(ValueId id) const { return cotangents.at(block, id); }
};

}  // namespace deepnorm
