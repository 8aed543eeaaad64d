#include "experiment/training_run.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "backend/philox.hpp"
#include "deepnorm/error.hpp"
#include "experiment/simulation.hpp"
#include "experiment/statistics.hpp"

namespace deepnorm {
namespace {

/// The steps so far, each counted by its share of the full learning rate.
double full_steps(const TrainingSettings& settings, std::int64_t steps) {
  const auto warm = static_cast<double>(std::min(steps, settings.warmup));
  return warm * warm / 2 / static_cast<double>(std::max<std::int64_t>(settings.warmup, 1)) +
         static_cast<double>(steps) - warm;
}

/// Of the `count` losses before the last `skipped`.
double recent_mean(const std::vector<double>& losses, std::ptrdiff_t count,
                   std::ptrdiff_t skipped = 0) {
  const auto end = losses.end() - skipped;
  return mean({end - std::min(count, end - losses.begin()), end});
}

class CohortTraining {
 public:
  CohortTraining(std::span<TrainingHistory> histories, const Cohort& cohort, Arena& arena,
                 const TrainerLayout& layout, Backend& backend,
                 const std::function<void(double)>& advance)
      : histories_(histories),
        cohort_(cohort),
        backend_(backend),
        advance_(advance),
        trainer_(arena, cohort.network, settings_.simulation.optimizer,
                 settings_.simulation.trained, symbols_of(settings_), layout) {
    if (!cohort.is_sweep) recorder_.emplace(arena, cohort.network);
    stream_.key = philox::subkey(settings_.simulation.seed, 0);
  }

  void run() {
    trainer_.initialize(backend_, stream_, may_stop_);
    if (recorder_) {
      histories_.front().stations = recorder_->stations();
      recorder_->keep_first_output(backend_, evaluate(batches_for(0)));
    }
    std::int64_t step = 1;
    for (; step <= settings_.steps && take_step(step); ++step) end_trainings(step);
    advance_(static_cast<double>(settings_.steps + 1 - step) /
             static_cast<double>(settings_.steps));
  }

 private:
  [[nodiscard]] std::vector<Batch> batches_for(std::int64_t step) const {
    const std::uint64_t key = stream_for(stream_, TaskTensor::labels).key;
    std::vector<Batch> batches;
    for (std::uint32_t i = 0; i < histories_.size(); ++i) {
      const std::uint32_t trial =
          (stream_.first_trial + i * stream_.trial_step) % stream_.trial_period;
      batches.push_back(cohort_.task.batch(trial == 0 ? key : philox::subkey(key, trial), step));
    }
    return batches;
  }

  const Matrix& evaluate(const std::vector<Batch>& batches, bool records = false) {
    const auto note = [&](const Frame& frame, Index first_token) {
      if (records) recorder_->note_norm_input(frame, first_token);
    };
    return trainer_.evaluate(backend_, batches, note, may_stop_);
  }

  [[nodiscard]] bool have_all_ended() const {
    return std::all_of(histories_.begin(), histories_.end(),
                       [](const TrainingHistory& history) { return history.diagnosis; });
  }

  /// Returns false if there is no run left to take it. One that has ended is carried along.
  bool take_step(std::int64_t step) {
    if (have_all_ended()) return false;
    const bool records = recorder_ && is_snapshot_step(step, settings_.steps);
    if (records) recorder_->begin(backend_);
    const std::vector<Batch> batches = batches_for(step);
    evaluate(batches, records);
    const std::vector<double> losses = trainer_.score(backend_, batches);
    for (std::size_t i = 0; i < histories_.size(); ++i) {
      if (histories_[i].diagnosis) continue;
      histories_[i].losses.push_back(losses[i]);
      if (std::isfinite(losses[i])) continue;
      histories_[i].diverged_at = step;
      histories_[i].diagnosis = Diagnosis::diverged;
    }
    if (have_all_ended()) return false;
    std::vector<double> rates = cohort_.learning_rates;
    for (double& rate : rates)
      rate *= static_cast<double>(step) / static_cast<double>(std::max(step, settings_.warmup));
    trainer_.descend(
        backend_, step, rates,
        [&](const Block& block) { return records ? recorder_->gradient_squares(block) : Matrix{}; },
        [&](Index begin, Index end) {
          advance_(static_cast<double>(end - begin) /
                   static_cast<double>(cohort_.network.blocks() * settings_.steps));
        });
    if (records)
      histories_.front().snapshots.push_back(
          recorder_->finish(backend_, step, evaluate(batches_for(0))));
    return true;
  }

  /// The first step, from halfway on, at which a stall can be told.
  [[nodiscard]] bool is_checkpoint(std::int64_t step) const {
    const auto is_late = [&](std::int64_t at) {
      return 2 * at >= settings_.steps && full_steps(settings_, at) >= least_steps_to_stall;
    };
    // On masked bytes, healthy runs stay flat at chance for as long.
    const bool is_masked = settings_.text && settings_.simulation.model.arch() == Arch::encoder;
    return cohort_.is_sweep && yardstick_.is_learnable && !is_masked && is_late(step) &&
           !is_late(step - 1);
  }

