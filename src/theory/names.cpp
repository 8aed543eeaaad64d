#include "theory/names.hpp"

#include <fmt/format.h>

#include "deepnorm/error.hpp"
#include "theory/text.hpp"

namespace deepnorm {

std::size_t find_spelling(const Spellings& choices, std::string_view text, std::string_view what) {
  std::vector<std::string> names;
  for (const std::string_view choice : choices) {
    const std::vector<std::string_view> aliases = split(choice, '|');
    for (const std::string_view alias : aliases) {
      if (fold_name(alias) == fold_name(text)) return names.size();
    }
    names.emplace_back(aliases.front());
  }
  throw InputError(
      fmt::format("{}: {} is unknown. Choose from: {}.", what, in_quotes(text), join(names, ", ")));
}

std::string title_of(Optimizer optimizer) {
  return PerOptimizer<const char*>{{"SGD", "Adam", "LAMB"}}[optimizer];
}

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
  std::vector<std::string> depths;
  for (const Side side : model.sides()) depths.push_back(std::to_string(model.stack(side).layers));
  return join(depths, " + ");
}

}  // namespace deepnorm
