#pragma once

#include <deque>
#include <functional>

#include "model/passes.hpp"

namespace deepnorm {

/// Forward and backward passes with the batch cut into slices of whole sequences. Each thread owns
/// every few windows of blocks, with their weights and tape, and the slices pass from one to the
/// next as in a pipeline. So little moves between cores, and the cut changes no bit.
class SlicedPasses {
 public:
  /// Called for a slice's frame, with the slice's first token, on any thread.
  using Visit = std::function<void(const Frame&, Index first_token)>;
  /// Called on the caller's thread when all slices have passed blocks `begin` to `end` − 1.
  using Pause = std::function<void(Index begin, Index end)>;
  /// Called once for each block, while its values and cotangents are in place. It may change the
  /// block's weights.
  using Update = std::function<void(const Block&, int thread, Backend&)>;

  /// Several threads need Tape::recent. There are at most
  /// `slices`, each of a multiple of slice_granule tokens but the last.
  SlicedPasses(Arena& arena, const Network& network, Tape tape, Index slices, int threads);

  /// The whole batch's input and output, and their cotangents.
  PerSide<Matrix> inputs;
  PerSide<Matrix> input_cotangents;
  Matrix output;
  Matrix output_cotangent;

  void forward(Backend& backend, Weights& weights, const Visit& visit, const Pause& pause) const;
  void backward(Backend& backend, Weights& weights, const Update& update, const Pause& pause) const;

  /// Lists each slice's part of a module's input, and of its output's cotangent.
  void operands(const Block& block, const Module& module, Slices& x, Slices& dy) const;
  /// Tells the back end that those are about to be read.
  void prefetch(Backend& backend, const Block& block, const Module& module) const;

 private:
  using Fetch = Passes::Fetch;

  struct Slice {
    Slice(Arena& arena, Network own, Tape tape, int threads, Index first)
        : network(std::move(own)), passes(arena, network, tape, threads), first_token(first) {}

    [[nodiscard]] Matrix part_of(const Matrix& whole) const {
      return whole.block(0, first_token, whole.rows, network.dimensions().tokens());
    }

    [[nodiscard]] Frame frame(Backend& backend, Weights& weights, Index number) const {
      return passes.frame(backend, weights, network.block(number));
    }

    Network network;
    Passes passes;
    Index first_token;
  };

  /// One of a window's `threads_` stages, and who does it.
  struct Turn {
    Index begin;
    Index end;
    Index stage;
    int thread;
    Backend& backend;
  };

  /// Calls work(turn) for each stage of each window. A window is one stage behind the window before
  /// it. A thread that would wait for the others calls get_ahead(turn), until that returns false.
  template <class Work, class Spare>
  void pipeline(Backend& backend, bool is_downward, const Pause& pause, const Work& work,
                const Spare& get_ahead) const;

  const Network& network_;
  Index window_;
  int threads_;
  std::deque<Slice> slices_;
};

}  // namespace deepnorm
