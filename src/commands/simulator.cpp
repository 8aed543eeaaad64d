#include <fmt/format.h>

#include "commands/command.hpp"
#include "deepnorm/error.hpp"
#include "formats/files.hpp"
#include "report/simulator/figure.hpp"
#include "report/simulator/reports.hpp"
#include "runtime/duration.hpp"
#include "runtime/engine.hpp"
#include "support/numbers.hpp"

namespace deepnorm {
namespace {

/// Must come after every setting that names a file to read.
Setting output_file(const Flag& flag, std::optional<std::string>& path, OutputKind kind,
                    bool also_prints = true) {
  return {{flag}, [name = flag.name, &path, kind, also_prints](Arguments& arguments) {
            path = arguments.text(name);
            if (path) arguments.will_write(*path, kind, also_prints);
          }};
}

/// The forms of a result of the probe or of training.
struct Outputs {
  std::optional<std::string> html{};
  std::optional<std::string> svg{};

  Table table() {
    const Setting csv{{{"--csv", "", "Print one row for each point, step or run."}},
                      [](Arguments& arguments) { arguments.forbid_together("--json", "--csv"); }};
    return section(
        "Output",
        {json_flag(), csv,
         output_file({"--html", "FILE", "Also write a self-contained page, with plots."}, html,
                     OutputKind::page),
         output_file({"--svg", "FILE", "Also write the main plot."}, svg, OutputKind::picture)});
  }

  Report deliver(Arguments& arguments, Report made) const {
    try {
      if (html) write_file(*html, html_page({made.json}));
      if (svg) write_file(*svg, svg_plot(made.json));
    } catch (const InputError& error) {
      arguments.say("error", error.what());
      made.status = Status::bad_input;
    }
    return made;
  }
};

/// The note on a long run waits for its first progress, since it may yet be refused for its memory.
Progress begin_run(Arguments& arguments, double seconds, const Simulation& s,
                   const char* otherwise) {
  Progress progress = arguments.begin_run();
  if (seconds <= 60) return progress;
  const std::string note = fmt::format("this will take roughly {}. {}", duration_text(seconds),
                                       s.shape.narrowed() != s.shape && !arguments.has("--narrow")
                                           ? "--narrow runs the same block at a small width."
                                           : otherwise);
  return [&arguments, progress, note](double share) {
    arguments.say("note", note);
    arguments.send_messages();
    return !progress || progress(share);
  };
}

Shard parse_shard(std::string_view text, const std::string& flag) {
  const std::vector<std::string_view> parts = split(text, '/');
  if (parts.size() != 2)
    throw InputError(flag + " is " + in_quotes(text) + ". Give i/n, as in 2/8.");
  const auto number = whole("", 0, max_trials).parse;
  return {number(parts[0], flag), number(parts[1], flag)};
}

Table shard_settings(std::optional<Shard>& shard) {
  Setting flag = option("--shard", shard, Kind<Shard>{"I/N", parse_shard},
                        "Run share I of N, from 1, and print its JSON for merge.");
  flag.read = [&shard, read = flag.read](Arguments& arguments) {
    read(arguments);
    for (const char* other : {"--csv", "--html", "--svg"}) {
      if (!shard || !arguments.has(other)) continue;
      throw InputError(fmt::format("a shard gives JSON only. Give {} to merge instead.", other));
    }
  };
  return section("Machine", {flag});
}

double share_of(const std::optional<Shard>& shard) {
  return 1 / static_cast<double>(std::max<std::int64_t>(1, shard.value_or(Shard{}).count));
}

struct ProbeHandler {
  bool is_verification;
  ProbeSettings settings{};
  Execution execution{};
  std::optional<Shard> shard{};
  Outputs outputs{};

  Table table() {
    Table all = probe_settings(settings, execution, is_verification) + shard_settings(shard) +
                outputs.table();
    if (!is_verification) return all;
    const std::vector<std::string> fixed{"--alpha",        "--beta",          "--encoder-alpha",
                                         "--encoder-beta", "--decoder-alpha", "--decoder-beta"};
    Setting refused;  // By verify(), which says why.
    for (const std::string& name : fixed) refused.flags.push_back({name, "X"});
    return all.without(fixed) + Table{{refused}};
  }

