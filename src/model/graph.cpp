#include "model/graph.hpp"
#include "theory/roles.hpp"

namespace deepnorm {
namespace {

std::string module_name(Branch branch) {
  return EnumMap<Branch, const char*, 4>{{"self_attn", "encoder_attn", "ffn", "conv"}}[branch];
}

class GraphBuilder {
 public:
  GraphBuilder(const StackConstants& constants, const Dimensions& dimensions)
      : constants_(constants), dimensions_(dimensions), width_(dimensions.shape.width) {
    graph_.values = {{.rows = width_}, {.rows = width_}, {.rows = width_, .read_later = true}};
  }

  Graph sublayer(const Sublayer& branches, Side side) {
    const bool is_post = constants_.placement == Placement::post;
    const std::string norm_name = branches.front() == Branch::feed_forward
                                      ? "final_layer_norm"
                                      : module_name(branches.front()) + "_layer_norm";
    const ValueId x = is_post ? input_value : norm(norm_name, input_value);
    ValueId sum = input_value;
    for (const Branch& branch : branches) {
      const bool ends_graph = !is_post && &branch == &branches.back();
      const bool attends = branch == Branch::attention || branch == Branch::cross_attention;
      const ValueId hidden = attends ? attention(branch, x, side) : feed_forward(branch, x);
      sum = last_linear(branch, hidden, sum, ends_graph ? output_value : value(width_));
    }
    if (is_post) {
      graph_.norm_input = sum;
      norm(norm_name, sum, output_value);
      if (branches.size() == 1) graph_.theorem_roles = theorem_roles(branches.front());
    }
    return finish();
  }

  Graph final_norm() {
    norm("layer_norm", input_value, output_value);
    return finish();
  }

 private:
  ValueId value(Index rows, bool read_later = false) {
    graph_.values.push_back({.rows = rows, .read_later = read_later});
    return static_cast<ValueId>(graph_.values.size()) - 1;
  }

  ValueId kept(ValueId id) {
    graph_.values[id].read_later = true;
    return id;
  }

  [[nodiscard]] Index rows_of(ValueId id) const { return graph_.values[id].rows; }

  int add_unit(Unit unit) {
    kept(unit.input);
    graph_.values[unit.output].cotangent_read_later = true;
    unit.offset = graph_.parameter_size;
    graph_.parameter_size += unit.size();
    graph_.units.push_back(std::move(unit));
    return static_cast<int>(graph_.units.size()) - 1;
  }

  ValueId norm(const std::string& name, ValueId in, std::optional<ValueId> into = {}) {
    const bool is_affine = dimensions_.present == Trained::all;
    const bool centre = dimensions_.shape.norm == Norm::layernorm;
    const ValueId out = into ? *into : value(rows_of(in));
    const ValueId normalized = kept(is_affine ? value(rows_of(in)) : out);
    graph_.ops.emplace_back(NormalizeOp{.in = {in},
                                        .out = normalized,
                                        .inverse_deviation = value(1, true),
                                        .centre = centre,
                                        .epsilon = constants_.norm_epsilon});
    if (is_affine) {
      const int unit = add_unit({.name = name,
                                 .columns = rows_of(in),
                                 .has_bias = centre,
                                 .group = {{Group::norm, Group::norm}},
                                 .input = normalized,
                                 .output = out});
      graph_.ops.emplace_back(AffineOp{unit, normalized, out});
    }
    return out;
  }

  ValueId linear(Branch branch, const char* name, Role role, ValueId in, ValueId out) {
    EnumMap<Part, Group, 2> group{{Group::matrices, Group::inner_bias}};
    if (is_query_or_key(role)) group.values.fill(Group::query_key);
    if (ends_branch(role)) group[Part::bias] = Group::last_bias;
    if (branch == Branch::convolution) group.values.fill(Group::last_bias);
    const int unit = add_unit({.name = module_name(branch) + '.' + name,
                               .role = role,
                               .rows = rows_of(out),
                               .columns = rows_of(in),
                               .has_bias = dimensions_.present != Trained::matrices,
                               .group = group,
                               .input = in,
                               .output = out});
    graph_.ops.emplace_back(LinearOp{.unit = unit, .in = {in}, .out = out});
    return out;
  }

