#include <fmt/format.h>

#include <algorithm>

#include "audit/judging.hpp"
#include "audit/mistakes.hpp"
#include "audit/name_rules.hpp"
#include "audit/other_tensors.hpp"
#include "deepnorm/audit.hpp"
#include "deepnorm/error.hpp"
#include "formats/safetensors.hpp"
#include "support/text.hpp"
#include "theory/coverage.hpp"
#include "theory/optimizers.hpp"

namespace deepnorm {
namespace {

/// The target's side for each stack of the file. A lone stack may be either.
std::vector<std::pair<Side, const StackLayout*>> match_stacks(const Layout& layout, bool is_excerpt,
                                                              WeightAudit& audit) {
  const Model& found = audit.found;
  const Model& model = audit.target->model;
  std::vector<std::pair<Side, const StackLayout*>> stacks;
  for (const Side own : found.sides()) {
    if (!model.stacks[own] && found.arch() == Arch::encdec) {
      throw InputError(
          "the weights hold an encoder and a decoder, but the model given has one stack. Use "
          "--arch encdec, or pick a stack with --prefix.");
    }
    const Side side = model.stacks[own] ? own : model.sides().front();
    stacks.emplace_back(side, &*layout.stacks[own]);
    const Pattern& pattern = found.stack(own).pattern;
    if (model.stack(side).pattern == pattern && pattern != paper_pattern(found.arch(), own)) {
      audit.notes.push_back(fmt::format(
          "By its matrices and norms, the {}'s pattern is {}. If it is not, give --pattern.",
          name_of(side), in_quotes(pattern_text(pattern))));
    }
    const Stack& stored = found.stack(own);
    const Stack& given = model.stack(side);
    if (given.layers == stored.layers ||
        (pattern != given.pattern && given.sublayers() == stored.sublayers()))
      continue;
    audit.doubts.push_back(
        fmt::format("The {} has {} in the file, and is judged as one of {}. Give every shard, or "
                    "the file's own depth.",
                    name_of(side), counted(stored.layers, "layer"), given.layers));
  }
  if (stacks.size() < model.sides().size()) {
    (is_excerpt ? audit.notes : audit.doubts)
        .push_back(fmt::format(
            "Only the {} is {}", name_of(stacks.front().first),
            is_excerpt
                ? "checked."
                : "in the file. Give every shard, or name it with --prefix to check it alone."));
  }
  return stacks;
}

/// The norms that the recipe gives a sublayer, without one inside its branch.
int norms_per_sublayer(const AuditTarget& target, Side side) {
  const NormSites sites = derive(target.model, target.recipe)[side].top().norm_sites;
  return (sites.input ? 1 : 0) + (sites.output ? 1 : 0) + (sites.sum ? 1 : 0);
}

/// A layer of one branch with the norms of two has lost the other, unless the user says not.
void look_for_lost_branch(const StackLayout& stack, Side side, WeightAudit& audit) {
  const AuditTarget& target = audit.target.value();
  const Pattern& pattern = target.model.stack(side).pattern;
  const bool has_one_branch = std::all_of(pattern.begin(), pattern.end(), [](const Layer& layer) {
    return layer.size() == 1 && layer[0].size() == 1;
  });
  if (!has_one_branch || target.pattern_is_given || pattern != stack.stack.pattern ||
      stack.may_hide_branch || stack.norms <= norms_per_sublayer(target, side)) {
    return;
  }
  audit.doubts.push_back(fmt::format(
      "The {}'s layers have one branch, but {} norms. Give every shard, or else --pattern.",
      name_of(side), stack.norms));
}

/// A converted model may keep such a name for its norm on the sum, so only a spare norm is sure.
void look_for_output_norms(const Layout& layout, const StackLayout& stack, Side side, bool strict,
                           WeightAudit& audit) {
  const AuditTarget& target = audit.target.value();
  if (target.recipe.scheme.norm_sites.output ||
      !scales_branch_weights(derive(target.model, target.recipe)[side])) {
    return;
  }
  WeightFinding finding{"output_norm", side,
                        "By their names, the layers have a norm on a branch's output, which "
                        "cancels beta.",
                        "Remove those norms, or use a scheme that has them, such as sandwich."};
  for (const auto& [tensor, name] : layout.others) {
    if (name.kind == TensorKind::norm_gain && name.stack == stack.prefix &&
        mentions(fold_name(tensor->name),
                 {"postfeedforward", "postffw", "postmlp", "postselfattn"})) {
      finding.tensors.push_back(tensor->name);
    }
  }
  if (finding.tensors.empty()) return;
  const bool is_spare =
      stack.norms * stack.stack.layers > stack.stack.sublayers() * norms_per_sublayer(target, side);
  if (is_spare && strict) return audit.findings.push_back(finding);
  audit.notes.push_back(finding.message + (is_spare ? " --strict fails this."
                                                    : " Make sure that it now sits on the sum."));
}

/// Whether the stack's β can be known although parts of the file are missing or unplaced.
bool has_stated_beta(const StackLayout& stack, Side side, const AuditTarget& target) {
  const Stack& given = target.model.stack(side);
  const bool has_depth = target.depth_is_given || given.layers != stack.stack.layers;
  const bool has_pattern =
      target.pattern_is_given || given.pattern != stack.stack.pattern ||
      (given.pattern == paper_pattern(target.model.arch(), side) && !stack.may_hide_branch);
  return target.recipe.beta[side] || (has_depth && has_pattern);
}

/// Where names cannot tell parallel branches from sequential ones, takes the reading that fits.
WeightAudit judged_either_way(const WeightAudit& audit, const Layout& all,
                              const PerSide<std::vector<Slice>>& stacks,
                              const AuditOptions& options) {
  WeightAudit best = judged(audit, stacks, options);
  if (audit.found.sides().size() > 1 || !audit.depth_is_sure) return best;
  const StackLayout& layout = *all.stacks[audit.found.sides().front()];
  const Side side = stacks[Side::encoder].empty() ? Side::decoder : Side::encoder;
  const bool has_norms_of_one_sublayer =
      layout.norms > 1 && layout.norms == norms_per_sublayer(*audit.target, side) &&
      layout.stack.pattern == paper_pattern(Arch::decoder, Side::decoder);
  if (!layout.may_be_parallel && !has_norms_of_one_sublayer) return best;
  Model parallel = audit.found;
  parallel.stacks[parallel.sides().front()]->pattern = parse_pattern("attn+ffn");
  WeightAudit other = audit;
  other.target = options.target ? options.target(parallel) : AuditTarget{parallel};
  if (other.target->model == audit.target->model) return best;
  other = judged(other, stacks, options);
  if (other.findings.size() < best.findings.size()) best = other;
  for (WeightFinding& finding : best.findings) {
    if (!finding.ratio || finding.cause == "query_key_scaled") continue;
    finding.fix =
        "Draw them again as deepnorm-calc plan says. Give it --config or --pattern, since beta "
        "depends on whether the branches run in parallel.";
  }
  best.notes.push_back(fmt::format(
      "The names do not show whether attention and feed-forward run in parallel, and beta depends "
      "on it. {} fits best: confirm it with --config or --pattern.",
      pattern_text(best.target->model.stack(side).pattern)));
  return best;
}

void judge_matrices(const Layout& layout, const AuditOptions& options, WeightAudit& audit,
                    const std::function<void(const StoredTensor&)>& before_reading) {
  audit.target = options.target ? options.target(audit.found) : AuditTarget{audit.found};
  bool is_whole = audit.doubts.empty();
  bool is_stated = true;
  PerSide<std::vector<Slice>> stacks;
  std::vector<std::string> names;
  for (const auto& [side, stack] : match_stacks(layout, !options.prefix.empty(), audit)) {
    const std::size_t doubts = audit.doubts.size();
    look_for_lost_branch(*stack, side, audit);
    is_whole = is_whole && audit.doubts.size() == doubts;
    look_for_output_norms(layout, *stack, side, options.strict, audit);
    is_stated = is_stated && has_stated_beta(*stack, side, *audit.target);
    stacks[side] = measure_slices(*stack, side, audit, before_reading);
    for (const PlacedMatrix& matrix : stack->matrices) names.push_back(matrix.tensor->name);
    audit.checked += std::ssize(stack->matrices);
  }
  audit.depth_is_sure = is_whole || is_stated;
  audit = judged_either_way(audit, layout, stacks, options);
  if (audit.depth_is_sure) return;
  audit.doubts.emplace_back(
      "Beta depends on the number of sublayers, so the gains are measured but not judged. To judge "
      "them as they are, give --config, or the depth and --pattern.");
  audit.unchecked.insert(audit.unchecked.end(), names.begin(), names.end());
}

}  // namespace

WeightAudit audit_weights(const std::vector<std::string>& paths, const AuditOptions& options) {
  Checkpoint checkpoint = open_checkpoint(paths);
  std::erase_if(checkpoint.tensors, [&](const StoredTensor& tensor) {
    return !tensor.name.starts_with(options.prefix);
  });
  if (checkpoint.tensors.empty() && !options.prefix.empty()) {
    throw InputError(fmt::format("no tensor's name begins with {}. Correct --prefix.",
                                 in_quotes(options.prefix)));
  }
  WeightAudit audit;
  std::vector<ParsedTensor> tensors = parse_tensor_names(checkpoint.tensors);
  audit.notes = apply_name_rules(options.names, tensors);
  const Layout layout = find_layout(std::move(tensors));
  audit.found = layout.model();
  audit.unplaced = layout.unplaced;
  audit.doubts = layout.doubts;
  audit.notes.insert(audit.notes.end(), layout.notes.begin(), layout.notes.end());
  if (checkpoint.missing_shards > 0) {
    audit.doubts.push_back(
        fmt::format("By the files' names, the model has {}. Give the index file.",
                    counted(checkpoint.missing_shards, "more shard")));
  }
  audit.depth_is_sure = !audit.found.sides().empty();
  double total = 1;
  for (const StoredTensor& tensor : checkpoint.tensors)
    total += static_cast<double>(tensor.elements);
  double done = 0;
  const auto before_reading = [&](const StoredTensor& tensor) {
    if (options.on_progress) options.on_progress(done / total);
    done += static_cast<double>(tensor.elements);
  };
  if (audit.depth_is_sure) judge_matrices(layout, options, audit, before_reading);
  judge_other_tensors(layout, options.strict, audit);
  audit.verdict = verdict_of(audit);
  return audit;
}

}  // namespace deepnorm
