#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "deepnorm/model.hpp"
#include "deepnorm/scheme.hpp"

namespace deepnorm {

/// For each enumerator in order, its spellings split by `|`. The first is the one we write. An
/// enumeration joins in by overloading `spellings`.
using Spellings = std::vector<std::string_view>;

// clang-format off
inline Spellings spellings(Arch) {
  return {"encoder|enc|encoder-only|bert", "decoder|dec|decoder-only|gpt", "encdec|encoder-decoder|t5"};
}
inline Spellings spellings(Side) { return {"encoder", "decoder"}; }
inline Spellings spellings(Branch) { return {"attn|attention", "cross", "ffn|mlp", "conv"}; }
inline Spellings spellings(Activation) { return {"relu", "gelu", "swiglu"}; }
inline Spellings spellings(Norm) { return {"layernorm", "rmsnorm"}; }
inline Spellings spellings(Optimizer) { return {"sgd", "adam|adamw", "lamb"}; }
inline Spellings spellings(Trained) { return {"matrices", "linear", "all"}; }
inline Spellings spellings(Role) { return {"q", "k", "v", "out", "ffn", "ffn_out", "cross_v", "cross_out"}; }
inline Spellings spellings(Group) { return {"matrices", "query_key", "last_bias", "norm", "inner_bias"}; }
inline Spellings spellings(Placement) { return {"post", "pre"}; }
// clang-format on

/// The position of `text` in `choices`. Throws an InputError that names `what` and lists them.
std::size_t find_spelling(const Spellings& choices, std::string_view text, std::string_view what);

template <class Enum>
std::string name_of(Enum value) {
  const std::string_view all = spellings(value).at(static_cast<std::size_t>(value));
  return std::string(all.substr(0, all.find('|')));
}

/// Ignores letter case and hyphens. `what` is the flag or key, for the error message.
template <class Enum>
Enum parse_name(std::string_view text, std::string_view what) {
  return static_cast<Enum>(find_spelling(spellings(Enum{}), text, what));
}

template <class Enum>
std::vector<Enum> every() {
  std::vector<Enum> all(spellings(Enum{}).size());
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = static_cast<Enum>(i);
  return all;
}

inline const char* depth_flag(Side side) { return side == Side::encoder ? "-N" : "-M"; }

/// "SGD", "Adam", "LAMB".
std::string title_of(Optimizer optimizer);
/// "encoder-decoder, 100 + 100 layers".
std::string title_of(const Model& model);
/// "100 + 100", or "24" for a single stack.
std::string depth_text(const Model& model);

}  // namespace deepnorm
