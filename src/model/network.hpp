#pragma once

#include <functional>
#include <string>
#include <vector>

#include "model/graph.hpp"

namespace deepnorm {

/// One sublayer of a network, or a stack's final norm.
struct Block {
  /// Its place in the network, and in its own stack, from the input.
  Index number = 0;
  Index position = 0;
  Side side = Side::encoder;
  bool is_last = false;
  /// -1 for a final norm.
  Index layer = 0;
  /// An index into Network::graphs().
  std::size_t kind = 0;
  const Graph* graph = nullptr;
  const StackConstants* constants = nullptr;
};

/// A model's blocks in order, the encoder's first. Its size does not grow with the depth.
class Network {
 public:
  Network(const Model& model, const Constants& constants, const Dimensions& dimensions);

  /// The same blocks, on another number of sequences.
  [[nodiscard]] Network with_batch(Index batch) const {
    Network other = *this;
    other.dimensions_.batch = batch;
    return other;
  }

  [[nodiscard]] const Dimensions& dimensions() const { return dimensions_; }
  [[nodiscard]] const std::vector<Side>& sides() const { return sides_; }
  /// One for each kind of block.
  [[nodiscard]] const std::vector<Graph>& graphs() const { return graphs_; }
  [[nodiscard]] Index blocks() const { return blocks(Side::encoder) + blocks(Side::decoder); }
  [[nodiscard]] Index blocks(Side side) const { return stacks_[side].blocks; }
  [[nodiscard]] Block block(Index number) const;
  /// torchscale's name for a tensor, such as "decoder.layers.3.ffn.fc1.weight". Where a layer has
  /// a module twice, the later ones are numbered, as in "ffn.fc1_2".
  [[nodiscard]] std::string tensor_name(const Block& block, const Unit& unit, Part part) const;

  /// Gives each block a span of size_of(its graph), end to end.
  class Layout {
   public:
    Layout(const Network& network, const std::function<Index(const Graph&)>& size_of);

    [[nodiscard]] Index offset(const Block& block) const;
    [[nodiscard]] double total() const { return total_; }
    [[nodiscard]] Index largest() const { return largest_; }

   private:
    /// The sizes before each sublayer of a cycle, and last the cycle's own.
    PerSide<std::vector<Index>> before_;
    PerSide<double> start_;
    double total_ = 0;
    Index largest_ = 0;
  };

 private:
  struct StackPlan {
    StackConstants constants;
    Index blocks = 0;
    std::size_t first_graph = 0;
    Index cycle_layers = 1;
    /// For each sublayer of a cycle.
    std::vector<Index> layer_in_cycle;
  };

  Dimensions dimensions_;
  std::vector<Side> sides_;
  std::vector<Graph> graphs_;
  PerSide<StackPlan> stacks_;
};

}  // namespace deepnorm
