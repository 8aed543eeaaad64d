#include <fmt/format.h>

#include "cli/model_flags.hpp"
#include "cli/sim/commands.hpp"
#include "cli/sim/progress.hpp"
#include "cli/sim/result_output.hpp"
#include "cli/sim/simulation_flags.hpp"
#include "deepnorm/error.hpp"
#include "formats/numbers.hpp"
#include "theory/text.hpp"

namespace deepnorm {
namespace {

const char* default_compare(bool is_verification) {
  return is_verification ? "postln,preln" : "none";
}

std::vector<FlagGroup> probe_flags(bool is_verification) {
  return simulation_flags(
      {}, default_compare(is_verification),
      {{"--depths", "L,L,...",
        fmt::format("The deeper stack's layers at each point. Default: {}.",
                    is_verification ? "five from 6 to the model's depth or 96" : "the model's")},
       {"--lr", "X", "Take a real step of this size. Default: the exact limit as it goes to 0."},
       {"--trials", "N", "Random models at each point. Default: 8."},
       {"--shard", "I/N", "Run share I of N, from 1, and print its JSON for merge."}});
}

std::optional<Shard> read_shard(const Arguments& arguments) {
  const std::optional<std::string> text = arguments.text("--shard");
  if (!text) return std::nullopt;
  for (const char* flag : {"--csv", "--html", "--svg"}) {
    if (!arguments.has(flag)) continue;
    throw InputError(fmt::format("a shard gives JSON only. Give {} to merge instead.", flag));
  }
  const std::vector<std::string_view> parts = split(*text, '/');
  const std::uint64_t index = parse_unsigned(parts.front()).value_or(0);
  const std::uint64_t count = parse_unsigned(parts.back()).value_or(0);
  if (parts.size() != 2 || index < 1 || index > count || count > max_trials) {
    throw InputError(
        fmt::format("--shard is {}. Give i/n, as in 2/8, with i from 1 to n and n up to {}.",
                    in_quotes(*text), max_trials));
  }
  return Shard{static_cast<std::int64_t>(index), static_cast<std::int64_t>(count)};
}

Exit run_probe_command(const Arguments& arguments, bool is_verification) {
  check_result_flags(arguments);
  std::vector<std::int64_t> depths = arguments.wholes("--depths", 1, max_layers);
  const auto deepest = std::max_element(depths.begin(), depths.end());
  const Model model =
      read_model(arguments, depths.empty() ? std::nullopt : std::optional(*deepest));
  if (is_verification && !depths.empty()) depths.push_back(model.depth());
  const ProbeSettings settings{
      .simulation = read_simulation(arguments, {.model = model}, default_compare(is_verification)),
      .depths = depths,
      .learning_rate = arguments.positive("--lr"),
      .trials = arguments.whole("--trials", 1, max_trials).value_or(ProbeSettings{}.trials)};
  const Execution execution = read_execution(arguments);
  const std::optional<Shard> shard = read_shard(arguments);
  const auto run = [&] {
    ProgressDisplay display;
    return (is_verification ? verify : measure)(settings, execution, display.callback(), shard);
  };
  return deliver(arguments, run());
}

}  // namespace

Command measure_command() {
  return {
      .name = "measure",
      .summary = "Measure how far one optimizer step moves the output, at given depths.",
      .examples = {"deepnorm-sim measure --arch encdec -N 100 -M 100",
                   "deepnorm-sim measure --arch decoder --depths 6,25,100 --compare postln --csv",
                   "deepnorm-sim measure --arch encoder -N 24 --alpha 2.6 --beta 0.27 --lr 0.01"},
      .groups = probe_flags(false),
      .run = [](const Arguments& arguments) { return run_probe_command(arguments, false); }};
}

Command verify_command() {
  return {.name = "verify",
          .summary = "Measure over a ladder of depths, and judge whether the update is bounded.",
          .examples = {"deepnorm-sim verify --arch encdec -N 100 -M 100",
                       "deepnorm-sim verify --arch decoder -M 100 --optimizer adam --train all "
                       "--base-layers 6",
                       "deepnorm-sim verify --arch encoder -N 48 --html report.html"},
          .groups = probe_flags(true),
          .run = [](const Arguments& arguments) { return run_probe_command(arguments, true); }};
}

}  // namespace deepnorm
