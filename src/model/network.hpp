#pragma once

#include <functional>
#include <string>
#include <vector>

#include "model/sublayer.hpp"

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
  /// An index into Network::kinds(), and what is there.
  std::size_t kind_index = 0;
  const BlockKind* kind = nullptr;
  /// How many blocks of that kind come before it.
  Index repeat = 0;
  const StackConstants* constants = nullptr;

  [[nodiscard]] const Graph& graph() const { return kind->graph; }
  /// A scheme's rates are for the layers. A final norm steps as the embeddings do.
  [[nodiscard]] double lr_multiplier(Optimizer optimizer, const Module& own, Part part) const {
    if (layer < 0) return constants->ends.embedding_lr[optimizer];
    return constants->lr_multiplier[optimizer][own.group[part]] *
           (own.is_last_matrix(part) ? constants->role_multiplier[optimizer][*own.role] : 1);
  }
  [[nodiscard]] double adam_epsilon(Group group) const {
    return layer < 0 ? AdamStep{}.epsilon * constants->ends.embedding_epsilon
                     : constants->adam_epsilon[group];
  }
};

/// A model's blocks in order, the encoder's first. Its size does not grow with the depth.
class Network {
 public:
  /// Makes each kind of block.
  using Builder = std::function<decltype(build_block)>;
  Network(const Model& model, const Constants& constants, const Dimensions& dimensions,
          const Builder& build = build_block);

  /// The same blocks, on another number of sequences.
  [[nodiscard]] Network with_batch(Index batch) const {
    Network other = *this;
    other.dimensions_.batch = batch;
    return other;
  }

  [[nodiscard]] const Dimensions& dimensions() const { return dimensions_; }
  [[nodiscard]] const std::vector<Side>& sides() const { return sides_; }
  [[nodiscard]] const std::vector<BlockKind>& kinds() const { return kinds_; }
  [[nodiscard]] Index blocks() const { return blocks(Side::encoder) + blocks(Side::decoder); }
  [[nodiscard]] Index blocks(Side side) const { return stacks_[side].blocks; }
  [[nodiscard]] const StackConstants& constants(Side side) const { return stacks_[side].constants; }
  /// Of the last stack, which has the head.
  [[nodiscard]] const EndMultipliers& ends() const { return constants(sides_.back()).ends; }
  [[nodiscard]] Block block(Index number) const;
  /// The greatest `size_of` any module.
  [[nodiscard]] Index largest_module(
      const std::function<Index(const Module&)>& size_of = &Module::size) const;
  /// torchscale's name for a tensor, such as "decoder.layers.3.ffn.fc1.weight". Where a layer has
  /// a module twice, the later ones are numbered, as in "ffn.fc1_2".
  [[nodiscard]] std::string tensor_name(const Block& block, const Module& own, Part part) const;

  /// Gives each block a span of size_of(its graph), end to end.
  class Layout {
   public:
    Layout(const Network& network, const std::function<Index(const Graph&)>& size_of);

    [[nodiscard]] Index offset(const Block& block) const {
      const Spacing& own = spacings_[block.kind_index];
      return static_cast<Index>(own.offset) + block.repeat * own.stride;
    }
    [[nodiscard]] double total() const { return total_; }
    [[nodiscard]] Index largest() const { return largest_; }

   private:
    /// The blocks of one kind lie `stride` apart.
    struct Spacing {
      double offset;
      Index stride;
    };
    std::vector<Spacing> spacings_;
    double total_ = 0;
    Index largest_ = 0;
  };

 private:
  /// The blocks of one run, or a final norm: `cycle` kinds, over and over.
  struct Segment {
    Index first_block;
    Index blocks;
    std::size_t first_kind;
    Index cycle;
  };
  struct StackPlan {
    StackConstants constants;
    Index blocks = 0;
    Index cycle_layers = 1;
    /// For each sublayer of the pattern.
    std::vector<Index> layer_in_cycle;
  };

  Dimensions dimensions_;
  std::vector<Side> sides_;
  std::vector<BlockKind> kinds_;
  std::vector<Segment> segments_;
  PerSide<StackPlan> stacks_;
};

}  // namespace deepnorm