  Report run(Arguments& arguments) {
    const Simulation& s = settings.simulation;
    if (is_verification && !settings.depths.empty() && settings.widths.empty())
      settings.depths.push_back(s.model.depth());
    warn_about(arguments, s.model, s.recipes.front());
    const Progress progress = begin_run(
        arguments, estimated_seconds(settings, is_verification, execution) * share_of(shard), s,
        "Fewer --trials, or lower --depths, are quicker.");
    const auto probe = is_verification ? verify : measure;
    const ProbeResult result = probe(settings, execution, progress, shard);
    return outputs.deliver(arguments, report(result));
  }
};

struct MergeHandler : Outputs {
  Report run(Arguments& arguments) const {
    return deliver(arguments, merge_report(arguments.files()));
  }
};

struct JudgeHandler : Outputs {
  Report run(Arguments& arguments) const {
    return deliver(arguments,
                   outside_report(read_outside_rates(arguments.document(), true), "judge", "file"));
  }
};

struct TrainHandler {
  TrainingSettings settings{Model{}};
  Execution execution{};
  bool strict = false;
  Outputs outputs{};

  Table table() {
    return training_settings(settings, execution) +
           section("Output", {option("--strict", strict, on_or_off(),
                                     "Exit 1 if the run of --scheme stalls or diverges, and 3 if "
                                     "it is still learning.")}) +
           outputs.table();
  }

  Report run(Arguments& arguments) const {
    warn_about(arguments, settings.simulation.model, settings.simulation.recipes.front());
    const Progress progress = begin_run(arguments, estimated_seconds(settings, execution),
                                        settings.simulation, "Fewer --steps are quicker.");
    const TrainingResult result = train(settings, execution, progress);
    Report made = report(result);
    const EnumMap<Diagnosis, Status, 4> statuses{
        {Status::done, Status::inconclusive, Status::failed, Status::failed}};
    if (strict && !result.partial)
      made.status = statuses[result.histories.front().diagnosis.value()];
    return outputs.deliver(arguments, made);
  }
};

struct SweepHandler {
  SweepSettings settings{TrainingSettings{Model{}}};
  Execution execution{};
  std::optional<Shard> shard{};
  Outputs outputs{};

  Table table() {
    return sweep_settings(settings, execution) + shard_settings(shard) + outputs.table();
  }

  Report run(Arguments& arguments) const {
    const Simulation& s = settings.training.simulation;
    warn_about(arguments, s.model, s.recipes.front());
    const Progress progress =
        begin_run(arguments, estimated_seconds(settings, execution) * share_of(shard), s,
                  "Fewer --trials or --lrs, or lower --depths, are quicker.");
    const SweepResult result = sweep(settings, execution, progress, shard);
    return outputs.deliver(arguments, report(result));
  }
};

struct VectorHandler {
  Simulation s{.model = {}, .shape = {.width = 16, .ffn = 32}, .batch = 2, .sequence_length = 5};
  std::optional<std::string> path{};

  Table table() {
    return model_settings(s.model) + recipe_settings(s.recipes.front(), s.model, Rates::ignored) +
           shape_settings(s, Size::small) + batch_settings(s) +
           section("Output",
                   {output_file({"--output", "FILE", "The .safetensors file to write.", "-o"}, path,
                                OutputKind::vector),
                    json_flag()});
  }

  Report run(Arguments& arguments) const {
    if (!path) throw InputError("no output is named. Add -o vector.safetensors.");
    const KnownAnswer answer = known_answer(s);
    Draft draft = vector_report(*path, s, answer);
    write_file(*path, safetensors_bytes(answer.tensors, draft.json));
    if (answer.missing_alpha_error && *answer.missing_alpha_error < 2 * answer.tolerance) {
      arguments.say("warning",
                    "alpha left off a single sublayer may stay within the tolerance. Test fewer "
                    "layers too, with the real depth's --alpha.");
    }
    draft.json["file"] = *path;
    return finish(arguments, draft);
  }
};

struct ReportHandler {
  std::optional<std::string> page{};
  std::optional<std::string> picture{};

  Table table() {
    return section(
        "Output",
        {output_file({"--output", "FILE", "The HTML page to write.", "-o"}, page, OutputKind::page,
                     false),
         output_file({"--svg", "FILE", "The main plot of one result, or of several sweeps."},
                     picture, OutputKind::picture, false)});
  }

  Report run(const Arguments& arguments) const {
    if (!page && !picture)
      throw InputError("no output is named. Add -o report.html, or --svg FILE.");
    std::vector<Figure> figures;
    for (const std::string& path : arguments.files())
      figures.push_back(figure_of(read_json_file(path, max_result_bytes)));
    const std::string drawing = picture ? main_svg(figures) : "";
    if (page) write_file(*page, page_html(figures));
    if (picture) write_file(*picture, drawing);
    return {};
  }
};

struct BackendsHandler {
  static Table table() { return section("Output", {json_flag()}); }
  static Report run(const Arguments& /*arguments*/) {
    return backends_report(backend_statuses(), choose_engine({}).used).finish();
  }
};

struct SelfTestHandler {
  Execution execution{};
  std::optional<std::int64_t> layers{};
  std::optional<std::int64_t> trials{};

