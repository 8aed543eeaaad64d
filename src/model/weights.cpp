#include "model/weights.hpp"

#include <algorithm>

#include "backend/philox.hpp"

namespace deepnorm {
namespace {

Index parameter_size(const Graph& graph) { return graph.parameter_size; }

Draw named(Draw draw, std::uint64_t name) {
  draw.key = philox::subkey(draw.key, name);
  return draw;
}

}  // namespace

Draw draw_for(const Draw& run, Outside tensor) {
  return named(run, ~static_cast<std::uint64_t>(tensor));
}

void initialize(Backend& backend, const Parameters& out, const Block& block, int unit,
                const Draw& run) {
  const std::vector<Unit>& units = block.graph->units;
  const Unit& own = units[unit];
  if (!out.bias.absent()) backend.fill(out.bias, 0);
  if (own.is_norm()) return backend.fill(out.weight, 1);
  // The name leaves out the norms, so every scheme and every set of trained tensors draws the same.
  const auto matrices_before = std::count_if(units.begin(), units.begin() + unit,
                                             [](const Unit& u) { return !u.is_norm(); });
  const auto sublayer =
      static_cast<std::uint64_t>(2 * block.position + static_cast<int>(block.side));
  backend.draw_normal(
      out.weight, named(run, sublayer << 16U | static_cast<std::uint64_t>(matrices_before)),
      block.constants->gain_at(*own.role, block.layer) * xavier_deviation(own.rows, own.columns));
}

DrawnWeights::DrawnWeights(Arena& arena, const Network& network, const Draw& run, bool keeps)
    : run_(run),
      keeps_(keeps),
      layout_(network, parameter_size),
      room_(arena.slab(keeps ? layout_.total() : static_cast<double>(layout_.largest()))) {}

bool DrawnWeights::worth_keeping(const Network& network) {
  constexpr Index small_block = 32 * 1024;
  return Network::Layout(network, parameter_size).largest() <= small_block;
}

Matrix DrawnWeights::stored(const Block& block) const {
  return keeps_ ? room_.carve(layout_.offset(block), 1, block.graph->parameter_size) : Matrix{};
}

Parameters DrawnWeights::get(Backend& backend, const Block& block, int unit) {
  const Unit& own = block.graph->units[unit];
  const Parameters parameters = own.in((keeps_ ? stored(block) : room_).carve(own.offset, 0, 0));
  // The first pass is upward, and asks for every unit.
  if (keeps_ && block.number < block_held_) return parameters;
  if (std::exchange(block_held_, block.number) != block.number) {
    unit_held_.assign(block.graph->units.size(), false);
  }
  if (!unit_held_[unit]) initialize(backend, parameters, block, unit, run_);
  unit_held_[unit] = true;
  return parameters;
}

StoredWeights::StoredWeights(Arena& arena, const Network& network)
    : layout_(network, parameter_size), room_(arena.slab(layout_.total())) {}

Parameters StoredWeights::get(Backend& /*backend*/, const Block& block, int unit) {
  const Unit& own = block.graph->units[unit];
  return own.in(stored(block).carve(own.offset, 0, 0));
}

Matrix StoredWeights::stored(const Block& block) const {
  return room_.carve(layout_.offset(block), 1, block.graph->parameter_size);
}

Index largest_unit(const Network& network) {
  Index largest = 0;
  for (const Graph& graph : network.graphs()) {
    for (const Unit& unit : graph.units) largest = std::max(largest, unit.size());
  }
  return largest;
}

}  // namespace deepnorm
