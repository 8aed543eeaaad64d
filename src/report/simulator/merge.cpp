#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "deepnorm/error.hpp"
#include "experiment/ladder.hpp"
#include "experiment/sweep_grid.hpp"
#include "experiment/verdict.hpp"
#include "formats/files.hpp"
#include "report/simulator/reports.hpp"
#include "settings/settings.hpp"
#include "support/lists.hpp"

namespace deepnorm {
namespace {

std::string brief(const Json& value) {
  const std::string text = json_text(value);
  constexpr std::size_t longest = 60;
  return printable(text.size() > longest ? text.substr(0, longest) + "..." : text);
}

/// One shard's file.
struct SavedShard {
  std::string name;
  JsonField document;
  std::string command;
  Shard shard{};

  /// A list that must have `count` entries.
  [[nodiscard]] std::vector<JsonField> items(const JsonField& field, std::size_t count) const {
    std::vector<JsonField> all = field.items();
    if (all.size() == count) return all;
    throw InputError(fmt::format("{} has {} entries, not {}. Run it again, with --shard {}/{}.",
                                 field.place(), all.size(), count, shard.index, shard.count));
  }
};

JsonField read_shard_file(const std::string& path) {
  try {
    return read_json_file(path, max_result_bytes);
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}\nIf it is a shard, run that shard again.", error.what()));
  }
}

SavedShard open_shard(const std::string& path) {
  const JsonField root = read_shard_file(path);
  SavedShard saved{in_quotes(path), root, saved_command(root)};
  const std::optional<JsonField> share = root.optional("shard");
  if (!share || saved.command == "train") {
    throw InputError(
        saved.name +
        " is a whole result, not a shard. Shards come from measure, verify or sweep with "
        "--shard i/n.");
  }
  saved.shard.count = (*share)["count"].whole(1, max_trials);
  saved.shard.index = (*share)["index"].whole(1, saved.shard.count);
  if (root["partial"].boolean()) {
    throw InputError(fmt::format("{} was cut short. Run it again, with --shard {}/{}.", saved.name,
                                 saved.shard.index, saved.shard.count));
  }
  return saved;
}

/// The run that a shard belongs to, with none of its trials yet.
ProbeResult planned_probe(const SavedShard& saved) {
  ProbeSettings settings;
  Execution execution;
  probe_settings(settings, execution, false).load(saved.document["settings"]);
  ProbeResult plan = plan_probe(settings, saved.command == "verify");
  plan.precision = execution.precision;
  return plan;
}

SweepResult planned_sweep(const SavedShard& saved) {
  SweepSettings settings{TrainingSettings{Model{}}};
  Execution execution;
  sweep_settings(settings, execution).load(saved.document["settings"]);
  SweepResult plan = plan_sweep(settings);
  plan.precision = execution.precision;
  plan.text = read_text_facts(saved.document);
  return plan;
}

/// What all shards of a run share, as we would write it.
Json identity_of(const ProbeResult& plan) { return probe_json(plan)["settings"]; }

/// Machines may keep one text under different paths.
Json identity_of(const SweepResult& plan) {
  Json identity = sweep_json(plan)["settings"];
  identity.erase("text_name_bytes");
  identity["text"] = plan.text ? Json(plan.text->fingerprint) : Json();
  return identity;
}

void add_point(SweepResult& whole, std::size_t series, std::size_t index, const JsonField& stored,
               const SavedShard& saved) {
  const std::int64_t trials = whole.settings.trials;
  SweepPoint& point = whole.series[series].points[index];
  std::vector<double> rates;
  for (const JsonField& rate : saved.items(stored["lrs"], point.outcomes.size() / trials))
    rates.push_back(rate.number());
  if (point.learning_rates.empty()) point.learning_rates = rates;
  if (rates != point.learning_rates) {
    throw InputError(stored["lrs"].place() +
                     " differs from the other shards', as it can between kinds of machine. Run "
                     "them again with --lrs.");
  }
  const std::vector<std::int64_t> own = trainings_of_shard(whole, series, index, saved.shard);
  auto place = own.begin();
  for (const JsonField& outcome : saved.items(stored["runs"], own.size())) {
    if (outcome["lr"].number() != rates[*place / trials] ||
        outcome["trial"].whole(0, max_trials) != *place % trials)
      outcome.refuse(fmt::format("trial {} at lr {:g} in this shard", *place % trials,
                                 rates[*place / trials]));
    point.outcomes[*place++] = SweepOutcome{outcome["final_loss"].number_or_nan(),
                                            outcome["diagnosis"].choice<Diagnosis>(),
                                            outcome["steps"].whole(1, max_steps)};
  }
}

void add_point(ProbeResult& whole, std::size_t series, std::size_t place, const JsonField& stored,
               const SavedShard& saved) {
  Point& point = whole.series[series].points[place];
  const std::vector<std::int64_t> own = trials_of_shard(whole, series, place, saved.shard);
  auto expected = own.begin();
  for (const JsonField& index : saved.items(stored["trial_indices"], own.size())) {
    if (index.whole(0, max_trials) != *expected)
      index.refuse(fmt::format("{} in this shard", *expected));
    point.trials[*expected++] = Trial{};
  }
  const auto read = [&](const JsonField& list, const std::function<double&(Trial&)>& field) {
    auto index = own.begin();
    for (const JsonField& value : saved.items(list, own.size()))
      field(point.trials[*index++].value()) = value.number_or_nan();
  };
  for (const JsonField& rate : stored["trials"].items()) {
    if (rate.number_or_nan() < 0) rate.refuse("0 or more");
  }
  read(stored["trials"], &Trial::rate);
  read(stored["trial_bound_ratios"], &Trial::bound_ratio);
  if (point.is_estimated()) read(stored["trial_width_corrections"], &Trial::width_correction);
  const auto reaches = stored.optional("trial_reaches");
  for (const Group group : every<Group>()) {
    if (reaches && reaches->has(name_of(group)))
      read((*reaches)[name_of(group)], [=](Trial& t) -> double& { return t.reach[group]; });
  }
  const auto similarities = stored.optional("trial_token_similarities");
  for (const Side side : point.model.sides()) {
    if (similarities)
      read((*similarities)[name_of(side)],
           [=](Trial& t) -> double& { return t.token_similarity[side]; });
  }
}

void require_all(const std::map<std::int64_t, std::string>& seen, std::int64_t count) {
  constexpr std::size_t most_named = 20;
  std::vector<std::string> missing;
  for (std::int64_t index = 1; index <= count && missing.size() < most_named; ++index) {
    if (!seen.contains(index)) missing.push_back(fmt::format("{}/{}", index, count));
  }
  if (missing.empty()) return;
  const std::int64_t absent = count - std::ssize(seen);
  throw InputError(fmt::format("{} missing: {}{}. Run each with --shard, and give every file.",
                               absent == 1 ? "a shard is" : fmt::format("{} shards are", absent),
                               join(missing, ", "), absent > std::ssize(missing) ? ", ..." : ""));
}

template <class Result>
Result merged(const SavedShard& first, const std::vector<std::string>& paths,
              Result (*planned)(const SavedShard&)) {
  const auto planned_for = [&](const SavedShard& saved) {
    Result plan = planned(saved);
    const JsonField backend = saved.document["backend"];
    plan.backend.kind = backend["name"].choice<BackendKind>();
    plan.backend.threads = static_cast<int>(backend["threads"].whole(1, max_threads));
    plan.backend.targets = texts_of(backend["targets"]);
    return plan;
  };
  Result whole = planned_for(first);
  const Json identity = identity_of(whole);
  std::map<std::int64_t, std::string> seen;
  for (const std::string& path : paths) {
    const SavedShard saved = &path == &paths.front() ? first : open_shard(path);
    const auto require_same = [&](const std::string& what, const Json& its, const Json& firsts) {
      if (its == firsts) return;
      throw InputError(
          fmt::format("{} is from another run than {}: its {} is {}, not {}.\nRun it again with "
                      "the same flags.",
                      saved.name, first.name, what, brief(its), brief(firsts)));
    };
    require_same("command", saved.command, first.command);
    const Result plan = planned_for(saved);
    const Json own = identity_of(plan);
    for (const auto& item : identity.items())
      require_same(item.key(), own.at(item.key()), item.value());
    require_same("number of shards", saved.shard.count, first.shard.count);
    if (const auto [earlier, is_new] = seen.emplace(saved.shard.index, saved.name); !is_new) {
      throw InputError(fmt::format("shard {}/{} is repeated, in {} and {}. Give it once.",
                                   saved.shard.index, saved.shard.count, earlier->second,
                                   saved.name));
    }
    const auto results = saved.items(saved.document["results"], whole.series.size());
    for (std::size_t series = 0; series < results.size(); ++series) {
      const auto points = saved.items(results[series]["points"], whole.settings.depths.size());
      for (std::size_t i = 0; i < points.size(); ++i) add_point(whole, series, i, points[i], saved);
    }
    std::vector<std::string>& targets = whole.backend.targets;
    targets.insert(targets.end(), plan.backend.targets.begin(), plan.backend.targets.end());
    sort_unique(targets);
    whole.backend.threads = std::max(whole.backend.threads, plan.backend.threads);
  }
  require_all(seen, first.shard.count);
  return whole;
}

}  // namespace

Report merge_report(const std::vector<std::string>& paths) {
  const SavedShard first = open_shard(paths.at(0));  // It may be a pipe, which can be read once.
  if (first.command == "sweep") return report(merged(first, paths, planned_sweep));
  ProbeResult whole = merged(first, paths, planned_probe);
  judge_all(whole);
  return report(whole);
}

}  // namespace deepnorm
