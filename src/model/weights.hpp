#pragma once

#include <vector>

#include "model/arena.hpp"
#include "model/network.hpp"
#include "model/tiles.hpp"

namespace deepnorm {

/// Where a pass gets its parameters.
class Weights {
 public:
  virtual ~Weights() = default;

  /// Valid at least until the next call.
  virtual Parameters get(Backend& backend, const Block& block, int module) = 0;
  /// The product with the module's matrix as its left factor, and its bias too if `with_bias`.
  virtual void multiply(Backend& backend, const Block& block, int module, const Matrix& out,
                        Product product, bool with_bias);
  /// All of a block's parameters as one span, if they are stored.
  [[nodiscard]] virtual Matrix stored(const Block& /*block*/) const { return {}; }
};

/// The stream of one named tensor outside the blocks, such as a stack's input. A decoder's input
/// and positions take the number after the encoder's.
enum class TaskTensor { input = 0, head = 2, labels = 3, positions = 4 };
RandomStream stream_for(const RandomStream& root, TaskTensor tensor, Side side = Side::encoder);

/// Xavier normal matrices at the scheme's gains, biases and shifts of 0, and norm gains of 1.
void initialize(Backend& backend, const Parameters& out, const Block& block, int module,
                const RandomStream& root);

/// A place for every parameter: given or trained weights, or an optimizer's moments. Unless it
/// `keeps` them, all blocks share one block's buffer.
class StoredWeights : public Weights {
 public:
  StoredWeights(Arena& arena, const Network& network, bool keeps = true);
  Parameters get(Backend& backend, const Block& block, int module) override;
  [[nodiscard]] Matrix stored(const Block& block) const final;

 protected:
  bool keeps_;

 private:
  Network::Layout layout_;
  Matrix buffer_;
};

/// Initial weights, drawn when they are first asked for, and again at each visit unless kept.
class DrawnWeights final : public StoredWeights {
 public:
  DrawnWeights(Arena& arena, const Network& network, const RandomStream& root, bool keeps)
      : StoredWeights(arena, network, keeps), root_(root) {}
  Parameters get(Backend& backend, const Block& block, int module) override;

 private:
  RandomStream root_;
  Index block_held_ = -1;
  std::vector<bool> module_held_;
};

/// The same weights, with each tile of a matrix drawn as a product needs it. get() serves only
/// norms.
class TiledWeights final : public Weights {
 public:
  TiledWeights(Arena& arena, const Network& network, const RandomStream& root, int threads);
  Parameters get(Backend& backend, const Block& block, int module) override;
  void multiply(Backend& backend, const Block& block, int module, const Matrix& out,
                Product product, bool with_bias) override;

 private:
  RandomStream root_;
  Tiles tiles_;
  Matrix norm_;
};

}  // namespace deepnorm
