#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace deepnorm {

/// For each enumerator in order, its spellings split by `|`. The first is the one we write. An
/// enumeration joins in by overloading `spellings`.
using Spellings = std::vector<std::string_view>;

// The public enumerations. An optimizer's names are in its row of theory/optimizers.hpp.
#define DEEPNORM_NAMES(Enum, ...) \
  enum class Enum;                \
  inline Spellings spellings(Enum) { return {__VA_ARGS__}; }
DEEPNORM_NAMES(Arch, "encoder|enc|encoder-only|bert", "decoder|dec|decoder-only|gpt",
               "encdec|encoder-decoder|t5")
DEEPNORM_NAMES(Side, "encoder", "decoder")
DEEPNORM_NAMES(Branch, "attn|attention", "cross", "ffn|mlp", "conv")
DEEPNORM_NAMES(Activation, "relu", "gelu", "swiglu")
DEEPNORM_NAMES(Norm, "layernorm", "rmsnorm")
DEEPNORM_NAMES(Positions, "none", "rotary|rope")
DEEPNORM_NAMES(QkNorm, "none", "head", "whole")
DEEPNORM_NAMES(Biases, "all", "none")
DEEPNORM_NAMES(Trained, "matrices", "linear", "all")
DEEPNORM_NAMES(Role, "q", "k", "v", "out", "ffn", "ffn_out", "cross_v", "cross_out")
DEEPNORM_NAMES(Group, "matrices", "query_key", "last_bias", "norm", "inner_bias")
DEEPNORM_NAMES(BackendKind, "auto", "reference", "simd", "cuda")
DEEPNORM_NAMES(Precision, "float32|fp32", "float64|fp64")
DEEPNORM_NAMES(AuditVerdict, "pass", "fail", "inconclusive")
DEEPNORM_NAMES(Verdict, "bounded", "grows", "inconclusive")
DEEPNORM_NAMES(Diagnosis, "learned", "learning", "stalled", "diverged")
#undef DEEPNORM_NAMES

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

/// The names of every enumerator, followed by `more`.
template <class Enum>
std::vector<std::string> names_of(std::vector<std::string> more = {}) {
  auto place = more.begin();
  for (const Enum value : every<Enum>()) place = more.insert(place, name_of(value)) + 1;
  return more;
}

}  // namespace deepnorm
