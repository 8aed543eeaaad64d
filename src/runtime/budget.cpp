#include "runtime/budget.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "deepnorm/error.hpp"
#include "formats/depths.hpp"
#include "support/numbers.hpp"
#include "support/text.hpp"

namespace deepnorm {
namespace {

/// The simulation with one size cut back to its default, by the flag of that size.
std::vector<std::pair<std::string, Simulation>> smaller_variants(const Simulation& s) {
  const Simulation usual{};
  std::vector<std::pair<std::string, Simulation>> all;
  const auto add = [&](const char* flag) -> Simulation& {
    return all.emplace_back(flag, s).second;
  };
  if (s.shape.width > usual.shape.width)
    add("--width (as --narrow does)").shape = s.shape.narrowed();
  if (s.shape.heads * s.shape.size_of_head() > 4 * s.shape.width)
    add("--head-size").shape.head_size = 2;
  if (s.shape.ffn > 4 * s.shape.width) add("--ffn").shape.ffn = 4 * s.shape.width;
  if (s.batch > usual.batch) add("--batch").batch = usual.batch;
  if (s.sequence_length > usual.sequence_length)
    add("--seq").sequence_length = usual.sequence_length;
  return all;
}

}  // namespace

double beside_arena(const Network& network, const Engine& engine) {
  const Dimensions& d = network.dimensions();
  const Index widest = std::max({d.shape.width, d.shape.ffn, d.shape.heads * d.shape.size_of_head(),
                                 d.sequence_length, Index{64}});
  const auto operand = static_cast<double>(std::max(network.largest_module(), widest * d.tokens()));
  // Memory is touched in whole huge pages.
  const double rounding = engine.batches_trials ? 0 : 2e6 / engine.element_bytes();
  const auto turns = static_cast<double>(
      d.shape.positions == Positions::rotary ? d.shape.size_of_head() * d.tokens() : 0);
  return engine.temporaries * operand + turns + 2 * static_cast<double>(network.blocks()) +
         rounding;
}

Budget::Budget(Execution execution, const Need& need) : engine_(choose_engine(execution)) {
  const double job = need.job(need.simulation, engine_);
  while (true) {
    elements_ = (engine_.memory - engine_.overhead - need.result_bytes) / engine_.element_bytes();
    if (job <= elements_) return;
    if (engine_.used.threads == 1) break;
    execution.threads = engine_.used.threads / 2;
    engine_ = choose_engine(execution);
  }
  const double bytes = engine_.overhead + need.result_bytes + job * engine_.element_bytes();
  throw InputError(
      fmt::format("this run of {} needs about {} of memory, and {} {}.\n{}{}.",
                  layers_text(need.simulation.model), bytes_text(bytes),
                  engine_.memory_is_chosen ? "--max-memory is" : "this process can spare",
                  bytes_text(engine_.memory), remedy(need),
                  bytes <= engine_.free ? ", or allow more with --max-memory" : ""));
}

std::string Budget::remedy(const Need& need) const {
  const auto fits = [&](const Simulation& s) { return need.job(s, engine_) <= elements_; };
  const double job_bytes = need.job(need.simulation, engine_) * engine_.element_bytes();
  if (engine_.memory < engine_.overhead)
    return "The program alone needs more: free some memory, or raise ulimit -v";
  if (need.result_bytes > job_bytes) {
    return fmt::format("The results take {} of that. Lower {}", bytes_text(need.result_bytes),
                       need.result_flag);
  }
  // A size is to blame if it alone makes the run too large.
  std::vector<std::string> enough;
  std::vector<std::string> large;
  for (const auto& [flag, smaller] : smaller_variants(need.simulation))
    (fits(smaller) ? enough : large).push_back(flag);
  const std::string flags = enough.empty() ? join(large, " and ") : join(enough, " or ");

  const Model& model = need.simulation.model;
  Simulation shallower = need.simulation;
  std::int64_t deepest = model.longest_cycle() - 1;
  for (std::int64_t too_deep = model.depth(); too_deep - deepest > 1;) {
    const std::int64_t middle = (deepest + too_deep) / 2;
    shallower.model = model.at_depth(middle);
    (fits(shallower) ? deepest : too_deep) = middle;
  }
  if (deepest < model.longest_cycle())
    return "Not even the least depth fits. Lower " + (flags.empty() ? "--width" : flags);
  return fmt::format("The greatest depth that fits is {}. Go no deeper{}",
                     layers_text(model.at_depth(deepest)),
                     flags.empty() ? "" : ", or lower " + flags);
}

int Budget::workers(std::size_t jobs, double least) const {
  return static_cast<int>(std::max(1.0, std::min({static_cast<double>(engine_.used.threads),
                                                  static_cast<double>(jobs), elements_ / least})));
}

}  // namespace deepnorm
