#include "deepnorm/probe.hpp"

#include <algorithm>
#include <array>

#include "experiment/ladder.hpp"
#include "experiment/narrow.hpp"
#include "experiment/simulation.hpp"
#include "experiment/step_probe.hpp"
#include "experiment/verdict.hpp"
#include "runtime/budget.hpp"
#include "runtime/workers.hpp"

namespace deepnorm {
namespace {

/// In the result, and in its JSON.
constexpr double bytes_for_each_trial = 240;

/// This shard's trials of one point, and how they are run.
struct PointPlan {
  const Recipe* recipe = nullptr;
  Point* point = nullptr;
  std::int64_t first_trial = 0;
  std::int64_t trials = 0;
  Tape tape = Tape::slots;
  /// The arena for one trial, and how many trials share a job.
  double elements = 0;
  std::int64_t batch = 1;
};

struct ProbeJob {
  const PointPlan* plan;
  std::int64_t first_trial;
  std::int64_t trials;
};

/// A trial's weights and its probe, in one arena.
struct TrialLayout {
  TrialLayout(Arena& arena, const Network& network, StepSettings step, Tape tape,
              const Engine& engine, const RandomStream& stream = {}) {
    // Keeping pays only for blocks that can be fetched ahead into a core's cache. Where the tape is
    // recomputed, a block's weights serve several passes, so one of moderate size is held whole.
    constexpr Index small_block = 32 * 1024;
    constexpr Index moderate_block = 4 * 1024 * 1024;
    const Index block = Network::Layout(network, &Graph::parameter_size).largest();
    const bool has_tape = tape == Tape::everything;
    if (engine.used.kind == BackendKind::simd && block > small_block && !step.learning_rate &&
        rule_of(step.optimizer).is_elementwise)
      step.tile_threads = std::min(engine.used.threads, Tiles::most_threads);
    if (step.tile_threads > 0 && (has_tape || block > moderate_block)) {
      weights = std::make_unique<TiledWeights>(arena, network, stream, step.tile_threads);
    } else {
      weights =
          std::make_unique<DrawnWeights>(arena, network, stream, has_tape && block <= small_block);
    }
    probe.emplace(arena, network, step, tape);
  }

  std::unique_ptr<Weights> weights;
  std::optional<StepProbe> probe;
};

double arena_size(const Network& network, const StepSettings& step, Tape tape,
                  const Engine& engine) {
  Arena counter;
  const TrialLayout layout(counter, network, step, tape, engine);
  return counter.size();
}

Need need_of(const ProbeResult& result, const StepSettings& step) {
  Need need{result.settings.simulation, [step](const Simulation& s, const Engine& engine) {
              double most = 0;
              for (const Recipe& recipe : s.recipes) {
                const Network network = network_of(s, s.model, recipe);
                most = std::max(most, arena_size(network, step, Tape::slots, engine) +
                                          beside_arena(network, engine));
              }
              return most;
            }};
  const Point& largest = result.series.front().points.back();
  need.simulation = at_size(need.simulation, largest.model, largest.width);
  std::int64_t widest = 0;
  for (const Point& point : result.series.front().points)
    widest = std::max(widest, point.measured_widths.back());
  need.simulation.shape = need.simulation.shape.narrowed(widest);
  const std::size_t points = result.series.size() * result.settings.depths.size();
  need.result_bytes = bytes_for_each_trial * static_cast<double>(points * result.settings.trials);
  need.result_flag = "--trials";
  return need;
}

class ProbeSchedule {
 public:
  ProbeSchedule(ProbeResult& result, const Execution& execution)
      : result_(result),
        simulation_(result.settings.simulation),
        step_{simulation_.optimizer, simulation_.trained, result.settings.learning_rate},
        shards_(result.shard.value_or(Shard{}).count),
        need_(need_of(result, step_)),
        budget_(execution, need_) {
    result.backend = engine_.used;
  }

  bool run(const Progress& progress) {
    plan_points();
    const WorkerPlan workers = plan_memory();
    std::vector<ProbeJob> jobs;
    for (const PointPlan& plan : plans_) {
      for (std::int64_t done = 0; done < plan.trials; done += plan.batch) {
        jobs.push_back(
            {&plan, plan.first_trial + done * shards_, std::min(plan.batch, plan.trials - done)});
      }
      for (const std::int64_t width : plan.point->measured_widths)
        total_work_ +=
            static_cast<double>(plan.trials) * work_of(plan.point->model, width) * cost(plan);
    }
    return run_jobs(
        engine_, workers, jobs.size(),
        [&](std::size_t job, const Worker& worker) { run_job(jobs[job], worker); }, progress);
  }

 private:
  /// Recomputing takes about half as long again.
  static double cost(const PointPlan& plan) { return plan.tape == Tape::slots ? 1.5 : 1; }

  [[nodiscard]] Network network_for(const PointPlan& plan, std::int64_t width) const {
    return measured_network(simulation_, *plan.point, *plan.recipe, width);
  }

  /// Of a trial, at whichever of its widths needs the most.
  [[nodiscard]] double arena_for(const PointPlan& plan, Tape tape) const {
    double most = 0;
    for (const std::int64_t width : plan.point->measured_widths)
      most = std::max(most, arena_size(network_for(plan, width), step_, tape, engine_));
    return most;
  }

