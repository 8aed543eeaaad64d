#pragma once

#include <cstdint>
#include <vector>

#include "deepnorm/model.hpp"

namespace deepnorm {

/// One batch of the task of reversing a sequence. Tokens run through each sequence in turn.
struct ReversalBatch {
  static constexpr int unscored = -1;

  /// The symbols that each stack reads. The start symbol is task_symbols.
  PerSide<std::vector<int>> inputs;
  std::vector<int> answers;
};

/// A decoder-only stack reads the source and then its answers, so its sequences are twice as long.
inline std::int64_t stack_sequence_length(Arch arch, std::int64_t length) {
  return arch == Arch::decoder ? 2 * length : length;
}

/// The batch for `step`. Step 0 is the fixed one on which the update is measured.
ReversalBatch reversal_batch(Arch arch, std::int64_t sequences, std::int64_t length,
                             std::uint64_t key, std::int64_t step);

}  // namespace deepnorm
