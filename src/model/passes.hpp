#pragma once

#include <functional>

#include "model/frame.hpp"

namespace deepnorm {

/// What the passes hold on to. The results are the same, bit for bit.
enum class Tape {
  /// Values and cotangents: the least work for replay().
  everything,
  /// Values, and the cotangents of the last few windows that backward() has passed.
  recent,
  /// Values alone: enough for backward(), but not for replay().
  values,
  /// One slot for each block, which holds its input and later its cotangent. The rest is computed
  /// again.
  slots,
};

/// Walks a network's blocks. Each walk calls `visit` for every block, while that block's part of
/// the frame is valid.
class Passes {
 public:
  using Visit = std::function<void(const Frame&)>;

  Passes(Arena& arena, const Network& network, Tape tape, int threads = 1);

  [[nodiscard]] const Store& values() const { return values_; }
  [[nodiscard]] const Store& cotangents() const { return cotangents_; }

  /// From values().input() to values().output().
  void forward(Backend& backend, Weights& weights, const Visit& visit) const;
  /// From cotangents().output() down to cotangents().input().
  void backward(Backend& backend, Weights& weights, const Visit& visit) const;
  /// After backward(): upward again, with each block's values and cotangents in place.
  void replay(Backend& backend, Weights& weights, const Visit& visit) const;

  [[nodiscard]] Frame frame(Backend& backend, Weights& weights, const Block& block) const {
    return {backend, block, weights, values_, cotangents_};
  }
  /// One block of forward() and of backward(), for a caller with its own order.
  void forward(const Frame& frame) const;
  void backward(const Frame& frame) const;

  /// How much of a block to fetch. Each takes in those before it.
  enum class Fetch { tape, weights, cotangents };
  /// Tells the back end what the very next visit will touch, if that block exists. What is fetched
  /// any earlier may have left the core's cache by its turn.
  void prefetch(Backend& backend, const Weights& weights, Index number, Fetch fetch) const;

 private:
  /// What the passes keep of a block.
  [[nodiscard]] Matrix tape_of(const Block& block) const;

  const Network& network_;
  Tape tape_;
  bool recomputes_;
  Store values_;
  Store cotangents_;
  Matrix slots_;
};

inline void copy(Backend& backend, const Matrix& out, const Matrix& in) {
  backend.combine(out, 1, in, 0, {});
}

}  // namespace deepnorm