  Table table() {
    return execution_settings(execution).without({"--precision"}) +
           section("Probe", {option("--layers", layers, layer_count(),
                                    "Of each stack. Default: 24, or 100 on cuda."),
                             option("--trials", trials, whole("N", 1, max_trials),
                                    "Default: 8, or 256 on cuda.")}) +
           section("Output", {json_flag()});
  }

  [[nodiscard]] Report run(const Arguments& /*arguments*/) const {
    return selftest_report(self_test(execution, layers, trials)).finish();
  }
};

}  // namespace

std::vector<Command> simulator_commands() {
  return {
      with_handler(
          ProbeHandler{false},
          {"measure",
           "Measure how far one optimizer step moves the output, at given depths.",
           {"deepnorm-sim measure --arch encdec -N 100 -M 100",
            "deepnorm-sim measure --arch decoder --depths 6,25,100 --compare postln --csv",
            "deepnorm-sim measure --arch encoder -N 24 --alpha 2.6 --beta 0.27 --lr 0.01"}}),
      with_handler(
          ProbeHandler{true},
          {"verify",
           "Measure over a ladder of depths or widths, and judge whether the update grows.",
           {"deepnorm-sim verify --arch encdec -N 100 -M 100",
            "deepnorm-sim verify --arch decoder -M 100 --optimizer adam --train all "
            "--base-layers 6",
            "deepnorm-sim verify --arch encoder -N 48 --html report.html"}}),
      with_handler(MergeHandler{},
                   {"merge",
                    "Join the JSON of shards into what the whole run would have printed.",
                    {"deepnorm-sim merge shard-*.json",
                     "deepnorm-sim merge shard-*.json --json --html report.html"},
                    "Every shard of one run, from measure, verify or sweep with --shard."}),
      with_handler(JudgeHandler{},
                   {"judge",
                    "Give verify's verdict to updates that you measured in any framework.",
                    {"deepnorm-sim judge rates.json --svg ladder.svg"},
                    R"(One JSON file: {"points": [{"layers": 6, "trials": [0.091, 0.088], )"
                    R"("token_similarity": 0.1}, ...]}. A trial is rms(output change) / lr.)"}),
      with_handler(
          TrainHandler{},
          {"train",
           "Train the stacks on your text or a toy task, and say whether they learn or stall.",
           {"deepnorm-sim train --arch encdec -N 18 -M 18 --compare postln",
            "deepnorm-sim train --arch encdec -N 500 -M 500 --base-layers 18",
            "deepnorm-sim train --arch decoder -M 24 --text book.txt --lr 1e-3",
            "deepnorm-sim train --arch decoder -M 12 --scheme postln --warmup 100"}}),
      with_handler(
          SweepHandler{},
          {"sweep",
           "Train over a grid of learning rates and depths, to find the best and the highest.",
           {"deepnorm-sim sweep --arch encoder --depths 4,16 --base-layers 4 --svg sweep.svg",
            "deepnorm-sim sweep --arch decoder -M 12 --text book.txt --lrs 3e-4,1e-3,3e-3 "
            "--compare preln"}}),
      with_handler(VectorHandler{},
                   {"vector",
                    "Write weights, inputs and the right output, to test your own forward pass.",
                    {"deepnorm-sim vector --arch encoder -N 100 -o vector.safetensors"}}),
      with_handler(
          ReportHandler{},
          {"report",
           "Draw saved JSON results as one self-contained page.",
           {"deepnorm-sim report verify.json train.json -o report.html",
            "deepnorm-sim report verify.json --svg ladder.svg"},
           "Results saved with --json from measure, verify, merge, judge, train or sweep."}),
      with_handler(BackendsHandler{},
                   {"backends",
                    "List the back ends: which were built, which can run here, and why not.",
                    {"deepnorm-sim backends"}}),
      with_handler(SelfTestHandler{},
                   {"selftest",
                    "Check every kernel of a back end against the reference, and time a probe.",
                    {"deepnorm-sim selftest", "deepnorm-sim selftest --backend cuda"}})};
}

Report run(std::string_view command, const Request& request, const Listener& listener) {
  std::vector<Command> all = calculator_commands();
  for (const Command& more : simulator_commands()) all.push_back(more);
  Spellings names;
  for (const Command& each : all) names.emplace_back(each.name);
  return run(all[find_spelling(names, command, "the command")], request, listener);
}

}  // namespace deepnorm
