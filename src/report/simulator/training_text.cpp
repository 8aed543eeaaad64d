#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "experiment/training_run.hpp"
#include "report/simulator/reports.hpp"
#include "support/numbers.hpp"
#include "support/table.hpp"
#include "support/text.hpp"

namespace deepnorm {
namespace {

double largest(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0, worse);
}

/// The gradient norm in the lowest sublayer of the last stack, over that in its highest.
double lowest_over_highest(const TrainingHistory& history, const Snapshot& snapshot,
                           const Model& model) {
  const Side side = model.sides().back();
  const auto at = [&](std::int64_t sublayer) {
    const auto station =
        std::find_if(history.stations.begin(), history.stations.end(),
                     [&](const auto& s) { return s.side == side && s.sublayer == sublayer; });
    return snapshot.gradient_norms.at(station - history.stations.begin());
  };
  return at(1) / at(model.stack(side).sublayers());
}

std::string from_to(double first, double last) {
  return significant(first, 2) + " -> " + significant(last, 2);
}

std::string summary_table(const TrainingResult& result) {
  const Model& model = result.settings.simulation.model;
  const EnumMap<Diagnosis, Tone, 4> tones{{Tone::good, Tone::unsure, Tone::bad, Tone::bad}};
  std::vector<Row> rows{{"scheme", "update", "largest norm input", "gradient, bottom/top",
                         "final loss", "diagnosis"}};
  for (const TrainingHistory& history : result.histories) {
    Row& row = rows.emplace_back(Row{history.recipe.scheme.name, "-", "-", "-"});
    if (!history.snapshots.empty()) {
      const Snapshot& first = history.snapshots.front();
      const Snapshot& last = history.snapshots.back();
      row[1] = from_to(first.update, last.update);
      row[2] = from_to(largest(first.norm_inputs), largest(last.norm_inputs));
      row[3] = from_to(lowest_over_highest(history, first, model),
                       lowest_over_highest(history, last, model));
    }
    row.push_back(history.losses.empty() ? "-" : significant(history.final_loss(), 3));
    row.push_back(history.diagnosis ? toned(name_of(*history.diagnosis), tones[*history.diagnosis])
                                    : "interrupted");
  }
  return table_text(rows, "l");
}

std::string loss_table(const TrainingResult& result) {
  constexpr std::int64_t parts = 6;
  std::int64_t longest = 0;
  for (const TrainingHistory& history : result.histories)
    longest = std::max(longest, std::ssize(history.losses));
  std::vector<std::int64_t> steps{1};
  for (std::int64_t part = 1; part <= parts; ++part) {
    if (longest * part / parts > steps.back()) steps.push_back(longest * part / parts);
  }
  std::vector<Row> rows{{"loss at step"}};
  for (const std::int64_t step : steps) rows.front().push_back(std::to_string(step));
  for (const TrainingHistory& history : result.histories) {
    Row& row = rows.emplace_back(Row{history.recipe.scheme.name});
    for (const std::int64_t step : steps) {
      row.push_back(step <= std::ssize(history.losses) ? significant(history.losses[step - 1], 3)
                                                       : "-");
    }
  }
  return table_text(rows, "lr");
}

/// Names only those links of the paper's chain of failure that this run shows. Each limit
/// is far from a healthy run's figure, and only chooses the words: the loss alone diagnoses.
std::string signs_of_failure(const TrainingHistory& history, const Model& model) {
  if (history.snapshots.empty()) return {};
  const Snapshot& first = history.snapshots.front();
  const Snapshot& last = history.snapshots.back();
  std::vector<std::string> signs;
  if (first.update > 0.5) {
    signs.push_back(fmt::format("the first step moved the output by {} of its size",
                                significant(first.update, 2)));
  }
  if (const double growth = largest(last.norm_inputs) / largest(first.norm_inputs); growth > 2) {
    signs.push_back(fmt::format("the largest norm input grew {} times", significant(growth, 2)));
  }
  if (const double ratio = lowest_over_highest(history, last, model); ratio < 0.01) {
    signs.push_back(fmt::format("the gradient at the {}'s bottom ended at {} of that at its top",
                                name_of(model.sides().back()), significant(ratio, 2)));
  }
  if (signs.empty()) {
    return " Its update, norm inputs and gradients show no instability: try more --steps or "
           "another --lr.";
  }
  return " Evidence: " + join(signs, "; ") + '.';
}

std::string diagnosis_text(const TrainingHistory& history, const TrainingSettings& settings,
                           const Yardstick& yardstick) {
  const std::string& name = history.recipe.scheme.name;
  if (!history.diagnosis) {
    return fmt::format("{} was interrupted after {}, and has no diagnosis.", name,
                       counted(std::ssize(history.losses), "step"));
  }
  if (history.diverged_at) {
    return fmt::format("{} diverged: the loss was not finite at step {}.", name,
                       *history.diverged_at);
  }
  // Where there is nothing to learn, chance may be 0.
  const std::string loss =
      yardstick.is_learnable
          ? fmt::format("the final loss is {}% of chance.",
                        significant(100 * history.final_loss() / yardstick.chance, 2))
          : fmt::format("the final loss is {}.", significant(history.final_loss(), 3));
  const Diagnosis diagnosis = *history.diagnosis;
  if (diagnosis == Diagnosis::learned) return fmt::format("{} learned: {}", name, loss);
  if (diagnosis != Diagnosis::learning) {
    return fmt::format("{} {}: {}{}", name, name_of(diagnosis), loss,
                       signs_of_failure(history, settings.simulation.model));
  }
  if (!yardstick.is_learnable)
    return fmt::format("{} cannot be judged on this file: {}", name, loss);
  if (can_show_stall(settings, yardstick))
    return fmt::format("{} is still learning: {} More --steps would show how it ends.", name, loss);
  return fmt::format(
      "{}: {} It takes {} steps at the full learning rate to tell a slow start from a stall: "
      "raise --steps.",
      name, loss, least_steps_to_stall);
}

}  // namespace

std::string training_text(const TrainingResult& result) {
  const TrainingSettings& settings = result.settings;
  const Simulation& simulation = settings.simulation;
  const Yardstick yardstick = yardstick_of(result.text);
  std::string text;
  for (const TrainingHistory& history : result.histories)
    text += wrapped(diagnosis_text(history, settings, yardstick), 2);
  text += fmt::format(
      "\n{}; seed {}, {}\n{}\n{}\n{}\n{}\n"
      "From the first step to the last recorded one; the loss at chance is {:.2f}:\n\n{}",
      title_of(simulation.model), simulation.seed, backend_text(result.backend, result.precision),
      shape_text(simulation), particulars_text(simulation),
      wrapped(fmt::format("Learning to {}: {}, lr {:g}", task_text(settings),
                          schedule_text(settings), settings.learning_rate)),
      loss_table(result), yardstick.chance, summary_table(result));
  std::string remarks;
  if (result.text) remarks += wrapped(text_remarks(settings, result.text));
  if (simulation.narrowed_from) remarks += wrapped(narrowing_text(simulation));
  if (result.partial) remarks += "Partial: the run was interrupted.\n";
  return remarks.empty() ? text : text + "\n" + remarks;
}

}  // namespace deepnorm
