#pragma once

#include <cmath>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "backend/backend.hpp"
#include "theory/roles.hpp"

namespace deepnorm {

/// An activation of a graph: an index into Graph::values.
using ValueId = int;
inline constexpr ValueId input_value = 0;
/// The encoder's output, which cross-attention reads.
inline constexpr ValueId memory_value = 1;

struct Value {
  Index rows = 0;
  /// Whether a derivative reads the value, and whether a parameter's gradient reads its cotangent.
  bool read_later = false;
  bool cotangent_read_later = false;
};

/// A matrix and its bias, or a norm's gain and shift. The second may be absent.
struct Parameters {
  Matrix weight{};
  Matrix bias{};
};

enum class Part { weight, bias };
inline constexpr std::array both_parts{Part::weight, Part::bias};
inline const Matrix& part_of(const Parameters& parameters, Part part) {
  return part == Part::weight ? parameters.weight : parameters.bias;
}

/// Calls visit(of) for each head, where of(x) is that head's rows of x, or absent if x is.
template <class Visit>
void for_each_head(Index heads, Visit visit) {
  for (Index head = 0; head < heads; ++head) {
    visit([=](const Matrix& x) {
      return x.block(head * (x.rows / heads), 0, x.rows / heads, x.columns);
    });
  }
}

/// Rows a large power of two apart would share a few cache sets, so they are padded.
constexpr Index padded_stride(Index columns) { return columns % 128 == 0 ? columns + 16 : columns; }

/// The description of one Parameters, like a torch.nn.Linear or LayerNorm.
struct Module {
  /// torchscale's name for it within a layer, such as "self_attn.q_proj".
  std::string name{};
  /// Empty for a norm.
  std::optional<Role> role{};
  Index rows = 1;
  bool has_bias = false;
  EnumMap<Part, Group, 2> group{};
  /// A norm can serve several heads, one below the other, with the same gain.
  Index heads = 1;
  // The graph sets the rest.
  Index columns = 0;
  /// Multiplies its output.
  double scale = 1;
  ValueId input = 0;
  ValueId output = 0;
  /// Where it starts among its graph's parameters.
  Index offset = 0;

  [[nodiscard]] bool is_norm() const { return !role; }
  [[nodiscard]] bool is_matrix(Part part) const { return part == Part::weight && !is_norm(); }
  [[nodiscard]] bool is_last_matrix(Part part) const {
    return group[part] == Group::matrices && role && ends_branch(*role);
  }
  [[nodiscard]] Index stride() const { return padded_stride(columns); }
  [[nodiscard]] Index bias_size() const { return is_norm() ? columns : rows; }
  [[nodiscard]] Index size() const { return rows * stride() + (bias_size() + 15) / 16 * 16; }
  /// This module's tensors, laid out from the start of `buffer`.
  [[nodiscard]] Parameters in(const Matrix& buffer) const {
    return {buffer.view(0, rows, stride()).block(0, 0, rows, columns),
            has_bias ? buffer.view(rows * stride(), 1, bias_size()) : Matrix{}};
  }
};

// The operations, on inputs x₀, x₁ and so on. operations.cpp has the three rules of each.

/// scale·(W·x₀ + b), plus residual_scale·x₁ once an addition has been fused into it.
struct LinearOp {
  int module = 0;
  double residual_scale = 1;
  /// Between two products, the first applies a ReLU, and the second its derivative.
  bool rectifies = false;
  bool follows_relu = false;
};
/// value · l^layer_number_power, in layer l from 1.
struct Factor {
  double value = 1;
  double layer_number_power = 0;

  [[nodiscard]] double at(Index layer) const {
    return value * std::pow(static_cast<double>(layer + 1), layer_number_power);
  }
};
/// a·x₀ + b·x₁, the residual addition; a·x₀ if there is one input.
struct AddOp {
  std::array<Factor, 2> weights{};
};
/// Over each head's rows, where `inverse_deviation` has several.
struct NormalizeOp {
  ValueId inverse_deviation = 0;
  bool centre = true;
  double epsilon = 0;
};
/// A norm's gain and shift.
struct AffineOp {
  int module = 0;
};
/// Of query, key and value.
struct AttentionOp {
  ValueId weights = 0;
  Index heads = 1;
  Index sequence_length = 1;
  bool causal = false;
};
struct RotateOp {
  Rotation rotation;
};
struct ActivationOp {
  Nonlinearity kind = Nonlinearity::relu;
};
/// x₀∘x₁, as in SwiGLU.
struct GateOp {};
using Op = std::variant<LinearOp, AddOp, NormalizeOp, AffineOp, AttentionOp, RotateOp, ActivationOp,
                        GateOp>;

/// Whether an operation's kernels can add to a cotangent as they write it. That only saves a pass:
/// for any other operation, the graph does the adding.
inline bool adds_in_place(const Op& op) {
  return std::holds_alternative<LinearOp>(op) || std::holds_alternative<AddOp>(op) ||
         std::holds_alternative<NormalizeOp>(op);
}

struct Input {
  ValueId value = 0;
  /// Where the backward rule writes. If it is not `value`, the graph then adds it to that one's.
  ValueId cotangent = value;
  /// The rule must add to what another operation has written there.
  bool adds = false;
};

struct Node {
  Op op;
  std::vector<Input> inputs;
  ValueId output = 0;
};

/// Operations on numbered values, in order. It owns no storage, so one graph serves every repeat of
/// a sublayer. Each method adds a node and returns its result; finish() must come last.
struct Graph {
  explicit Graph(Index width) : values{{.rows = width}, {.rows = width}} {}

  ValueId linear(Module description, ValueId x);
  ValueId add(Factor a, ValueId x, Factor b, ValueId y);
  ValueId scale(Factor a, ValueId x);
  ValueId normalize(ValueId x, bool centre, double epsilon, Index heads = 1);
  ValueId affine(Module description, ValueId x);
  ValueId attention(ValueId query, ValueId key, ValueId value, AttentionOp op);
  ValueId rotate(ValueId x, const Rotation& rotation);
  ValueId activation(Nonlinearity kind, ValueId x);
  ValueId gate(ValueId x, ValueId y);
  /// Fuses what can be fused, and plans how cotangents accumulate. Every other result must have a
  /// reader.
  void finish(ValueId result);

  std::vector<Value> values;
  std::vector<Module> modules;
  std::vector<Node> nodes;
  ValueId output = 0;
  Index parameter_size = 0;

 private:
  ValueId new_value(Index rows);
  ValueId kept(ValueId id);
  ValueId add_node(const Op& op, const std::vector<ValueId>& inputs, Index rows = 0);
  int add_module(Module description, ValueId x);
  [[nodiscard]] int readers_of(ValueId id) const;
  std::vector<Node>::iterator product_read_once(ValueId id);
  void fuse_additions();
  void plan_accumulation();
  void fuse_relu();
};

}  // namespace deepnorm
