#pragma once

#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "backend/backend.hpp"
#include "deepnorm/constants.hpp"

namespace deepnorm {

/// An activation of a sublayer: an index into Graph::values.
using ValueId = int;
inline constexpr ValueId input_value = 0;
/// The encoder's output, which cross-attention reads.
inline constexpr ValueId memory_value = 1;
inline constexpr ValueId output_value = 2;

struct Value {
  Index rows = 0;
  /// Whether a derivative reads the value, and whether a parameter's gradient reads its cotangent.
  bool read_later = false;
  bool cotangent_read_later = false;
};

/// A matrix and its bias, or a norm's gain and shift. Either may be absent.
struct Parameters {
  Matrix weight{};
  Matrix bias{};
};

enum class Part { weight, bias };

/// The description of one Parameters.
struct Unit {
  /// torchscale's name for it within a layer, such as "self_attn.q_proj".
  std::string name;
  /// Empty for a norm.
  std::optional<Role> role{};
  Index rows = 1;
  Index columns = 0;
  bool has_bias = false;
  EnumMap<Part, Group, 2> group{};
  /// Multiplies its output.
  double scale = 1;
  ValueId input = 0;
  ValueId output = 0;
  /// Where it starts among its sublayer's parameters.
  Index offset = 0;

  [[nodiscard]] bool is_norm() const { return !role; }
  /// Rows a large power of two apart would share a few cache sets, so they are padded.
  [[nodiscard]] Index stride() const { return columns % 128 == 0 ? columns + 16 : columns; }
  [[nodiscard]] Index bias_size() const { return is_norm() ? columns : rows; }
  [[nodiscard]] Index size() const { return rows * stride() + (bias_size() + 15) / 16 * 16; }
  /// This unit's tensors, laid out from the start of `room`.
  [[nodiscard]] Parameters in(const Matrix& room) const {
    return {room.carve(0, rows, stride()).block(0, 0, rows, columns),
            has_bias ? room.carve(rows * stride(), 1, bias_size()) : Matrix{}};
  }
};

/// An operand that other operations read too. The backward pass adds to its cotangent if a later
/// operation has already written it.
struct SharedInput {
  ValueId id = 0;
  bool accumulates = false;
};

/// out = scale·(W·in + b) + residual_scale·residual.
struct LinearOp {
  int unit = 0;
  SharedInput in{};
  ValueId out = 0;
  std::optional<SharedInput> residual{};
  double residual_scale = 1;
};

struct NormalizeOp {
  SharedInput in{};
  ValueId out = 0;
  ValueId inverse_deviation = 0;
  bool centre = true;
  double epsilon = 0;
};

/// A norm's gain and shift.
struct AffineOp {
  int unit = 0;
  ValueId in = 0;
  ValueId out = 0;
};

struct AttentionOp {
  ValueId query = 0;
  ValueId key = 0;
  ValueId value = 0;
  ValueId weights = 0;
  ValueId out = 0;
  Index heads = 1;
  Index sequence_length = 1;
  bool causal = false;
};

struct ActivationOp {
  ValueId in = 0;
  ValueId out = 0;
  Nonlinearity kind = Nonlinearity::relu;
};

/// The elementwise product in SwiGLU.
struct GateOp {
  ValueId gate = 0;
  ValueId in = 0;
  ValueId out = 0;
};

using Op = std::variant<LinearOp, NormalizeOp, AffineOp, AttentionOp, ActivationOp, GateOp>;

/// One sublayer, or the norm that ends a pre-norm stack, as operations on numbered values. It owns
/// no storage, and serves every repeat of its pattern.
struct Graph {
  std::vector<Value> values;
  std::vector<Unit> units;
  std::vector<Op> ops;
  Index parameter_size = 0;
  /// What the sublayer's own norm is given.
  ValueId norm_input = input_value;
  /// The roles of the theorems' v and w, if they cover this sublayer.
  std::optional<std::pair<Role, Role>> theorem_roles;
};

/// What all sublayers of a run share.
struct Dimensions {
  Shape shape{};
  Index batch = 1;
  Index sequence_length = 1;
  /// Biases that stay 0, and gains that stay 1, are left out of the graph.
  Trained present = Trained::all;

  [[nodiscard]] Index tokens() const { return batch * sequence_length; }
};

Graph sublayer_graph(const Sublayer& sublayer, Side side, const StackConstants& constants,
                     const Dimensions& dimensions);
Graph final_norm_graph(const StackConstants& constants, const Dimensions& dimensions);

}  // namespace deepnorm
