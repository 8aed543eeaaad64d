#include "formats/model_json.hpp"

namespace deepnorm {

Json layers_json(const Model& model, Side side) {
  return model.stacks[side] ? Json(model.stack(side).layers) : Json();
}

Json depths_json(const Model& model) {
  return Json::object(
      {{"N", layers_json(model, Side::encoder)}, {"M", layers_json(model, Side::decoder)}});
}

Model read_depths(const JsonField& field, Model model) {
  for (const Side side : model.sides()) {
    model.stacks[side]->layers = field[side == Side::encoder ? "N" : "M"].whole(1, max_layers);
  }
  return model;
}

}  // namespace deepnorm
