#include "model/store.hpp"

#include <algorithm>

namespace deepnorm {

Store::Store(Arena& arena, const Network& network, Keep keep)
    : network_(network),
      keep_(keep),
      kept_rows_(network, [this](const Graph& graph) { return rows_in(graph, true); }) {
  const Index width = network.dimensions().shape.width;
  const Index tokens = network.dimensions().tokens();
  Index passing_rows = 0;
  for (const Graph& graph : network.graphs()) {
    places_.push_back(places_in(graph));
    kept_heights_.push_back(rows_in(graph, true));
    passing_rows = std::max(passing_rows, rows_in(graph, false));
  }
  // The lowest recent block also writes to the one below it.
  const double rows = keep == Keep::recent_cotangents
                          ? static_cast<double>((recent_blocks + 1) * kept_rows_.largest())
                          : kept_rows_.total();
  kept_ = arena.slab(rows * static_cast<double>(tokens));
  passing_ = arena.take(passing_rows, tokens);
  for (Matrix& relay : relay_) relay = arena.take(width, tokens);
  for (const Side side : network.sides()) {
    inputs_[side] = arena.take(width, tokens);
    outputs_[side] = arena.take(width, tokens);
  }
}

std::vector<Store::Place> Store::places_in(const Graph& graph) const {
  std::vector<Place> places(graph.values.size());
  std::array<Index, 2> next_row{};
  for (std::size_t id = output_value; id < places.size(); ++id) {
    const Value& value = graph.values[id];
    const bool kept = keep_ == Keep::values ? value.read_later
                                            : keep_ != Keep::nothing && value.cotangent_read_later;
    places[id] = {kept, next_row[kept ? 1 : 0]};
    next_row[kept ? 1 : 0] += value.rows;
  }
  return places;
}

Index Store::rows_in(const Graph& graph, bool kept) const {
  const std::vector<Place> places = places_in(graph);
  Index rows = 0;
  for (std::size_t id = output_value; id < places.size(); ++id) {
    if (places[id].kept == kept) rows += graph.values[id].rows;
  }
  return rows;
}

Matrix Store::kept_of(const Block& block) const {
  const Index row = keep_ == Keep::recent_cotangents
                        ? block.number % (recent_blocks + 1) * kept_rows_.largest()
                        : kept_rows_.offset(block);
  const Index tokens = network_.dimensions().tokens();
  return kept_.carve(row * tokens, kept_heights_[block.kind], tokens);
}

Matrix Store::at(const Block& block, ValueId id) const {
  if (id == memory_value) return outputs_[Side::encoder];
  if (id == input_value) {
    return block.position == 0 ? inputs_[block.side]
                               : at(network_.block(block.number - 1), output_value);
  }
  if (id == output_value && block.is_last) return outputs_[block.side];
  const Place place = places_[block.kind][id];
  const Index rows = block.graph->values[id].rows;
  const Index tokens = network_.dimensions().tokens();
  if (place.kept) return kept_of(block).block(place.row, 0, rows, tokens);
  if (id == output_value) return relay_[block.position % 2];
  return passing_.carve(place.row * tokens, rows, tokens);
}

}  // namespace deepnorm
