#pragma once

#include <span>

#include "experiment/recorder.hpp"
#include "experiment/trainer.hpp"

namespace deepnorm {

/// Whether the run is long enough, and its task learnable enough, that a loss near chance is a
/// stall.
bool can_show_stall(const TrainingSettings& settings, const Yardstick& yardstick);
Diagnosis diagnose(double final_loss, const TrainingSettings& settings, const Yardstick& yardstick);

/// Throws InputError if the settings are bad.
void require_trainable(const TrainingSettings& settings);
Network training_network(const TrainingSettings& settings, const Model& model,
                         const Recipe& recipe);

/// Runs of one network that take their steps together, one in each trial of an arena.
struct Cohort {
  const TrainingSettings& settings;
  const Task& task;
  const Network& network;
  std::vector<double> learning_rates;
  /// Which trial each is. Its key is not used.
  RandomStream trials;
  /// A sweep takes no snapshots, and ends hopeless runs.
  bool is_sweep = false;
};

/// Fills in one of `runs` for each learning rate. `advance` gets each further share of the group's
/// work that is done, and may throw to end it.
void train_cohort(std::span<TrainingHistory> histories, const Cohort& cohort, Arena& arena,
                  const TrainerLayout& layout, Backend& backend,
                  const std::function<void(double)>& advance);

}  // namespace deepnorm
