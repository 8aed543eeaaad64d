#pragma once

#include "deepnorm/model.hpp"
#include "formats/json_field.hpp"

namespace deepnorm {

/// A stack's layers, or null if the model lacks it.
Json layers_json(const Model& model, Side side);
/// {"N", "M"}.
Json depths_json(const Model& model);
/// `model` with the depths that `field` holds under "N" and "M".
Model read_depths(const JsonField& field, Model model);

}  // namespace deepnorm
