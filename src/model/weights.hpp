#pragma once

#include <vector>

#include "model/arena.hpp"
#include "model/network.hpp"

namespace deepnorm {

/// Where a pass gets its parameters.
class Weights {
 public:
  Weights() = default;
  Weights(const Weights&) = delete;
  Weights& operator=(const Weights&) = delete;
  virtual ~Weights() = default;

  /// Valid at least until another block's are asked for.
  virtual Parameters get(Backend& backend, const Block& block, int unit) = 0;
  /// All of a block's parameters as one span, if they are stored.
  [[nodiscard]] virtual Matrix stored(const Block& /*block*/) const { return {}; }
};

/// The stream of one named tensor outside the blocks, such as a stack's input.
enum class Outside {
  encoder_input,
  decoder_input,
  head,
  labels,
  encoder_positions,
  decoder_positions
};
Draw draw_for(const Draw& run, Outside tensor);

/// Xavier normal matrices at the scheme's gains, biases and shifts of 0, and norm gains of 1.
void initialize(Backend& backend, const Parameters& out, const Block& block, int unit,
                const Draw& run);

/// Initial weights, drawn when they are first asked for. Unless they are kept, they are drawn again
/// at each visit to a block, and take one block's room at any depth.
class DrawnWeights final : public Weights {
 public:
  DrawnWeights(Arena& arena, const Network& network, const Draw& run, bool keeps);
  Parameters get(Backend& backend, const Block& block, int unit) override;
  [[nodiscard]] Matrix stored(const Block& block) const override;

  /// Keeping pays only for blocks small enough to be fetched ahead into a core's cache.
  static bool worth_keeping(const Network& network);

 private:
  Draw run_;
  bool keeps_;
  Network::Layout layout_;
  Matrix room_;
  Index block_held_ = -1;
  std::vector<bool> unit_held_;
};

/// A place for every parameter: given or trained weights, or an optimizer's moments.
class StoredWeights final : public Weights {
 public:
  StoredWeights(Arena& arena, const Network& network);
  Parameters get(Backend& backend, const Block& block, int unit) override;
  [[nodiscard]] Matrix stored(const Block& block) const override;

 private:
  Network::Layout layout_;
  Matrix room_;
};

/// The elements that the largest unit's parameters take.
Index largest_unit(const Network& network);

}  // namespace deepnorm
