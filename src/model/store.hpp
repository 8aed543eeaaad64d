#pragma once

#include <array>
#include <vector>

#include "model/arena.hpp"
#include "model/network.hpp"

namespace deepnorm {

/// What a Store holds for every block at once. The rest shares one block's buffer.
enum class Keep { nothing, values, cotangents, recent_cotangents };
/// The blocks that a thread takes at a time: enough that threads seldom meet, few enough for the
/// cache, and whole layers of two or three sublayers, so that windows take equally long.
inline constexpr Index window_blocks = 12;

/// One matrix for each value of each block: the values themselves, their cotangents, or their
/// tangents. A block's input is the same memory as the output of the block below.
class Store {
 public:
  /// The `threads` take the windows in turn. Each has its own buffer for what is not kept, since
  /// memory that another core last wrote is slower than any other.
  Store(Arena& arena, const Network& network, Keep keep, int threads = 1);

  [[nodiscard]] Matrix at(const Block& block, ValueId id) const;
  /// All that is kept of a block, as one span.
  [[nodiscard]] Matrix kept_of(const Block& block) const;
  /// A stack's input and output are always kept.
  [[nodiscard]] const Matrix& input(Side side) const { return inputs_[side]; }
  [[nodiscard]] const Matrix& output(Side side) const { return outputs_[side]; }
  /// The last stack's output.
  [[nodiscard]] const Matrix& output() const { return output(network_.sides().back()); }

 private:
  /// A value's first row among its block's kept or passing rows.
  struct Place {
    bool kept = false;
    Index row = 0;
  };
  struct Places {
    std::vector<Place> values;
    Index kept_rows = 0;
    Index passing_rows = 0;
  };

  [[nodiscard]] Places places_in(const Graph& graph) const;
  [[nodiscard]] Index first_kept_row(const Block& block) const;

  const Network& network_;
  Keep keep_;
  int threads_;
  /// With Keep::recent_cotangents, blocks that are this far apart share their memory.
  Index recent_;
  Network::Layout kept_rows_;
  /// For each kind of block.
  std::vector<Places> places_;
  Matrix kept_;
  Matrix passing_;
  Index passing_rows_ = 0;
  /// Outputs that are not kept take turns in these.
  std::array<Matrix, 2> relay_;
  PerSide<Matrix> inputs_;
  PerSide<Matrix> outputs_;
};

}  // namespace deepnorm
