#include "deepnorm/training.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <map>
#include <set>

#include "backend/philox.hpp"
#include "backend/transfer.hpp"
#include "deepnorm/error.hpp"
#include "experiment/budget.hpp"
#include "experiment/diagnosis.hpp"
#include "experiment/statistics.hpp"
#include "experiment/trainer.hpp"
#include "experiment/workers.hpp"

namespace deepnorm {
namespace {

std::set<std::int64_t> snapshot_steps(std::int64_t steps) {
  std::set<std::int64_t> chosen{steps};
  for (std::int64_t decade = 1; decade <= steps; decade *= 10) {
    chosen.insert({decade, 2 * decade, 5 * decade});
  }
  constexpr std::int64_t least_spacing = 25;
  const std::int64_t spacing = std::max(least_spacing, (steps + 11) / 12);
  for (std::int64_t step = spacing; step < steps; step += spacing) chosen.insert(step);
  return chosen;
}

/// Takes the snapshots of one run.
class Recorder {
 public:
  Recorder(Arena& arena, const Network& network)
      : first_output_(arena.take(network.dimensions().shape.width, network.dimensions().tokens())),
        difference_(arena.take(first_output_.rows, first_output_.columns)) {
    constexpr Index most_each = 32;
    Index first = 0;
    for (const Side side : network.sides()) {
      const Index sublayers = network.block(first).constants->sublayers;
      for (Index i = 0; i < most_each; ++i) {
        places_.try_emplace(first + (sublayers - 1) * i / (most_each - 1), std::ssize(places_));
      }
      first += network.blocks(side);
      places_.try_emplace(first - 1, std::ssize(places_));
    }
    for (const auto& [number, place] : places_) {
      const Block block = network.block(number);
      stations_.push_back({block.side, block.position + 1});
    }
    squares_ = arena.take(3, std::ssize(places_));
  }

  [[nodiscard]] const std::vector<Station>& stations() const { return stations_; }
  void keep_first_output(Backend& backend, const Matrix& output) const {
    copy(backend, first_output_, output);
  }

  void begin(Backend& backend) const { backend.fill(squares_, 0); }

  void note_norm_input(const Frame& frame) const {
    if (const Matrix total = cell(0, frame.block); !total.absent()) {
      add_mean_square(frame.backend, total, frame.value(frame.block.graph->norm_input));
    }
  }

  [[nodiscard]] Matrix gradient_squares(const Block& block) const { return cell(1, block); }

  Snapshot finish(Backend& backend, std::int64_t step, const Matrix& output) const {
    backend.combine(difference_, 1, output, -1, first_output_);
    add_mean_square(backend, squares_.block(2, 0, 1, 1), difference_);
    std::vector<double> roots = values_of(backend, squares_);
    for (double& value : roots) value = std::sqrt(value);
    const auto row = [&](Index index) { return roots.begin() + index * squares_.columns; };
    return {step, *row(2), {row(0), row(1)}, {row(1), row(2)}};
  }

 private:
  [[nodiscard]] Matrix cell(Index row, const Block& block) const {
    const auto found = places_.find(block.number);
    return found == places_.end() ? Matrix{} : squares_.block(row, found->second, 1, 1);
  }

  static void add_mean_square(Backend& backend, const Matrix& total, const Matrix& x) {
    backend.add_dot(total, 1 / static_cast<double>(x.rows * x.columns), x, x);
  }

