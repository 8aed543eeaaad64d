#include "model/graph.hpp"

#include <algorithm>
#include <cassert>
#include <utility>

namespace deepnorm {

ValueId Graph::new_value(Index rows) {
  values.push_back({.rows = rows});
  return static_cast<ValueId>(values.size()) - 1;
}

ValueId Graph::kept(ValueId id) {
  values[id].read_later = true;
  return id;
}

/// The result has the inputs' rows, unless `rows` is given.
ValueId Graph::add_node(const Op& op, const std::vector<ValueId>& inputs, Index rows) {
  Node node{op, {}, new_value(rows > 0 ? rows : values[inputs.front()].rows)};
  for (const ValueId id : inputs) {
    assert(values[id].rows == values[inputs.front()].rows ||
           std::holds_alternative<AttentionOp>(op));
    node.inputs.push_back({id});
  }
  return nodes.emplace_back(node).output;
}

int Graph::add_module(Module description, ValueId x) {
  description.input = kept(x);
  description.columns = values[x].rows / description.heads;
  description.offset = parameter_size;
  parameter_size += description.size();
  modules.push_back(std::move(description));
  return static_cast<int>(modules.size()) - 1;
}

ValueId Graph::linear(Module description, ValueId x) {
  const int index = add_module(std::move(description), x);
  return modules[index].output = add_node(LinearOp{index}, {x}, modules[index].rows);
}

ValueId Graph::affine(Module description, ValueId x) {
  const int index = add_module(std::move(description), x);
  return modules[index].output = add_node(AffineOp{index}, {x});
}

ValueId Graph::add(Factor a, ValueId x, Factor b, ValueId y) {
  return add_node(AddOp{{a, b}}, {x, y});
}

ValueId Graph::scale(Factor a, ValueId x) {
  return a.value == 1 && a.layer_number_power == 0 ? x : add_node(AddOp{{a}}, {x});
}

ValueId Graph::normalize(ValueId x, bool centre, double epsilon, Index heads) {
  assert(values[x].rows % heads == 0);
  return kept(add_node(NormalizeOp{kept(new_value(heads)), centre, epsilon}, {x}));
}

ValueId Graph::attention(ValueId query, ValueId key, ValueId value, AttentionOp op) {
  assert(values[query].rows % op.heads == 0 && values[query].rows % values[key].rows == 0 &&
         values[key].rows == values[value].rows);
  op.weights = kept(new_value(op.heads * op.sequence_length));
  return add_node(op, {kept(query), kept(key), kept(value)});
}

ValueId Graph::rotate(ValueId x, const Rotation& rotation) {
  assert(rotation.head_size % 2 == 0 && values[x].rows % rotation.head_size == 0);
  return add_node(RotateOp{rotation}, {x});
}

ValueId Graph::activation(Nonlinearity kind, ValueId x) {
  return add_node(ActivationOp{kind}, {kept(x)});
}

ValueId Graph::gate(ValueId x, ValueId y) { return add_node(GateOp{}, {kept(x), kept(y)}); }

int Graph::readers_of(ValueId id) const {
  int readers = 0;
  for (const Node& node : nodes) {
    for (const Input& in : node.inputs) readers += in.value == id ? 1 : 0;
  }
  return readers;
}

/// The plain matrix product that gives `id`, if just one node reads it; otherwise nodes.end().
std::vector<Node>::iterator Graph::product_read_once(ValueId id) {
  const int readers = readers_of(id);
  return std::find_if(nodes.begin(), nodes.end(), [&](const Node& node) {
    return readers == 1 && node.output == id && node.inputs.size() == 1 &&
           std::holds_alternative<LinearOp>(node.op);
  });
}

/// a·x + b·(W·h) is one call of the product kernel, and W·h is never stored.
void Graph::fuse_additions() {
  for (Node& sum : nodes) {
    if (!std::holds_alternative<AddOp>(sum.op) || sum.inputs.size() == 1) continue;
    const auto product = product_read_once(sum.inputs[1].value);
    const auto [a, b] = std::get<AddOp>(sum.op).weights;
    if (product == nodes.end() || a.layer_number_power != 0 || b.layer_number_power != 0) continue;
    const int index = std::get<LinearOp>(product->op).module;
    modules[index].scale = b.value;
    modules[index].output = sum.output;
    sum = {LinearOp{index, a.value}, {product->inputs[0], sum.inputs[0]}, sum.output};
    values[product->output].rows = 0;
    product->inputs.clear();
  }
  std::erase_if(nodes, [](const Node& node) { return node.inputs.empty(); });
}

/// In the backward pass's order, the first write to a cotangent sets it, and every other adds.
void Graph::plan_accumulation() {
  std::vector<const Node*> last_writer(values.size());
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    assert(node->output == output || last_writer[node->output] != nullptr);
    for (Input& in : node->inputs) {
      const Node* earlier = std::exchange(last_writer[in.value], &*node);
      // The memory's cotangent gathers over the whole decoder.
      if (earlier == nullptr && in.value != memory_value) continue;
      in.adds = adds_in_place(node->op) && earlier != &*node;
      if (!in.adds) in.cotangent = new_value(values[in.value].rows);
    }
  }
}

/// ReLU's result has the sign of its argument, which is all that its derivative reads. So it runs
/// in place, and within the products if it lies between two.
void Graph::fuse_relu() {
  for (Node& node : nodes) {
    const auto* op = std::get_if<ActivationOp>(&node.op);
    if (op == nullptr || op->kind != Nonlinearity::relu || node.output == output) continue;
    const ValueId argument = node.inputs[0].value;
    const auto product = product_read_once(argument);
    if (product == nodes.end()) continue;
    const auto next = std::find_if(nodes.begin(), nodes.end(), [&](const Node& reader) {
      return std::holds_alternative<LinearOp>(reader.op) && reader.inputs[0].value == node.output;
    });
    if (next != nodes.end() && readers_of(node.output) == 1) {
      std::get<LinearOp>(product->op).rectifies = true;
      std::get<LinearOp>(next->op).follows_relu = true;
      node.inputs.clear();
    }
    const ValueId result = std::exchange(node.output, argument);
    values[result].rows = 0;
    const auto redirect = [&](ValueId& id) { id = id == result ? argument : id; };
    for (Module& each : modules) redirect(each.input);
    for (Node& reader : nodes) {
      for (Input& in : reader.inputs) {
        redirect(in.value);
        redirect(in.cotangent);
      }
    }
  }
  std::erase_if(nodes, [](const Node& node) { return node.inputs.empty(); });
}

void Graph::finish(ValueId result) {
  assert(values[result].rows == values[input_value].rows);
  output = kept(result);
  fuse_additions();
  plan_accumulation();
  fuse_relu();
  for (const Module& each : modules) values[each.output].cotangent_read_later = true;
}

}  // namespace deepnorm
