#include "formats/depths.hpp"

#include <fmt/format.h>

#include "formats/json.hpp"
#include "support/text.hpp"

namespace deepnorm {

std::string title_of(const Model& model) {
  const EnumMap<Arch, const char*, 3> titles{{"encoder-only", "decoder-only", "encoder-decoder"}};
  const bool one = model.arch() != Arch::encdec && model.depth() == 1;
  // As --sublayers makes them. Without a word, they would be read as the usual layers.
  const bool are_single = model.arch() != Arch::encdec && model.sublayers() == model.depth() &&
                          model.stack(model.sides().front()).pattern.size() > 1;
  return fmt::format("{}, {} layer{}{}", titles[model.arch()], depth_text(model), one ? "" : "s",
                     are_single ? " of one sublayer" : "");
}

std::string depth_text(const Model& model) {
  return join(model.sides(), " + ", [&](Side s) { return std::to_string(model.stack(s).layers); });
}

std::string base_text(const Recipe& recipe) {
  std::vector<std::string> parts;
  if (recipe.base) parts.push_back(layers_text(*recipe.base));
  if (recipe.base_width) parts.push_back(fmt::format("width {}", *recipe.base_width));
  return join(parts, " of ");
}

Json layers_json(const Model& model, Side side) {
  return model.stacks[side] ? Json(model.stack(side).layers) : Json();
}

Json depths_json(const Model& model) {
  return {{"N", layers_json(model, Side::encoder)}, {"M", layers_json(model, Side::decoder)}};
}

Model read_depths(const JsonField& field, Model model) {
  for (const Side side : model.sides()) {
    model.stacks[side]->layers = field[side == Side::encoder ? "N" : "M"].whole(1, max_layers);
  }
  return model;
}

}  // namespace deepnorm
