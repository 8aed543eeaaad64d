#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "deepnorm/scheme.hpp"
#include "formats/safetensors.hpp"

namespace deepnorm {

/// How one stored matrix holds query, key and value.
enum class Fusion { none, stacked, by_head };

enum class TensorKind {
  other,
  norm_gain,
  /// Of a matrix, or a norm's shift.
  bias,
  embedding,
  head,
  router,
  /// An attention mask, which may hold −∞.
  mask,
  ignored
};

/// What a tensor's name says about it. `encoder.layers.3.self_attn.v_proj.weight` is the value
/// matrix of layer 3 in the stack `encoder.layers`.
struct TensorName {
  std::string stack;
  /// Empty outside the layers.
  std::optional<std::int64_t> layer;
  /// The name without `weight`, `bias` and the like: a matrix and its bias share it.
  std::string module;
  /// The name without its last module: tensors of one branch share it.
  std::string parent;
  TensorKind kind = TensorKind::other;
  /// A fused matrix has `query`. Empty if the name is no matrix that we know.
  std::optional<Role> role;
  Fusion fusion = Fusion::none;
  bool cross = false;
  bool expert = false;
  /// Flax and Keras store a kernel as [inputs][outputs].
  bool is_kernel = false;
  /// A norm on queries or keys, which belongs to no residual addition.
  bool is_query_key_norm = false;
  /// One of the user's rules gave the kind or the role.
  bool is_from_rule = false;
  /// Of a kernel that has only its class for a name, such as Dense_0.
  std::optional<std::int64_t> dense_number;
};

struct ParsedTensor {
  const StoredTensor* tensor = nullptr;
  TensorName name;
};

/// Every tensor that has values, with what the built-in names say about it.
std::vector<ParsedTensor> parse_tensor_names(const std::vector<StoredTensor>& tensors);

/// The name with dots for the slashes of Flax and Keras, and without TensorFlow's `:0`.
std::string dotted_name(std::string name);

/// Whether the text holds any of the parts.
bool mentions(std::string_view text, std::initializer_list<std::string_view> parts);
/// The same of the name as fold_name gives it.
bool is_called(std::string_view name, std::initializer_list<std::string_view> parts);

}  // namespace deepnorm