  /// Shallow points come first, so a run that is stopped has some that are complete.
  void plan_points() {
    for (std::size_t point = 0; point < result_.settings.depths.size(); ++point) {
      for (std::size_t series = 0; series < result_.series.size(); ++series) {
        const std::vector<std::int64_t> own =
            trials_of_shard(result_, series, point, result_.shard.value_or(Shard{}));
        if (own.empty()) continue;
        plans_.push_back({.recipe = &result_.series[series].recipe,
                          .point = &result_.series[series].points[point],
                          .first_trial = own.front(),
                          .trials = std::ssize(own)});
      }
    }
  }

  /// As many trials at once as there are threads, if they fit; each keeps its tape if that fits.
  WorkerPlan plan_memory() {
    std::size_t trials = 0;
    for (const PointPlan& plan : plans_) trials += plan.trials;
    WorkerPlan workers{.count = budget_.workers(trials, need_.job(need_.simulation, engine_))};
    for (PointPlan& plan : plans_) {
      const Network widest = network_for(plan, plan.point->measured_widths.back());
      const auto trials_that_fit = [&](Tape tape) {
        return budget_.share(workers.count) /
               (arena_for(plan, tape) + beside_arena(widest, engine_));
      };
      const double wanted = engine_.batch_of(plan.trials);
      plan.tape = trials_that_fit(Tape::everything) >= wanted ? Tape::everything : Tape::slots;
      plan.elements = arena_for(plan, plan.tape);
      plan.batch = static_cast<std::int64_t>(std::clamp(trials_that_fit(plan.tape), 1.0, wanted));
      workers.elements =
          std::max(workers.elements, plan.elements * static_cast<double>(plan.batch));
    }
    return workers;
  }

  void run_job(const ProbeJob& job, const Worker& worker) const {
    Point& point = *job.plan->point;
    std::vector<std::vector<Trial>> measured(job.trials);
    std::vector<std::vector<double>> incoherent;
    for (const std::int64_t width : point.measured_widths) {
      auto own = measured.begin();
      for (const Trial& trial : run_at(width, job, worker, incoherent)) (own++)->push_back(trial);
    }
    for (std::int64_t i = 0; i < job.trials; ++i) {
      if (!incoherent.empty())
        restore_head_size(simulation_, point, measured[i], incoherent[0][i], incoherent[1][i]);
      point.trials[job.first_trial + i * shards_] = estimate(point, measured[i]);
    }
  }

  /// Adds the trials' incoherent rates to `incoherent`, if this width needs them.
  [[nodiscard]] std::vector<Trial> run_at(std::int64_t width, const ProbeJob& job,
                                          const Worker& worker,
                                          std::vector<std::vector<double>>& incoherent) const {
    const PointPlan& plan = *job.plan;
    const Network network = network_for(plan, width);
    StepSettings step = step_;
    step.width_ratio = static_cast<double>(plan.point->width) / static_cast<double>(width);
    const RandomStream stream{point_key(simulation_.seed, plan.point->model),
                              static_cast<std::uint32_t>(job.first_trial),
                              static_cast<std::uint32_t>(shards_)};
    Arena arena(worker.memory, static_cast<Index>(plan.elements), job.trials);
    TrialLayout layout(arena, network, step, plan.tape, engine_, stream);
    StepProbe& probe = layout.probe.value();
    probe.draw_task(worker.backend, stream);
    // The three passes take about these parts of the time.
    constexpr std::array<double, StepProbe::visits> pass_share{0.22, 0.31, 0.47};
    const double block_share =
        static_cast<double>(job.trials * width * width) * cost(plan) / total_work_;
    Index visits = 0;
    std::vector<Trial> trials = probe.run(worker.backend, *layout.weights, [&](const Frame&) {
      worker.advance(block_share * pass_share[visits++ / network.blocks()]);
    });
    const auto poll = [&](const Frame&) { worker.advance(0); };
    if (measures_head_size(simulation_, *plan.point, width))
      incoherent.push_back(probe.incoherent_rates(worker.backend, *layout.weights, poll));
    const std::int64_t first_without = trials_with_kinds(result_.settings);
    if (job.first_trial >= first_without || width != width_of_kinds(*plan.point)) return trials;
    probe.add_reaches(worker.backend, *layout.weights, poll, trials);
    for (std::int64_t i = 0; i < job.trials; ++i) {
      if (job.first_trial + i * shards_ >= first_without) trials[i].reach = Trial{}.reach;
    }
    return trials;
  }

  ProbeResult& result_;
  const Simulation& simulation_;
  StepSettings step_;
  std::int64_t shards_;
  Need need_;
  Budget budget_;
  const Engine& engine_ = budget_.engine();
  std::vector<PointPlan> plans_;
  double total_work_ = 0;
};

ProbeResult run_probe(ProbeResult result, const Execution& execution, const Progress& progress,
                      std::optional<Shard> shard) {
  require_shard(shard);
  result.precision = execution.precision;
  result.shard = shard;
  result.partial = !ProbeSchedule(result, execution).run(progress);
  judge_all(result);
  return result;
}

}  // namespace

ProbeResult measure(const ProbeSettings& settings, const Execution& execution,
                    const Progress& progress, std::optional<Shard> shard) {
  return run_probe(plan_probe(settings, false), execution, progress, shard);
}

ProbeResult verify(const ProbeSettings& settings, const Execution& execution,
                   const Progress& progress, std::optional<Shard> shard) {
  return run_probe(plan_probe(settings, true), execution, progress, shard);
}

}  // namespace deepnorm
