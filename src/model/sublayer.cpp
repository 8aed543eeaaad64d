#include "model/sublayer.hpp"

#include <utility>

#include "theory/roles.hpp"

namespace deepnorm {
namespace {

std::string branch_name(Branch branch) {
  return EnumMap<Branch, const char*, 4>{{"self_attn", "encoder_attn", "ffn", "conv"}}[branch];
}

struct BlockBuilder {
  BlockKind& block;
  double norm_epsilon;
  const Dimensions& dimensions;
  const Shape& shape = dimensions.shape;
  const NormSites& sites = block.run.norm_sites;
  Graph& graph = block.graph;

  /// x ← N_sum(α·x + b·N_output(f(c·N_input(x)))), with one term for each parallel branch f.
  ValueId sublayer(ValueId x) {
    const Run& run = block.run;
    const Branch first = block.branches.front();
    const std::string name =
        (first == Branch::feed_forward ? "final" : branch_name(first)) + "_layer_norm";
    const ValueId in = graph.scale({run.input_multiplier, run.layer_number_powers.input},
                                   norm_if(sites.input, name, x));
    Factor alpha{run.alpha, run.layer_number_powers.alpha};
    const Factor b{run.branch_multiplier, run.layer_number_powers.branch};
    for (const Branch f : block.branches) {
      const ValueId out = norm_if(sites.output, branch_name(f) + "_output_norm", branch(f, in));
      x = graph.add(std::exchange(alpha, {}), x, b, out);
    }
    if (sites.sum) block.norm_input = x;
    return norm_if(sites.sum, name, x);
  }

  ValueId branch(Branch f, ValueId x) {
    return f == Branch::attention || f == Branch::cross_attention ? attention(f, x)
                                                                  : feed_forward(f, x);
  }

  ValueId attention(Branch f, ValueId x) {
    const bool is_self = f == Branch::attention;
    const ValueId source = is_self ? x : memory_value;
    const Index size = shape.size_of_head();
    const auto query_or_key = [&](const std::string& letter, Role role, Index heads, ValueId in) {
      ValueId y = linear(f, letter + "_proj", role, heads * size, in);
      y = norm_if(shape.qk_norm != QkNorm::none, branch_name(f) + '.' + letter + "_norm", y,
                  shape.qk_norm == QkNorm::head ? heads : 1);
      if (!is_self || shape.positions == Positions::none) return y;
      return graph.rotate(y, {size, dimensions.sequence_length,
                              std::pow(rotary_base, -2 / static_cast<double>(size))});
    };
    const ValueId query = query_or_key("q", Role::query, shape.heads, x);
    const ValueId key = query_or_key("k", Role::key, shape.key_value_heads(), source);
    const ValueId value =
        linear(f, "v_proj", matrix_roles(f).first, shape.key_value_heads() * size, source);
    ValueId mixed = graph.attention(query, key, value,
                                    {.heads = shape.heads,
                                     .sequence_length = dimensions.sequence_length,
                                     .causal = is_self && block.side == Side::decoder});
    mixed = norm_if(sites.inner && is_self, "self_attn.inner_attn_ln", mixed);
    return linear(f, "out_proj", matrix_roles(f).second, shape.width, mixed);
  }

  ValueId feed_forward(Branch f, ValueId x) {
    ValueId hidden = linear(f, "fc1", Role::up, shape.ffn, x);
    switch (shape.activation) {
      case Activation::relu: hidden = graph.activation(Nonlinearity::relu, hidden); break;
      case Activation::gelu: hidden = graph.activation(Nonlinearity::gelu, hidden); break;
      case Activation::swiglu:
        const ValueId gate = linear(f, "gate", Role::up, shape.ffn, x);
        hidden = graph.gate(graph.activation(Nonlinearity::silu, gate), hidden);
    }
    hidden =
        norm_if(sites.inner || f == Branch::convolution, branch_name(f) + ".ffn_layernorm", hidden);
    return linear(f, "fc2", Role::down, shape.width, hidden);
  }

  ValueId linear(Branch f, const std::string& name, Role role, Index rows, ValueId x) {
    EnumMap<Part, Group, 2> group{{group_of_weight(role), Group::inner_bias}};
    if (is_query_or_key(role)) group[Part::bias] = Group::query_key;
    if (ends_branch(role)) group[Part::bias] = Group::last_bias;
    if (f == Branch::convolution) group.values.fill(Group::last_bias);
    const bool has_bias = dimensions.present != Trained::matrices && shape.biases == Biases::all;
    return graph.linear({branch_name(f) + '.' + name, role, rows, has_bias, group}, x);
  }

  ValueId norm_if(bool is_there, const std::string& name, ValueId x, Index heads = 1) {
    if (!is_there) return x;
    const bool centre = shape.norm == Norm::layernorm;
    x = graph.normalize(x, centre, norm_epsilon, heads);
    if (dimensions.present != Trained::all) return x;
    return graph.affine(
        {.name = name, .has_bias = centre, .group = {{Group::norm, Group::norm}}, .heads = heads},
        x);
  }
};

}  // namespace

BlockKind build_block(Side side, const Sublayer& branches, const Run& run, double norm_epsilon,
                      const Dimensions& dimensions) {
  BlockKind block{side, branches, run, Graph(dimensions.shape.width)};
  BlockBuilder builder{block, norm_epsilon, dimensions};
  block.graph.finish(branches.empty() ? builder.norm_if(true, "layer_norm", input_value)
                                      : builder.sublayer(input_value));
  return block;
}

}  // namespace deepnorm
