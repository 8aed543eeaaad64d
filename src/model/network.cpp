#include "model/network.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cassert>

#include "support/names.hpp"

namespace deepnorm {

Network::Network(const Model& model, const Constants& constants, const Dimensions& dimensions,
                 const Builder& build)
    : dimensions_(dimensions), sides_(model.sides()) {
  for (const Side side : sides_) {
    const Pattern& pattern = model.stack(side).pattern;
    StackPlan& plan = stacks_[side];
    plan.constants = constants[side];
    plan.cycle_layers = std::ssize(pattern);
    std::vector<Sublayer> cycle;
    for (Index layer = 0; layer < plan.cycle_layers; ++layer) {
      cycle.insert(cycle.end(), pattern[layer].begin(), pattern[layer].end());
      plan.layer_in_cycle.resize(cycle.size(), layer);
    }
    const auto add_segment = [&](const Run& run, const std::vector<Sublayer>& sublayers) {
      const Index kinds = std::min(run.sublayers, std::ssize(sublayers));
      segments_.push_back({blocks(), run.sublayers, kinds_.size(), kinds});
      for (Index i = 0; i < kinds; ++i) {
        kinds_.push_back(build(side, sublayers[(plan.blocks + i) % std::ssize(sublayers)], run,
                               plan.constants.norm_epsilon, dimensions));
      }
      plan.blocks += run.sublayers;
    };
    for (const Run& run : plan.constants.runs) add_segment(run, cycle);
    if (!kinds_.back().run.norm_sites.sum) add_segment({.sublayers = 1}, {Sublayer{}});
  }
}

Block Network::block(Index number) const {
  assert(number >= 0 && number < blocks());
  const Segment* segment = &segments_.back();
  while (number < segment->first_block) --segment;
  const std::size_t index = segment->first_kind + (number - segment->first_block) % segment->cycle;
  const BlockKind& kind = kinds_[index];
  const StackPlan& plan = stacks_[kind.side];
  const Index position = kind.side == Side::encoder ? number : number - blocks(Side::encoder);
  const Index cycle = std::ssize(plan.layer_in_cycle);
  const Index layer = position / cycle * plan.cycle_layers + plan.layer_in_cycle[position % cycle];
  return {.number = number,
          .position = position,
          .side = kind.side,
          .is_last = position + 1 == plan.blocks,
          .layer = kind.branches.empty() ? -1 : layer,
          .kind_index = index,
          .kind = &kind,
          .repeat = (number - segment->first_block) / segment->cycle,
          .constants = &plan.constants};
}

Index Network::largest_module(const std::function<Index(const Module&)>& size_of) const {
  Index largest = 0;
  for (const BlockKind& kind : kinds_) {
    for (const Module& each : kind.graph.modules) largest = std::max(largest, size_of(each));
  }
  return largest;
}

std::string Network::tensor_name(const Block& block, const Module& own, Part part) const {
  int namesakes = 0;
  for (Index number = block.number; number >= block.number - block.position; --number) {
    const Block other = this->block(number);
    if (other.layer != block.layer) break;
    for (const Module& earlier : other.graph().modules) {
      if (earlier.name == own.name) ++namesakes;
      if (&earlier == &own) break;
    }
  }
  return fmt::format("{}.{}{}{}.{}", name_of(block.side),
                     block.layer < 0 ? "" : fmt::format("layers.{}.", block.layer), own.name,
                     namesakes > 1 ? fmt::format("_{}", namesakes) : "",
                     part == Part::weight ? "weight" : "bias");
}

Network::Layout::Layout(const Network& network, const std::function<Index(const Graph&)>& size_of) {
  for (const Segment& segment : network.segments_) {
    std::vector<Index> before{0};
    for (Index i = 0; i < segment.cycle; ++i) {
      const Index size = size_of(network.kinds_[segment.first_kind + i].graph);
      largest_ = std::max(largest_, size);
      before.push_back(before.back() + size);
    }
    for (Index i = 0; i < segment.cycle; ++i) {
      spacings_.push_back({total_ + static_cast<double>(before[i]), before.back()});
    }
    const Index cycles = segment.blocks / segment.cycle;
    total_ += static_cast<double>(cycles) * static_cast<double>(before.back()) +
              static_cast<double>(before[segment.blocks % segment.cycle]);
  }
}

}  // namespace deepnorm
