#include "runtime/training_memory.hpp"

#include <algorithm>

#include "experiment/training_run.hpp"
#include "formats/text_sample.hpp"

namespace deepnorm {

double training_arena(const TrainingSettings& settings, const Network& network,
                      const TrainerLayout& layout) {
  const Simulation& s = settings.simulation;
  Arena counter;
  const Trainer trainer(counter, network, s.optimizer, s.trained, symbols_of(settings), layout);
  const Recorder recorder(counter, network);
  return counter.size();
}

double training_job_size(const TrainingSettings& settings, const Engine& engine,
                         const TrainerLayout& layout) {
  double most = 0;
  for (const Recipe& recipe : settings.simulation.recipes) {
    const Network network = training_network(settings, settings.simulation.model, recipe);
    // The host also builds the one-hot inputs, in doubles.
    const Dimensions& d = network.dimensions();
    const auto one_hot =
        2 * static_cast<double>(d.tokens() * (d.sequence_length + symbols_of(settings)));
    most = std::max(
        most, training_arena(settings, network, layout) + beside_arena(network, engine) + one_hot);
  }
  return most;
}

Need training_need(const TrainingSettings& settings, double losses) {
  constexpr double bytes_for_each_loss = 100;
  const auto leanest = [settings](const Simulation& simulation, const Engine& engine) {
    TrainingSettings own = settings;
    own.simulation = simulation;
    return training_job_size(own, engine, {Tape::slots, 1, 1, engine.batches_trials});
  };
  const double sample = settings.text ? max_text_pieces * max_text_piece_bytes : 0;
  return {settings.simulation, leanest, bytes_for_each_loss * losses + sample, "--steps"};
}

}  // namespace deepnorm