  Matrix first_output_;
  Matrix difference_;
  /// Rows: the norms' inputs, the gradients, and the update.
  Matrix squares_;
  /// From a block's number to its station's.
  std::map<Index, Index> places_;
  std::vector<Station> stations_;
};

Network training_network(const Simulation& simulation, const Model& model, const Recipe& recipe) {
  return {model,
          derive(model, recipe),
          {simulation.shape, simulation.batch,
           stack_sequence_length(model.arch(), simulation.sequence_length), simulation.trained}};
}

double training_arena(const Simulation& simulation, const Network& network, Tape tape) {
  Arena counter;
  const Trainer trainer(counter, network, simulation.optimizer, simulation.trained, tape);
  const Recorder recorder(counter, network);
  return counter.size();
}

void train_one(TrainingRun& run, const TrainingSettings& settings, Tape tape,
               const Worker& worker) {
  const Simulation& simulation = settings.simulation;
  const Network network = training_network(simulation, simulation.model, run.recipe);
  Backend& backend = worker.backend();
  Arena arena = worker.arena(training_arena(simulation, network, tape), 1);
  Trainer trainer(arena, network, simulation.optimizer, simulation.trained, tape);
  const Recorder recorder(arena, network);
  run.stations = recorder.stations();

  const Draw draw{.key = philox::subkey(simulation.seed, 0)};
  const auto batch_for = [&](std::int64_t step) {
    return reversal_batch(simulation.model.arch(), simulation.batch, simulation.sequence_length,
                          draw_for(draw, Outside::labels).key, step);
  };
  const double step_share =
      1 / static_cast<double>(settings.steps * std::ssize(simulation.recipes));
  const auto may_stop = [&](const Frame&) { worker.advance(0); };
  const std::set<std::int64_t> recorded = snapshot_steps(settings.steps);
  trainer.initialize(backend, draw, may_stop);
  recorder.keep_first_output(backend, trainer.evaluate(backend, batch_for(0), may_stop));

  for (std::int64_t step = 1; step <= settings.steps; ++step) {
    const bool records = recorded.contains(step);
    if (records) recorder.begin(backend);
    const ReversalBatch batch = batch_for(step);
    trainer.evaluate(backend, batch, [&](const Frame& frame) {
      if (records) recorder.note_norm_input(frame);
      may_stop(frame);
    });
    run.losses.push_back(trainer.score(backend, batch));
    if (!std::isfinite(run.losses.back())) {
      run.diverged_at = step;
      break;
    }
    const double warmed =
        static_cast<double>(step) / static_cast<double>(std::max(step, settings.warmup));
    trainer.descend(backend, step, settings.learning_rate * warmed, [&](const Block& block) {
      worker.advance(step_share / static_cast<double>(network.blocks()));
      return records ? recorder.gradient_squares(block) : Matrix{};
    });
    if (!records) continue;
    run.snapshots.push_back(
        recorder.finish(backend, step, trainer.evaluate(backend, batch_for(0), may_stop)));
  }
  run.diagnosis = diagnose(run.final_loss());
}

void require_trainable(const TrainingSettings& settings) {
  validate(settings.simulation);
  if (settings.steps < 1 || settings.steps > max_steps || settings.warmup < 0) {
    throw InputError(fmt::format("--steps must be 1 to {}, and --warmup 0 or more.", max_steps));
  }
  if (!(settings.learning_rate > 0 && std::isfinite(settings.learning_rate))) {
    throw InputError(
        fmt::format("--lr is {}. Give a positive, finite number.", settings.learning_rate));
  }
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
  const auto need = [&](const Model& model, Tape tape) {
    double most = 0;
    for (const Recipe& recipe : simulation.recipes) {
      const Network network = training_network(simulation, model, recipe);
      // The host also builds the one-hot inputs, in doubles.
      const auto one_hot = 2 * static_cast<double>(network.dimensions().tokens()) *
                           static_cast<double>(network.dimensions().sequence_length + task_symbols);
      most = std::max(
          most, training_arena(simulation, network, tape) + budget.beside_arena(network) + one_hot);
    }
    return most;
  };
  budget.require_fit(simulation.model,
                     [&](const Model& model) { return need(model, Tape::slots); });
  const double roomy = need(simulation.model, Tape::values);
  const Tape tape = roomy <= budget.share(1) ? Tape::values : Tape::slots;
  const double elements = need(simulation.model, tape);
  const Crew crew{budget.workers(simulation.recipes.size(), elements), elements};

  TrainingResult result{
      .settings = settings, .precision = execution.precision, .backend = engine.used};
  for (const Recipe& recipe : simulation.recipes) result.runs.push_back({.recipe = recipe});
  result.partial = !run_jobs(
      engine, crew, result.runs.size(),
      [&](std::size_t job, const Worker& worker) {
        train_one(result.runs[job], settings, tape, worker);
      },
      progress);
  return result;
}

}  // namespace deepnorm
