#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "deepnorm/enum_map.hpp"

namespace deepnorm {

inline constexpr std::int64_t max_layers = 1'000'000'000;
inline constexpr std::int64_t max_width = 65'536;
inline constexpr std::int64_t max_ffn = 1'048'576;
/// The most branches in one cycle of a pattern.
inline constexpr std::size_t max_pattern_branches = 1024;

enum class Arch { encoder, decoder, encdec };

/// Which of a model's two stacks.
enum class Side { encoder, decoder };
inline constexpr std::array both_sides{Side::encoder, Side::decoder};
template <class Value>
using PerSide = EnumMap<Side, Value, 2>;

/// The function that a sublayer adds to the residual stream. `convolution` is Conformer's branch,
/// which has a norm inside.
enum class Branch { attention, cross_attention, feed_forward, convolution };

/// One residual addition. Several branches run in parallel.
using Sublayer = std::vector<Branch>;
using Layer = std::vector<Sublayer>;
/// The layers that a stack repeats, in order. Usually there is one.
using Pattern = std::vector<Layer>;

/// Reads a pattern such as `ffn,attn,conv,ffn`, `attn+ffn` (parallel) or `attn,ffn/attn,cross,ffn`
/// (a cycle of two layers). Throws InputError.
Pattern parse_pattern(std::string_view text);
/// The inverse of parse_pattern.
std::string pattern_text(const Pattern& pattern);
/// The paper's layer: attention, cross-attention in an encoder-decoder's decoder, feed-forward.
Pattern paper_pattern(Arch arch, Side side);

struct Stack {
  Pattern pattern;
  /// The last cycle of the pattern may be cut short.
  std::int64_t layers = 0;

  /// K, the number of residual additions.
  [[nodiscard]] std::int64_t sublayers() const;
  [[nodiscard]] std::int64_t count(Branch branch) const;
  bool operator==(const Stack&) const = default;
};

/// The residual structure of a Transformer: all that the constants depend on.
struct Model {
  PerSide<std::optional<Stack>> stacks;

  /// The paper's three architectures. Each throws InputError for a depth outside 1 to max_layers.
  static Model encoder_only(std::int64_t layers);
  static Model decoder_only(std::int64_t layers);
  static Model encoder_decoder(std::int64_t encoder_layers, std::int64_t decoder_layers);

  [[nodiscard]] Arch arch() const;
  /// The stacks that the model has, the encoder first.
  [[nodiscard]] std::vector<Side> sides() const;
  /// Throws std::bad_optional_access if the model lacks that stack.
  [[nodiscard]] const Stack& stack(Side side) const { return stacks[side].value(); }
  /// The layers of the deeper stack.
  [[nodiscard]] std::int64_t depth() const;
  /// The sublayers of both stacks together.
  [[nodiscard]] std::int64_t sublayers() const;
  /// The branches of this kind in both stacks together.
  [[nodiscard]] std::int64_t count(Branch branch) const;
  /// The layers in the longer cycle of the two patterns.
  [[nodiscard]] std::int64_t longest_cycle() const;
  [[nodiscard]] bool has_paper_patterns() const;
  /// This model with `layers` in its deeper stack. The other keeps the ratio, rounded to whole
  /// cycles of its pattern and at least one.
  [[nodiscard]] Model at_depth(std::int64_t layers) const;
  /// Throws InputError if there is no stack, a depth is out of range, a pattern is empty, or
  /// cross-attention is misplaced or missing.
  void validate() const;
  bool operator==(const Model&) const = default;
};

enum class Activation { relu, gelu, swiglu };
enum class Norm { layernorm, rmsnorm };
/// Rotary positions turn self-attention's query and key, after any QK-norm. Feature i of a head
/// pairs with i + size/2, at the angle position · rotary_base^(−2i/size).
enum class Positions { none, rotary };
inline constexpr double rotary_base = 10'000;
/// A norm on query and key: over each head, with one gain vector for all; or over the projection.
enum class QkNorm { none, head, whole };
/// Of the matrices. A norm has a shift if it is a LayerNorm.
enum class Biases { all, none };

/// The sizes inside a layer. The defaults are those of the paper's Figure 5.
struct Shape {
  std::int64_t width = 64;
  std::int64_t ffn = 128;
  std::int64_t heads = 2;
  Activation activation = Activation::relu;
  Norm norm = Norm::layernorm;
  /// Query head h reads key and value head ⌊h·kv_heads/heads⌋. Empty: one for each.
  std::optional<std::int64_t> kv_heads{};
  /// Empty: the width over the heads.
  std::optional<std::int64_t> head_size{};
  Positions positions = Positions::none;
  QkNorm qk_norm = QkNorm::none;
  Biases biases = Biases::all;

  [[nodiscard]] std::int64_t key_value_heads() const { return kv_heads.value_or(heads); }
  [[nodiscard]] std::int64_t size_of_head() const { return head_size.value_or(width / heads); }
  /// The same block at a small width, with its ratios kept as far as heads of eight features allow.
  [[nodiscard]] Shape narrowed(std::int64_t narrow_width = 64) const;
  /// The same block at another width, with its ratios and its head size. Throws InputError if that
  /// gives no whole number of heads.
  [[nodiscard]] Shape at_width(std::int64_t other) const;
  /// Throws InputError if a size is out of range, or the sizes do not fit each other.
  void validate() const;
  bool operator==(const Shape&) const = default;
};

}  // namespace deepnorm
