#include "model/store.hpp"

#include <algorithm>

namespace deepnorm {

Store::Store(Arena& arena, const Network& network, Keep keep, int threads)
    : network_(network),
      keep_(keep),
      threads_(threads),
      // A window also writes to the block below it, so each thread has room for two.
      recent_(std::min(2 * window_blocks * threads, network.blocks())),
      kept_rows_(network, [this](const Graph& graph) { return places_in(graph).kept_rows; }) {
  const Index width = network.dimensions().shape.width;
  const Index tokens = network.dimensions().tokens();
  for (const BlockKind& kind : network.kinds()) {
    places_.push_back(places_in(kind.graph));
    passing_rows_ = std::max(passing_rows_, places_.back().passing_rows);
  }
  const double rows = keep == Keep::recent_cotangents
                          ? static_cast<double>(recent_ * kept_rows_.largest())
                          : kept_rows_.total();
  kept_ = arena.reserve(rows * static_cast<double>(tokens));
  passing_ = arena.take(threads * passing_rows_, tokens);
  for (Matrix& relay : relay_) relay = arena.take(width, tokens);
  for (const Side side : network.sides()) {
    inputs_[side] = arena.take(width, tokens);
    outputs_[side] = arena.take(width, tokens);
  }
}

Store::Places Store::places_in(const Graph& graph) const {
  Places places{.values = std::vector<Place>(memory_value + 1)};
  for (auto value = graph.values.begin() + memory_value + 1; value != graph.values.end(); ++value) {
    const bool kept = keep_ == Keep::values ? value->read_later
                                            : keep_ != Keep::nothing && value->cotangent_read_later;
    Index& rows = kept ? places.kept_rows : places.passing_rows;
    places.values.push_back({kept, rows});
    rows += value->rows;
  }
  return places;
}

Index Store::first_kept_row(const Block& block) const {
  return keep_ == Keep::recent_cotangents ? block.number % recent_ * kept_rows_.largest()
                                          : kept_rows_.offset(block);
}

Matrix Store::kept_of(const Block& block) const {
  const Index tokens = network_.dimensions().tokens();
  return kept_.view(first_kept_row(block) * tokens, places_[block.kind_index].kept_rows, tokens);
}

Matrix Store::at(const Block& block, ValueId id) const {
  if (id == memory_value) return outputs_[Side::encoder];
  if (id == input_value) {
    if (block.position == 0) return inputs_[block.side];
    const Block below = network_.block(block.number - 1);
    return at(below, below.graph().output);
  }
  if (id == block.graph().output && block.is_last) return outputs_[block.side];
  const Place place = places_[block.kind_index].values[id];
  const Index rows = block.graph().values[id].rows;
  const Index tokens = network_.dimensions().tokens();
  if (place.kept) return kept_.view((first_kept_row(block) + place.row) * tokens, rows, tokens);
  if (id == block.graph().output) return relay_[block.position % 2];
  const Index owner = threads_ == 1 ? 0 : block.number / window_blocks % threads_;
  return passing_.view((owner * passing_rows_ + place.row) * tokens, rows, tokens);
}

}  // namespace deepnorm
