#pragma once

#include <deque>
#include <functional>

#include "model/passes.hpp"

namespace deepnorm {

/// Forward and backward passes with the batch cut into slices of whole sequences, one for each
/// thread. Sequences do not meet before the weight gradient, so threads run many blocks without
/// waiting, each on its own memory, and the cut changes no bit.
class SlicedPasses {
 public:
  /// Called for a slice's frame, with the slice's first token, on that slice's thread.
  using Visit = std::function<void(const Frame&, Index first_token)>;
  /// Called on the caller's thread when all slices have passed blocks `begin` to `end` − 1.
  using Pause = std::function<void(Index begin, Index end)>;

  /// With Tape::recent it pauses every few blocks, and otherwise after each.
  SlicedPasses(Arena& arena, const Network& network, Tape tape, Index slices);

  /// The whole batch's input and output, and their cotangents.
  PerSide<Matrix> inputs;
  PerSide<Matrix> input_cotangents;
  Matrix output;
  Matrix output_cotangent;

  void forward(Backend& backend, Weights& weights, const Visit& visit, const Pause& pause) const;
  /// During each pause, those blocks' values and cotangents are in place, and their weights may be
  /// changed.
  void backward(Backend& backend, Weights& weights, const Pause& pause) const;

  /// A value or a cotangent of the whole batch, gathered into `buffer` if there are several slices.
  Matrix value(Backend& backend, const Matrix& buffer, const Block& block, ValueId id) const;
  Matrix cotangent(Backend& backend, const Matrix& buffer, const Block& block, ValueId id) const;
  /// Tells the back end that a module's input and cotangent are about to be gathered.
  void prefetch(Backend& backend, const Block& block, const Module& module) const;

 private:
  struct Slice {
    Slice(Arena& arena, Network own, Tape tape, Index first)
        : network(std::move(own)), passes(arena, network, tape), first_token(first) {}

    [[nodiscard]] Matrix part_of(const Matrix& whole) const {
      return whole.block(0, first_token, whole.rows, network.dimensions().tokens());
    }

    Network network;
    Passes passes;
    Index first_token;
  };

  template <class Pick>
  Matrix gather(Backend& backend, const Matrix& buffer, Pick pick) const;

  const Network& network_;
  Index window_;
  std::deque<Slice> slices_;
};

}  // namespace deepnorm
