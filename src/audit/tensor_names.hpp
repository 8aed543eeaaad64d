#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "deepnorm/scheme.hpp"

namespace deepnorm {

/// How one stored matrix holds query, key and value.
enum class Fusion { none, stacked, by_head };

/// What a tensor's name says about it. `encoder.layers.3.self_attn.v_proj.weight` is the value
/// matrix of layer 3 in the stack `encoder.layers`.
struct TensorName {
  std::string stack;
  /// Empty outside the layers.
  std::optional<std::int64_t> layer;
  /// The name without its last module: tensors of one branch share it.
  std::string parent;
  /// A fused matrix has `query`. Empty if the name is none that we know.
  std::optional<Role> role;
  Fusion fusion = Fusion::none;
  bool cross = false;
  bool expert = false;
  bool norm_gain = false;
  /// An embedding, a head, a bias or a mask: no gain applies.
  bool exempt = false;
};

TensorName parse_tensor_name(const std::string& name);

}  // namespace deepnorm
