#pragma once

#include "deepnorm/constants.hpp"
#include "formats/json_field.hpp"

namespace deepnorm {

inline const char* depth_flag(Side side) { return side == Side::encoder ? "-N" : "-M"; }
/// "encoder-decoder, 100 + 100 layers".
std::string title_of(const Model& model);
/// "100 + 100", or "24" for a single stack.
std::string depth_text(const Model& model);
/// "24 layers", or "1 layer".
inline std::string layers_text(const Model& model) {
  const std::string depth = depth_text(model);
  return depth + (depth == "1" ? " layer" : " layers");
}
/// "4 layers of width 64", or the half of that which the recipe has.
std::string base_text(const Recipe& recipe);

/// A stack's layers, or null if the model lacks it.
Json layers_json(const Model& model, Side side);
/// {"N", "M"}.
Json depths_json(const Model& model);
/// `model` with the depths that `field` holds under "N" and "M".
Model read_depths(const JsonField& field, Model model);

}  // namespace deepnorm
