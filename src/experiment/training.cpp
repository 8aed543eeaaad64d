#include "deepnorm/training.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "backend/machine.hpp"
#include "backend/philox.hpp"
#include "deepnorm/error.hpp"
#include "experiment/budget.hpp"
#include "experiment/diagnosis.hpp"
#include "experiment/recorder.hpp"
#include "experiment/statistics.hpp"
#include "experiment/trainer.hpp"
#include "experiment/validation.hpp"
#include "experiment/workers.hpp"

namespace deepnorm {
namespace {

Network training_network(const Simulation& simulation, const Model& model, const Recipe& recipe) {
  return {model,
          derive(model, recipe),
          {simulation.shape, simulation.batch,
           stack_sequence_length(model.arch(), simulation.sequence_length), simulation.trained}};
}

double training_arena(const Simulation& simulation, const Network& network,
                      const TrainerLayout& layout) {
  Arena counter;
  const Trainer trainer(counter, network, simulation.optimizer, simulation.trained, layout);
  const Recorder recorder(counter, network);
  return counter.size();
}

/// A narrow model's kernels are too small to share, so its threads take slices of the batch.
TrainerLayout roomy_layout(const Simulation& simulation, const Engine& engine) {
  constexpr std::int64_t shareable_product = 4'000'000;
  constexpr std::int64_t least_slice_tokens = 16;
  const std::int64_t tokens =
      simulation.batch * stack_sequence_length(simulation.model.arch(), simulation.sequence_length);
  const int threads = std::min(engine.used.threads, usable_cores());
  if (engine.used.kind != BackendKind::simd || threads == 1 ||
      simulation.shape.width * simulation.shape.width * std::min<std::int64_t>(tokens, 64) >=
          shareable_product) {
    return {};
  }
  const std::int64_t slices = std::min(
      {threads / std::ssize(simulation.recipes), simulation.batch, tokens / least_slice_tokens});
  return {Tape::recent, std::max<Index>(slices, 1), std::min<int>(threads, recent_blocks)};
}

void train_one(TrainingRun& run, const TrainingSettings& settings, const TrainerLayout& layout,
               const Engine& engine, const Worker& worker) {
  const Simulation& simulation = settings.simulation;
  const Network network = training_network(simulation, simulation.model, run.recipe);
  Backend& backend = worker.backend();
  Team nobody;
  std::vector<std::unique_ptr<Backend>> backends(layout.hands > 1 ? layout.hands : 0);
  for (auto& each : backends) each = engine.make(nobody);
  const Hands hands(backend, worker.team(), std::move(backends));
  Arena arena = worker.arena(training_arena(simulation, network, layout), 1);
  Trainer trainer(arena, network, simulation.optimizer, simulation.trained, layout);
  const Recorder recorder(arena, network);
  run.stations = recorder.stations();

  const Draw draw{.key = philox::subkey(simulation.seed, 0)};
  const auto batch_for = [&](std::int64_t step) {
    return reversal_batch(simulation.model.arch(), simulation.batch, simulation.sequence_length,
                          draw_for(draw, Outside::labels).key, step);
  };
  const double step_share =
      1 / static_cast<double>(settings.steps * std::ssize(simulation.recipes));
  const auto may_stop = [&](Index, Index) { worker.advance(0); };
  const auto fixed_output = [&] {
    return trainer.evaluate(
        hands, batch_for(0), [](const Frame&, Index) {}, may_stop);
  };
  trainer.initialize(hands, draw, may_stop);
  recorder.keep_first_output(backend, fixed_output());

  for (std::int64_t step = 1; step <= settings.steps; ++step) {
    const bool records = is_snapshot_step(step, settings.steps);
    if (records) recorder.begin(backend);
    const ReversalBatch batch = batch_for(step);
    const auto note = [&](const Frame& frame, Index first_token) {
      if (records) recorder.note_norm_input(frame, first_token);
    };
    trainer.evaluate(hands, batch, note, may_stop);
    run.losses.push_back(trainer.score(backend, batch));
    if (!std::isfinite(run.losses.back())) {
      run.diverged_at = step;
      break;
    }
    const double warmed =
        static_cast<double>(step) / static_cast<double>(std::max(step, settings.warmup));
    trainer.descend(
        hands, step, settings.learning_rate * warmed,
        [&](const Block& block) { return records ? recorder.gradient_squares(block) : Matrix{}; },
        [&](Index begin, Index end) {
          worker.advance(step_share * static_cast<double>(end - begin) /
                         static_cast<double>(network.blocks()));
        });
    if (records) run.snapshots.push_back(recorder.finish(backend, step, fixed_output()));
  }
  run.diagnosis = diagnose(run.final_loss());
}

void require_trainable(const TrainingSettings& settings) {
  validate(settings.simulation);
  if (settings.steps < 1 || settings.steps > max_steps || settings.warmup < 0) {
    throw InputError(fmt::format("--steps must be 1 to {}, and --warmup 0 or more.", max_steps));
  }
  validate_learning_rate(settings.learning_rate);
}

}  // namespace

double TrainingRun::final_loss() const {
  return mean({losses.end() - std::min<std::ptrdiff_t>(10, std::ssize(losses)), losses.end()});
}

double TrainingRun::first_update() const {
  return snapshots.empty() ? std::numeric_limits<double>::quiet_NaN() : snapshots.front().update;
}

TrainingResult train(const TrainingSettings& settings, const Execution& execution,
                     const Progress& progress) {
  require_trainable(settings);
  const Simulation& simulation = settings.simulation;
  const Engine engine = choose_engine(execution);
  constexpr double bytes_for_each_loss = 100;
  const Budget budget(engine, bytes_for_each_loss * static_cast<double>(settings.steps) *
                                  static_cast<double>(simulation.recipes.size()));
  const auto need = [&](const Model& model, const TrainerLayout& layout) {
    double most = 0;
    for (const Recipe& recipe : simulation.recipes) {
      const Network network = training_network(simulation, model, recipe);
      // The host also builds the one-hot inputs, in doubles.
      const auto one_hot = 2 * static_cast<double>(network.dimensions().tokens()) *
                           static_cast<double>(network.dimensions().sequence_length + task_symbols);
      most = std::max(most, training_arena(simulation, network, layout) +
                                budget.beside_arena(network) + one_hot);
    }
    return most;
  };
  budget.require_fit(simulation.model,
                     [&](const Model& model) { return need(model, {Tape::slots}); });
  TrainerLayout layout = roomy_layout(simulation, engine);
  if (need(simulation.model, layout) > budget.share(1)) layout = {Tape::slots};
  Crew crew{.workers = budget.workers(simulation.recipes.size(), need(simulation.model, layout))};
  for (const Recipe& recipe : simulation.recipes) {
    const Network network = training_network(simulation, simulation.model, recipe);
    crew.elements = std::max(crew.elements, training_arena(simulation, network, layout));
  }

  TrainingResult result{
      .settings = settings, .precision = execution.precision, .backend = engine.used};
  for (const Recipe& recipe : simulation.recipes) result.runs.push_back({.recipe = recipe});
  result.partial = !run_jobs(
      engine, crew, result.runs.size(),
      [&](std::size_t job, const Worker& worker) {
        train_one(result.runs[job], settings, layout, engine, worker);
      },
      progress);
  return result;
}

}  // namespace deepnorm
