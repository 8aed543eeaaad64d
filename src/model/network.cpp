#include "model/network.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "theory/names.hpp"

namespace deepnorm {

Network::Network(const Model& model, const Constants& constants, const Dimensions& dimensions)
    : dimensions_(dimensions), sides_(model.sides()) {
  for (const Side side : sides_) {
    const Pattern& pattern = model.stack(side).pattern;
    StackPlan& plan = stacks_[side];
    plan.constants = constants[side];
    plan.blocks = model.stack(side).sublayers();
    plan.first_graph = graphs_.size();
    plan.cycle_layers = std::ssize(pattern);
    for (Index layer = 0; layer < plan.cycle_layers; ++layer) {
      for (const Sublayer& sublayer : pattern[layer]) {
        graphs_.push_back(sublayer_graph(sublayer, side, plan.constants, dimensions));
        plan.layer_in_cycle.push_back(layer);
      }
    }
    if (plan.constants.placement == Placement::pre) {
      graphs_.push_back(final_norm_graph(plan.constants, dimensions));
      ++plan.blocks;
    }
  }
}

Block Network::block(Index number) const {
  const Side side = number < blocks(Side::encoder) ? Side::encoder : Side::decoder;
  const StackPlan& plan = stacks_[side];
  const Index position = side == Side::encoder ? number : number - blocks(Side::encoder);
  const Index cycle = std::ssize(plan.layer_in_cycle);
  const bool is_final_norm = position == plan.constants.sublayers;
  const std::size_t kind = plan.first_graph + (is_final_norm ? cycle : position % cycle);
  const Index layer = position / cycle * plan.cycle_layers + plan.layer_in_cycle[position % cycle];
  return {.number = number,
          .position = position,
          .side = side,
          .is_last = position + 1 == plan.blocks,
          .layer = is_final_norm ? -1 : layer,
          .kind = kind,
          .graph = &graphs_[kind],
          .constants = &plan.constants};
}

std::string Network::tensor_name(const Block& block, const Unit& unit, Part part) const {
  int namesakes = 0;
  for (Index number = block.number; number >= block.number - block.position; --number) {
    const Block other = this->block(number);
    if (other.layer != block.layer) break;
    for (const Unit& earlier : other.graph->units) {
      if (earlier.name == unit.name) ++namesakes;
      if (&earlier == &unit) break;
    }
  }
  return fmt::format("{}.{}{}{}.{}", name_of(block.side),
                     block.layer < 0 ? "" : fmt::format("layers.{}.", block.layer), unit.name,
                     namesakes > 1 ? fmt::format("_{}", namesakes) : "",
                     part == Part::weight ? "weight" : "bias");
}

Network::Layout::Layout(const Network& network, const std::function<Index(const Graph&)>& size_of) {
  for (const Side side : network.sides_) {
    const StackPlan& plan = network.stacks_[side];
    const Index cycle = std::ssize(plan.layer_in_cycle);
    const auto size_at = [&](Index place) {
      const Index size = size_of(network.graphs_[plan.first_graph + place]);
      largest_ = std::max(largest_, size);
      return size;
    };
    std::vector<Index>& before = before_[side];
    before.push_back(0);
    for (Index place = 0; place < cycle; ++place) before.push_back(before.back() + size_at(place));
    const Index sublayers = plan.constants.sublayers;
    const Index cycles = sublayers / cycle;
    start_[side] = total_;
    total_ += static_cast<double>(cycles) * static_cast<double>(before.back()) +
              static_cast<double>(before[sublayers % cycle]);
    if (plan.blocks > sublayers) total_ += static_cast<double>(size_at(cycle));
  }
}

Index Network::Layout::offset(const Block& block) const {
  const std::vector<Index>& before = before_[block.side];
  const Index cycle = std::ssize(before) - 1;
  return static_cast<Index>(start_[block.side]) + block.position / cycle * before.back() +
         before[block.position % cycle];
}

}  // namespace deepnorm
