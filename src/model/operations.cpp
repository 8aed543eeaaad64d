#include "model/operations.hpp"

namespace deepnorm {
namespace {

struct BackwardFrame : Frame {
  bool passes_on;

  [[nodiscard]] bool wants(const SharedInput& in) const {
    return passes_on || (in.id != input_value && in.id != memory_value);
  }
  /// What a write to this cotangent must add to.
  [[nodiscard]] Matrix so_far(const SharedInput& in) const {
    return in.accumulates ? cotangent(in.id) : Matrix{};
  }
};

struct TangentFrame : Frame {
  const Store& tangents;
  FirstStep& step;

  [[nodiscard]] Matrix tangent(ValueId id) const { return tangents.at(block, id); }
};

// y = s·(W·x + b) + r·residual

void forward_op(const Frame& f, const LinearOp& op) {
  const Parameters p = f.parameters(op.unit);
  f.backend.multiply(f.value(op.out), {.a = p.weight,
                                       .b = f.value(op.in.id),
                                       .scale = f.unit(op.unit).scale,
                                       .bias = p.bias,
                                       .addend = op.residual ? f.value(op.residual->id) : Matrix{},
                                       .addend_scale = op.residual_scale});
}

void backward_op(const BackwardFrame& f, const LinearOp& op) {
  const Matrix dy = f.cotangent(op.out);
  if (op.residual && f.wants(*op.residual)) {
    f.backend.combine(f.cotangent(op.residual->id), op.residual_scale, dy, 1,
                      f.so_far(*op.residual));
  }
  if (!f.wants(op.in)) return;
  f.backend.multiply(f.cotangent(op.in.id), {.a = f.parameters(op.unit).weight,
                                             .b = dy,
                                             .transpose_a = true,
                                             .scale = f.unit(op.unit).scale,
                                             .addend = f.so_far(op.in)});
}

void tangent_op(const TangentFrame& f, const LinearOp& op) {
  const Matrix ty = f.tangent(op.out);
  f.step.apply_matrix_change(ty, f, op.unit);
  f.backend.multiply(ty, {.a = f.parameters(op.unit).weight,
                          .b = f.tangent(op.in.id),
                          .scale = f.unit(op.unit).scale,
                          .bias = f.step.vector_change(f, op.unit, Part::bias),
                          .addend = ty});
  if (op.residual) f.backend.combine(ty, op.residual_scale, f.tangent(op.residual->id), 1, ty);
}

// y = (x − mean)/deviation

void forward_op(const Frame& f, const NormalizeOp& op) {
  f.backend.normalize(f.value(op.out), f.value(op.inverse_deviation), f.value(op.in.id), op.centre,
                      op.epsilon);
}

void backward_op(const BackwardFrame& f, const NormalizeOp& op) {
  if (!f.wants(op.in)) return;
  f.backend.normalize_derivative(f.cotangent(op.in.id), f.cotangent(op.out), f.value(op.out),
                                 f.value(op.inverse_deviation), op.centre, f.so_far(op.in));
}

void tangent_op(const TangentFrame& f, const NormalizeOp& op) {
  f.backend.normalize_derivative(f.tangent(op.out), f.tangent(op.in.id), f.value(op.out),
                                 f.value(op.inverse_deviation), op.centre, {});
}

// y = gain∘x + shift

void forward_op(const Frame& f, const AffineOp& op) {
  const Parameters p = f.parameters(op.unit);
  f.backend.scale_rows(f.value(op.out), f.value(op.in), p.weight, p.bias, {});
}

void backward_op(const BackwardFrame& f, const AffineOp& op) {
  f.backend.scale_rows(f.cotangent(op.in), f.cotangent(op.out), f.parameters(op.unit).weight, {},
                       {});
}

void tangent_op(const TangentFrame& f, const AffineOp& op) {
  const Matrix ty = f.tangent(op.out);
  f.backend.scale_rows(ty, f.tangent(op.in), f.parameters(op.unit).weight, {}, {});
  const Matrix gain_change = f.step.vector_change(f, op.unit, Part::weight);
  if (gain_change.absent()) return;
  f.backend.scale_rows(ty, f.value(op.in), gain_change,
                       f.step.vector_change(f, op.unit, Part::bias), ty);
}

// y = V·softmax(Kᵀ·Q/√head_width)

QueryKeyValue operands_in(const Store& store, const Block& block, const AttentionOp& op) {
  return {store.at(block, op.query), store.at(block, op.key), store.at(block, op.value)};
}

Attention attention_of(const Frame& f, const AttentionOp& op) {
  return {operands_in(f.values, f.block, op), f.value(op.weights), op.heads, op.sequence_length,
          op.causal};
}

void forward_op(const Frame& f, const AttentionOp& op) {
  f.backend.attend(f.value(op.out), attention_of(f, op));
}

void backward_op(const BackwardFrame& f, const AttentionOp& op) {
  f.backend.attend_backward(operands_in(f.cotangents, f.block, op), f.cotangent(op.out),
                            attention_of(f, op), f.cotangent(op.weights));
}

void tangent_op(const TangentFrame& f, const AttentionOp& op) {
  f.backend.attend_tangent(f.tangent(op.out), operands_in(f.tangents, f.block, op),
                           attention_of(f, op), f.tangent(op.weights));
}

// y = f(x)

void forward_op(const Frame& f, const ActivationOp& op) {
  f.backend.activate(f.value(op.out), f.value(op.in), op.kind);
}

void backward_op(const BackwardFrame& f, const ActivationOp& op) {
  f.backend.activate_derivative(f.cotangent(op.in), f.cotangent(op.out), f.value(op.in), op.kind);
}

void tangent_op(const TangentFrame& f, const ActivationOp& op) {
  f.backend.activate_derivative(f.tangent(op.out), f.tangent(op.in), f.value(op.in), op.kind);
}

// y = gate∘x

void forward_op(const Frame& f, const GateOp& op) {
  f.backend.hadamard(f.value(op.out), f.value(op.gate), f.value(op.in), {});
}

void backward_op(const BackwardFrame& f, const GateOp& op) {
  f.backend.hadamard(f.cotangent(op.gate), f.cotangent(op.out), f.value(op.in), {});
  f.backend.hadamard(f.cotangent(op.in), f.cotangent(op.out), f.value(op.gate), {});
}

void tangent_op(const TangentFrame& f, const GateOp& op) {
  const Matrix ty = f.tangent(op.out);
  f.backend.hadamard(ty, f.tangent(op.gate), f.value(op.in), {});
  f.backend.hadamard(ty, f.value(op.gate), f.tangent(op.in), ty);
}

}  // namespace

void forward(const Frame& frame) {
  for (const Op& op : frame.block.graph->ops) {
    std::visit([&](const auto& each) { forward_op(frame, each); }, op);
  }
}

void backward(const Frame& frame, bool passes_on) {
  const BackwardFrame f{frame, passes_on};
  const std::vector<Op>& ops = frame.block.graph->ops;
  for (auto op = ops.rbegin(); op != ops.rend(); ++op) {
    std::visit([&](const auto& each) { backward_op(f, each); }, *op);
  }
}

void tangent(const Frame& frame, const Store& tangents, FirstStep& step) {
  const TangentFrame f{frame, tangents, step};
  for (const Op& op : frame.block.graph->ops) {
    std::visit([&](const auto& each) { tangent_op(f, each); }, op);
  }
}

}  // namespace deepnorm