  /// It does no better than chance, and has stopped falling.
  [[nodiscard]] bool is_hopeless(const TrainingHistory& history) const {
    constexpr std::ptrdiff_t window = 50;
    const double recent = recent_mean(history.losses, window);
    const double chance = cohort_.task.text ? cohort_.task.text->entropy : yardstick_.chance;
    return recent > 0.98 * chance && recent > 0.99 * recent_mean(history.losses, window, window);
  }

  std::vector<double> held_out_losses() {
    std::vector<double> means(histories_.size());
    for (const Batch& batch : cohort_.task.held_out) {
      const std::vector<Batch> batches(histories_.size(), batch);
      evaluate(batches);
      const std::vector<double> losses = trainer_.score(backend_, batches);
      for (std::size_t i = 0; i < means.size(); ++i)
        means[i] += losses[i] / static_cast<double>(cohort_.task.held_out.size());
    }
    return means;
  }

  void end_trainings(std::int64_t step) {
    const bool is_last = step == settings_.steps;
    if (!is_last && !is_checkpoint(step)) return;
    std::vector<double> held_out;
    for (std::size_t i = 0; i < histories_.size(); ++i) {
      TrainingHistory& history = histories_[i];
      if (history.diagnosis || !(is_last || is_hopeless(history))) continue;
      if (cohort_.task.text && held_out.empty()) held_out = held_out_losses();
      const double loss = cohort_.task.text ? held_out[i] : history.training_loss();
      if (!is_last && loss <= yardstick_.stalled_above) continue;
      if (cohort_.task.text) history.held_out_loss = loss;
      history.diagnosis = diagnose(loss, settings_, yardstick_);
    }
  }

  std::span<TrainingHistory> histories_;
  const Cohort& cohort_;
  const TrainingSettings& settings_ = cohort_.settings;
  Yardstick yardstick_ = yardstick_of(cohort_.task.text);
  RandomStream stream_ = cohort_.trials;
  Backend& backend_;
  const std::function<void(double)>& advance_;
  Trainer::Pause may_stop_ = [this](Index, Index) { advance_(0); };
  Trainer trainer_;
  std::optional<Recorder> recorder_;
};

}  // namespace

double TrainingHistory::training_loss() const { return recent_mean(losses, 10); }

double TrainingHistory::final_loss() const { return held_out_loss.value_or(training_loss()); }

double TrainingHistory::first_update() const {
  return snapshots.empty() ? std::numeric_limits<double>::quiet_NaN() : snapshots.front().update;
}

// A run that has solved the reversal ends near 0, and a stalled one wanders around chance, so a
// tenth of chance sets each apart. On text, byte pairs alone reach about 0.75 of chance, and a
// stalled run ends within 2% of it or above. A uniform guess never loses twice its logarithm.
Yardstick yardstick_of(const std::optional<TextFacts>& text) {
  const double uniform = std::log(static_cast<double>(text ? byte_values : task_symbols));
  if (!text) return {uniform, 0.1 * uniform, 0.9 * uniform, 2 * uniform};
  const double chance = text->frequency_loss;
  if (chance > 1.15 * text->entropy + 0.01 || chance < text->entropy / 1.15 - 0.01)
    return {chance, 0, chance, HUGE_VAL, false, false};
  return {chance, 0.9 * chance, 0.98 * chance, 2 * uniform,
          text->pair_loss < 0.95 * chance && chance > 0.1};
}

bool can_show_stall(const TrainingSettings& settings, const Yardstick& yardstick) {
  return yardstick.is_learnable && full_steps(settings, settings.steps) >= least_steps_to_stall;
}

Diagnosis diagnose(double final_loss, const TrainingSettings& settings,
                   const Yardstick& yardstick) {
  if (!(final_loss < yardstick.diverged_above)) return Diagnosis::diverged;
  if (final_loss < yardstick.learned_below) return Diagnosis::learned;
  const bool has_stalled =
      final_loss > yardstick.stalled_above && can_show_stall(settings, yardstick);
  return has_stalled ? Diagnosis::stalled : Diagnosis::learning;
}

void require_trainable(const TrainingSettings& settings) {
  validate(settings.simulation);
  if (settings.steps < 1 || settings.steps > max_steps || settings.warmup < 0) {
    throw InputError(fmt::format("--steps must be 1 to {}, and --warmup 0 or more.", max_steps));
  }
  if (settings.trial < 0 || settings.trial >= max_trials)
    throw InputError(fmt::format("--trial must be 0 to {}.", max_trials - 1));
  validate_learning_rate(settings.learning_rate);
}

Network training_network(const TrainingSettings& settings, const Model& model,
                         const Recipe& recipe) {
  Simulation simulation = settings.simulation;
  simulation.sequence_length = stack_sequence_length(settings);
  return network_of(simulation, model, recipe);
}

void train_cohort(std::span<TrainingHistory> histories, const Cohort& cohort, Arena& arena,
                  const TrainerLayout& layout, Backend& backend,
                  const std::function<void(double)>& advance) {
  CohortTraining(histories, cohort, arena, layout, backend, advance).run();
}

}  // namespace deepnorm
