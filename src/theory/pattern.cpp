#include <fmt/format.h>

#include "deepnorm/error.hpp"
#include "deepnorm/model.hpp"
#include "theory/names.hpp"
#include "theory/text.hpp"

namespace deepnorm {

Pattern parse_pattern(std::string_view text) {
  const std::string what = "pattern " + in_quotes(text);
  Pattern pattern;
  std::size_t branches = 0;
  for (const std::string_view layer_text : split(text, '/')) {
    Layer& layer = pattern.emplace_back();
    for (const std::string_view sublayer_text : split(layer_text, ',')) {
      Sublayer& sublayer = layer.emplace_back();
      for (const std::string_view branch : split(sublayer_text, '+')) {
        if (branch.empty()) {
          throw InputError(what + " has an empty sublayer. Write it like attn,ffn or attn+ffn.");
        }
        if (++branches > max_pattern_branches) {
          throw InputError(fmt::format("{} has over {} branches. Give one cycle of it.", what,
                                       max_pattern_branches));
        }
        sublayer.push_back(parse_name<Branch>(branch, what));
      }
    }
  }
  return pattern;
}

std::string pattern_text(const Pattern& pattern) {
  std::vector<std::string> layers;
  for (const Layer& layer : pattern) {
    std::vector<std::string> sublayers;
    for (const Sublayer& sublayer : layer) {
      std::vector<std::string> branches;
      for (const Branch branch : sublayer) branches.push_back(name_of(branch));
      sublayers.push_back(join(branches, "+"));
    }
    layers.push_back(join(sublayers, ","));
  }
  return join(layers, "/");
}

Pattern paper_pattern(Arch arch, Side side) {
  const bool has_cross = arch == Arch::encdec && side == Side::decoder;
  return parse_pattern(has_cross ? "attn,cross,ffn" : "attn,ffn");
}

}  // namespace deepnorm
