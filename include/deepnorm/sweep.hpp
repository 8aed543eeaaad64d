#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "deepnorm/training.hpp"

namespace deepnorm {

inline constexpr std::size_t max_learning_rates = 64;
inline constexpr std::int64_t max_sweep_trainings = 100'000;

/// Training runs over a grid of schemes, depths, learning rates and trials.
struct SweepSettings {
  /// Its learning rate and its trial are not used.
  TrainingSettings training;
  /// The layers of the deeper stack. Empty: the model's own.
  std::vector<std::int64_t> depths{};
  /// Empty: at each point, seven that are 3 times apart, around one that the probe gives.
  std::vector<double> learning_rates{};
  std::int64_t trials = 3;
  /// As in ProbeSettings.
  std::vector<std::int64_t> widths{};
};

struct SweepOutcome {
  double final_loss = 0;
  Diagnosis diagnosis = Diagnosis::learning;
  /// Fewer than the settings' if it was ended as hopeless.
  std::int64_t steps = 0;
};

/// The runs of one recipe at one size.
struct SweepPoint {
  Model model;
  /// Rising.
  std::vector<double> learning_rates{};
  /// Rate by rate, and then by trial. Empty where a run is another shard's, or was not reached.
  std::vector<std::optional<SweepOutcome>> outcomes{};
  std::int64_t width = 0;

  [[nodiscard]] bool complete() const;
  /// Each of these needs a complete point, and takes or gives an index into learning_rates.
  [[nodiscard]] std::vector<SweepOutcome> outcomes_at(std::size_t rate) const;
  /// The mean over the trials.
  [[nodiscard]] double final_loss(std::size_t rate) const;
  /// The worst of the trials'.
  [[nodiscard]] Diagnosis diagnosis(std::size_t rate) const;
  /// Of the rates at which no trial stalls or diverges: that of the least loss, and the highest.
  [[nodiscard]] std::optional<std::size_t> best() const;
  [[nodiscard]] std::optional<std::size_t> highest() const;
  [[nodiscard]] bool is_at_edge(std::size_t rate) const {
    return rate == 0 || rate + 1 == learning_rates.size();
  }
};

struct SweepSeries {
  Recipe recipe;
  std::vector<SweepPoint> points{};
};

struct SweepResult {
  /// With the depths filled in.
  SweepSettings settings;
  Precision precision = Precision::float32;
  BackendUsed backend{};
  std::optional<Shard> shard{};
  /// The progress callback stopped the run.
  bool partial = false;
  std::vector<SweepSeries> series{};
  std::optional<TextFacts> text{};
};

/// Each run has the bits that train() gives for its rate and trial, up to the step at which it is
/// ended. Throws as measure() does.
SweepResult sweep(const SweepSettings& settings, const Execution& execution = {},
                  const Progress& progress = {}, std::optional<Shard> shard = {});

}  // namespace deepnorm
