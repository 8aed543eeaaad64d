#pragma once

#include <optional>

#include "model/frame.hpp"
#include "model/optimizer.hpp"

namespace deepnorm {

/// An optimizer's first step, for a learning rate of 1. Each tensor's change is worked out from a
/// frame at the moment it is needed, so no gradient is ever stored.
class FirstStep {
 public:
  /// `is_taken` says that stepped() will be used, in place of the changes. With `tile_threads`,
  /// which need an elementwise optimizer and no stepped(), no gradient of a matrix is ever whole.
  /// Each tensor steps so as to move the output as it would at `width_ratio` times the width.
  FirstStep(Arena& arena, const Network& network, Optimizer optimizer, Trained trained,
            bool is_taken, int tile_threads, double width_ratio);

  /// Starts a pass over the network, in which `only` that group moves, if one is given. If it
  /// `alternates`, every other layer steps backward.
  void begin(Backend& backend, std::optional<Group> only = {}, bool alternates = false);
  [[nodiscard]] bool moves(const Module& owner, Part part) const;
  /// Writes the module's scale·ΔW·x.
  void apply_matrix_change(const Matrix& out, const Frame& frame, int module);
  /// The change of a bias, gain or shift; absent if it does not move.
  Matrix vector_change(const Frame& frame, int module, Part part);
  /// The module's parameters after a real step. Valid until the next call.
  Parameters stepped(const Frame& frame, int module, double learning_rate);

  /// One row: for each block that the pass has visited, ‖Δθ‖² over its matrices.
  [[nodiscard]] const Matrix& squared_sizes() const { return squared_sizes_; }

 private:
  /// The change is factor·direction.
  struct Change {
    Matrix direction;
    double factor;
  };

  Change change(const Frame& frame, int module, Part part);
  [[nodiscard]] double factor(const Frame& frame, int module, Part part) const;
  [[nodiscard]] AdamStep adam_step(const Frame& frame, int module, Part part) const;
  [[nodiscard]] bool uses_gram(const Module& module) const;
  void apply_in_tiles(const Matrix& out, const Frame& frame, int module);
  Matrix gram_of(const Frame& frame, ValueId input);

  Optimizer optimizer_;
  OptimizerRule rule_;
  Trained trained_;
  double width_ratio_;
  std::optional<Group> only_;
  bool alternates_ = false;
  Index tokens_;
  Tiles tiles_;
  /// One row, for each strip of tiles.
  Matrix strip_squares_;
  Matrix buffer_;
  Matrix scratch_;
  Matrix squared_sizes_;
  /// xᵀx of the latest input, which query, key and value share, and of the encoder's output.
  Matrix gram_;
  Matrix memory_gram_;
  std::optional<std::pair<Index, ValueId>> gram_held_;
  bool memory_gram_held_ = false;
};

}  // namespace deepnorm
