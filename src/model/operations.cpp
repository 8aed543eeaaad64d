#include "model/first_step.hpp"

namespace deepnorm {
namespace {

/// One node's matrices in one store: its values, its cotangents or its tangents.
struct Operands {
  const Store& store;
  const Block& block;
  const Node& node;

  /// Absent if the node has fewer inputs.
  Matrix operator[](std::size_t i) const {
    return i < node.inputs.size() ? at(node.inputs[i].value) : Matrix{};
  }
  [[nodiscard]] Matrix out() const { return at(node.output); }
  [[nodiscard]] Matrix at(ValueId id) const { return store.at(block, id); }
};

/// An input's cotangent as a backward rule sees it.
struct Cotangents {
  Operands shared;
  bool passes_on;

  Matrix operator[](std::size_t i) const { return shared.at(shared.node.inputs[i].cotangent); }
  [[nodiscard]] Matrix out() const { return shared.out(); }
  /// What a write must add to. Always absent unless the operation adds_in_place().
  [[nodiscard]] Matrix so_far(std::size_t i) const {
    return shared.node.inputs[i].adds ? (*this)[i] : Matrix{};
  }
  /// A rule may skip what is not wanted.
  [[nodiscard]] bool wants(std::size_t i) const {
    return i < shared.node.inputs.size() &&
           (passes_on || shared.node.inputs[i].value > memory_value);
  }
};

struct Tangents : Operands {
  FirstStep& step;
};

// In each rule, x are the values, d the cotangents and t the tangents.

// y = s·(W·x₀ + b) + r·x₁

void forward_op(const LinearOp& op, const Frame& f, const Operands& x) {
  const Matrix y = x.out();
  f.multiply(y, op.module,
             {.b = x[0],
              .addend = x[1],
              .addend_scale = op.residual_scale,
              .gate = op.rectifies ? y : Matrix{}},
             true);
}

void backward_op(const LinearOp& op, const Frame& f, const Operands& x, const Cotangents& d) {
  if (d.wants(1)) f.backend.combine(d[1], op.residual_scale, d.out(), 1, d.so_far(1));
  if (d.wants(0))
    f.multiply(d[0], op.module,
               {.b = d.out(),
                .transpose_a = true,
                .addend = d.so_far(0),
                .gate = op.follows_relu ? x[0] : Matrix{}});
}

void tangent_op(const LinearOp& op, const Frame& f, const Operands& x, const Tangents& t) {
  const Matrix ty = t.out();
  const bool is_moved = t.step.moves(f.module(op.module), Part::weight);
  if (is_moved) t.step.apply_matrix_change(ty, f, op.module);
  f.multiply(ty, op.module,
             {.b = t[0],
              .bias = t.step.vector_change(f, op.module, Part::bias),
              .addend = is_moved ? ty : Matrix{},
              .gate = op.rectifies ? x.out() : Matrix{}});
  if (!t[1].absent()) f.backend.combine(ty, op.residual_scale, t[1], 1, ty);
}

// y = a·x₀ + b·x₁

void forward_op(const AddOp& op, const Frame& f, const Operands& x) {
  f.backend.combine(x.out(), op.weights[0].at(f.block.layer), x[0], op.weights[1].at(f.block.layer),
                    x[1]);
}

void backward_op(const AddOp& op, const Frame& f, const Operands& /*x*/, const Cotangents& d) {
  for (std::size_t i = 0; i < op.weights.size(); ++i) {
    if (d.wants(i))
      f.backend.combine(d[i], op.weights[i].at(f.block.layer), d.out(), 1, d.so_far(i));
  }
}

void tangent_op(const AddOp& op, const Frame& f, const Operands& /*x*/, const Tangents& t) {
  forward_op(op, f, t);
}

// y = (x − mean)/deviation

void forward_op(const NormalizeOp& op, const Frame& f, const Operands& x) {
  for_each_head(x.at(op.inverse_deviation).rows, [&](auto of) {
    f.backend.normalize(of(x.out()), of(x.at(op.inverse_deviation)), of(x[0]), op.centre,
                        op.epsilon);
  });
}

void apply_jacobian(const NormalizeOp& op, const Frame& f, const Operands& x, const Matrix& out,
                    const Matrix& v, const Matrix& addend) {
  for_each_head(x.at(op.inverse_deviation).rows, [&](auto of) {
    f.backend.normalize_derivative(of(out), of(v), of(x.out()), of(x.at(op.inverse_deviation)),
                                   op.centre, of(addend));
  });
}

void backward_op(const NormalizeOp& op, const Frame& f, const Operands& x, const Cotangents& d) {
  if (d.wants(0)) apply_jacobian(op, f, x, d[0], d.out(), d.so_far(0));
}

void tangent_op(const NormalizeOp& op, const Frame& f, const Operands& x, const Tangents& t) {
  apply_jacobian(op, f, x, t.out(), t[0], {});
}

// y = gain∘x + shift

void scale_heads(const Frame& f, const Matrix& out, const Matrix& in, const Parameters& p,
                 const Matrix& addend = {}) {
  for_each_head(out.rows / p.weight.columns, [&](auto of) {
    f.backend.scale_rows(of(out), of(in), p.weight, p.bias, of(addend));
  });
}

void forward_op(const AffineOp& op, const Frame& f, const Operands& x) {
  scale_heads(f, x.out(), x[0], f.parameters(op.module));
}

void backward_op(const AffineOp& op, const Frame& f, const Operands& /*x*/, const Cotangents& d) {
  scale_heads(f, d[0], d.out(), {f.parameters(op.module).weight});
}

void tangent_op(const AffineOp& op, const Frame& f, const Operands& x, const Tangents& t) {
  scale_heads(f, t.out(), t[0], {f.parameters(op.module).weight});
  const Parameters change{t.step.vector_change(f, op.module, Part::weight),
                          t.step.vector_change(f, op.module, Part::bias)};
  if (!change.weight.absent()) scale_heads(f, t.out(), x[0], change, t.out());
}

// y = R·x, where R turns each pair of features by its position

void forward_op(const RotateOp& op, const Frame& f, const Operands& x) {
  f.backend.rotate(x.out(), x[0], op.rotation);
}

void backward_op(RotateOp op, const Frame& f, const Operands& /*x*/, const Cotangents& d) {
  op.rotation.direction *= -1;
  f.backend.rotate(d[0], d.out(), op.rotation);
}

void tangent_op(const RotateOp& op, const Frame& f, const Operands& /*x*/, const Tangents& t) {
  forward_op(op, f, t);
}

// y = V·softmax(Kᵀ·Q/√head_width)

Attention attention_of(const AttentionOp& op, const Operands& x) {
  return {{x[0], x[1], x[2]}, x.at(op.weights), op.heads, op.sequence_length, op.causal};
}

void forward_op(const AttentionOp& op, const Frame& f, const Operands& x) {
  f.backend.attend(x.out(), attention_of(op, x));
}

void backward_op(const AttentionOp& op, const Frame& f, const Operands& x, const Cotangents& d) {
  f.backend.attend_backward({d[0], d[1], d[2]}, d.out(), attention_of(op, x),
                            d.shared.at(op.weights));
}

void tangent_op(const AttentionOp& op, const Frame& f, const Operands& x, const Tangents& t) {
  f.backend.attend_tangent(t.out(), {t[0], t[1], t[2]}, attention_of(op, x), t.at(op.weights));
}

// y = f(x)

void forward_op(const ActivationOp& op, const Frame& f, const Operands& x) {
  f.backend.activate(x.out(), x[0], op.kind);
}

void backward_op(const ActivationOp& op, const Frame& f, const Operands& x, const Cotangents& d) {
  f.backend.activate_derivative(d[0], d.out(), x[0], op.kind);
}

void tangent_op(const ActivationOp& op, const Frame& f, const Operands& x, const Tangents& t) {
  f.backend.activate_derivative(t.out(), t[0], x[0], op.kind);
}

// y = x₀∘x₁

void forward_op(const GateOp& /*op*/, const Frame& f, const Operands& x) {
  f.backend.hadamard(x.out(), x[0], x[1], {});
}

void backward_op(const GateOp& /*op*/, const Frame& f, const Operands& x, const Cotangents& d) {
  f.backend.hadamard(d[0], d.out(), x[1], {});
  f.backend.hadamard(d[1], d.out(), x[0], {});
}

void tangent_op(const GateOp& /*op*/, const Frame& f, const Operands& x, const Tangents& t) {
  f.backend.hadamard(t.out(), t[0], x[1], {});
  f.backend.hadamard(t.out(), x[0], t[1], t.out());
}

}  // namespace

void forward(const Frame& frame) {
  for (const Node& node : frame.block.graph().nodes) {
    const Operands x{frame.values, frame.block, node};
    std::visit([&](const auto& op) { forward_op(op, frame, x); }, node.op);
  }
}

void backward(const Frame& frame, bool passes_on) {
  const std::vector<Node>& nodes = frame.block.graph().nodes;
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    const Operands x{frame.values, frame.block, *node};
    const Cotangents d{{frame.cotangents, frame.block, *node}, passes_on};
    std::visit([&](const auto& op) { backward_op(op, frame, x, d); }, node->op);
    for (std::size_t i = 0; i < node->inputs.size(); ++i) {
      if (node->inputs[i].cotangent == node->inputs[i].value || !d.wants(i)) continue;
      frame.backend.combine(d.shared[i], 1, d[i], 1, d.shared[i]);
    }
  }
}

void tangent(const Frame& frame, const Store& tangents, FirstStep& step) {
  for (const Node& node : frame.block.graph().nodes) {
    const Operands x{frame.values, frame.block, node};
    const Tangents t{{tangents, frame.block, node}, step};
    std::visit([&](const auto& op) { tangent_op(op, frame, x, t); }, node.op);
  }
}

}  // namespace deepnorm
