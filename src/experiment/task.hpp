#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "deepnorm/training.hpp"

namespace deepnorm {

/// Tokens run through each sequence in turn. Every batch of a task scores equally many.
struct Batch {
  static constexpr int unscored = -1;

  /// The symbols that each stack reads. The one after the alphabet is the start, or the mask.
  PerSide<std::vector<int>> inputs;
  std::vector<int> answers;
};

/// What a final loss is held to.
struct Yardstick {
  /// The loss of a model that has learned only how often each symbol occurs.
  double chance = 0;
  double learned_below = 0;
  double stalled_above = 0;
  double diverged_above = 0;
  /// False if byte pairs do no better than chance, so that a healthy model may not either.
  bool is_learnable = true;
  /// False if the held-out bytes are unlike the rest, so that their loss says nothing.
  bool is_fair = true;
};

Yardstick yardstick_of(const std::optional<TextFacts>& text);

class Task {
 public:
  virtual ~Task() = default;

  /// Step 0 is the fixed batch on which the update is measured.
  [[nodiscard]] virtual Batch batch(std::uint64_t key, std::int64_t step) const = 0;

  /// The same for every seed. Empty where every batch is fresh.
  std::vector<Batch> held_out{};
  std::optional<TextFacts> text{};
};

inline constexpr int byte_values = 256;

inline int symbols_of(const TrainingSettings& settings) {
  return settings.text ? byte_values : task_symbols;
}

/// To reverse a source, a decoder-only stack reads it and then its own answers.
inline std::int64_t stack_sequence_length(const TrainingSettings& settings) {
  const bool reads_both = !settings.text && settings.simulation.model.arch() == Arch::decoder;
  return settings.simulation.sequence_length * (reads_both ? 2 : 1);
}

std::unique_ptr<Task> reversal_task(const Simulation& simulation);
/// Reads a sample of any text. Throws InputError.
std::unique_ptr<Task> task_of(const TrainingSettings& s);

}  // namespace deepnorm