  /// A branch's last matrix also does the residual addition.
  ValueId last_linear(Branch branch, ValueId hidden, ValueId residual, ValueId out) {
    const Role role = matrix_roles(branch).second;
    linear(branch, role == Role::down ? "fc2" : "out_proj", role, hidden, out);
    graph_.units.back().scale = constants_.branch_multiplier;
    auto& op = std::get<LinearOp>(graph_.ops.back());
    op.residual = SharedInput{residual};
    op.residual_scale = residual == input_value ? constants_.alpha : 1;
    return out;
  }

  ValueId attention(Branch branch, ValueId x, Side side) {
    const bool is_cross = branch == Branch::cross_attention;
    const ValueId source = is_cross ? memory_value : x;
    const AttentionOp op{
        .query = linear(branch, "q_proj", Role::query, x, value(width_, true)),
        .key = linear(branch, "k_proj", Role::key, source, value(width_, true)),
        .value = linear(branch, "v_proj", matrix_roles(branch).first, source, value(width_, true)),
        .weights = value(dimensions_.shape.heads * dimensions_.sequence_length, true),
        .out = value(width_),
        .heads = dimensions_.shape.heads,
        .sequence_length = dimensions_.sequence_length,
        .causal = side == Side::decoder && !is_cross};
    graph_.ops.emplace_back(op);
    return has_inner_norm(branch) ? norm("self_attn.inner_attn_ln", op.out) : op.out;
  }

  ValueId feed_forward(Branch branch, ValueId x) {
    const Shape& shape = dimensions_.shape;
    const ValueId up = linear(branch, "fc1", Role::up, x, value(shape.ffn, true));
    // ReLU's result has the sign of its argument, so it can overwrite it.
    const ValueId hidden = shape.activation == Activation::relu ? up : value(shape.ffn);
    if (shape.activation == Activation::swiglu) {
      const ValueId gate = linear(branch, "gate", Role::up, x, value(shape.ffn, true));
      const ValueId opened = value(shape.ffn, true);
      graph_.ops.emplace_back(ActivationOp{gate, opened, Nonlinearity::silu});
      graph_.ops.emplace_back(GateOp{opened, up, hidden});
    } else {
      const bool is_relu = shape.activation == Activation::relu;
      graph_.ops.emplace_back(
          ActivationOp{up, hidden, is_relu ? Nonlinearity::relu : Nonlinearity::gelu});
    }
    return has_inner_norm(branch) ? norm(module_name(branch) + ".ffn_layernorm", hidden) : hidden;
  }

  [[nodiscard]] bool has_inner_norm(Branch branch) const {
    return branch == Branch::convolution ||
           (constants_.inner_norm && branch != Branch::cross_attention);
  }

  [[nodiscard]] std::optional<std::pair<Role, Role>> theorem_roles(Branch branch) const {
    const bool is_gated =
        branch == Branch::feed_forward && dimensions_.shape.activation == Activation::swiglu;
    if (is_gated || has_inner_norm(branch)) return std::nullopt;
    return matrix_roles(branch);
  }

  /// Works out, in the backward pass's order, which writes to a cotangent come second.
  Graph finish() {
    std::vector<bool> written(graph_.values.size());
    written[memory_value] = true;  // It gathers over the whole decoder.
    const auto mark = [&](SharedInput& in) {
      in.accumulates = written[in.id];
      written[in.id] = true;
    };
    for (auto op = graph_.ops.rbegin(); op != graph_.ops.rend(); ++op) {
      if (auto* normalize = std::get_if<NormalizeOp>(&*op)) mark(normalize->in);
      if (auto* product = std::get_if<LinearOp>(&*op)) {
        if (product->residual) mark(*product->residual);
        mark(product->in);
      }
    }
    return std::move(graph_);
  }

  const StackConstants& constants_;
  const Dimensions& dimensions_;
  Index width_;
  Graph graph_;
};

}  // namespace

Graph sublayer_graph(const Sublayer& sublayer, Side side, const StackConstants& constants,
                     const Dimensions& dimensions) {
  return GraphBuilder(constants, dimensions).sublayer(sublayer, side);
}

Graph final_norm_graph(const StackConstants& constants, const Dimensions& dimensions) {
  return GraphBuilder(constants, dimensions).final_norm();
}

}  // namespace deepnorm
