#include <algorithm>
#include <cmath>
#include <map>

#include "audit/judge/samples.hpp"
#include "theory/coverage.hpp"

namespace deepnorm {
namespace {

/// Reports what is wrong at any gain, and returns the slices that have a gain to judge.
std::vector<const Slice*> screen(const std::vector<Slice>& slices, Side side,
                                 const StackConstants& constants, Assessment& audit) {
  std::map<Topic, Finding> findings;
  const auto report = [&](Topic topic, const Slice& slice) {
    add_slice(findings.try_emplace(topic, Finding{{topic}, side}).first->second, slice);
  };
  std::vector<const Slice*> usable;
  // Two independent draws do not have both sums equal to the last bit.
  std::map<std::pair<double, double>, const SeenTensor*> first_with;
  for (const Slice& slice : slices) {
    const Moments& moments = slice.moments;
    const bool wants_zero = gain_in(constants, slice.matrix().role, slice.tensor->layer) == 0;
    if (!std::isfinite(moments.squares)) {
      report(Topic::matrix_not_finite, slice);
    } else if (moments.deviation() == 0) {
      if (!wants_zero && moments.count > 1) report(Topic::constant_matrix, slice);
    } else {
      if (is_off_centre(moments)) report(Topic::off_centre, slice);
      const auto first = first_with.try_emplace({moments.sum, moments.squares}, slice.tensor).first;
      if (first->second != slice.tensor && moments.count >= 16) report(Topic::copies, slice);
      if (slice.tensor->repeats) report(Topic::repeated_shards, slice);
      if (4 * moments.zeros > moments.count && moments.count >= 64) report(Topic::dead_part, slice);
      // Of 10¹⁵ normal values, the largest is about 8 deviations from 0.
      if (moments.largest > 10 * moments.rms()) report(Topic::outliers, slice);
      usable.push_back(&slice);
    }
  }
  for (const auto& [topic, finding] : findings) audit.findings.push_back(finding);
  return usable;
}

}  // namespace

void judge_matrices(const Observation& seen, const std::vector<double>& sizes,
                    const Standard& standard, Assessment& audit) {
  PerSide<std::vector<Slice>> stacks;
  std::vector<Alignment> alignments;
  for (std::size_t i = 0; i < seen.tensors.size(); ++i) {
    const SeenTensor& tensor = seen.tensors[i];
    if (tensor.purpose != Purpose::matrix) continue;
    if (tensor.alignment) alignments.push_back(*tensor.alignment);
    for (const Moments& moments : tensor.moments)
      stacks[tensor.side].push_back({&tensor, moments.over(sizes[i])});
  }
  const auto names = seen.names_where(
      [](const SeenTensor& t) { return t.purpose == Purpose::matrix && !t.moments.empty(); });
  audit.checked = std::ssize(std::set(names.begin(), names.end()));
  if (!audit.depth_is_sure) audit.unchecked = names;
  // Norm gains tell better, and overrule this where there are any.
  audit.looks_trained = are_aligned(alignments);
  const Constants constants = derive(audit.target->model, audit.target->recipe);
  // Each slice is compared on its own, and at most once more in a pool.
  const Tolerance tolerance(2 * (stacks[Side::encoder].size() + stacks[Side::decoder].size()));
  for (const Side side : both_sides) {
    if (stacks[side].empty()) continue;
    const StackConstants& own = constants[side];
    if (has_gains_by_layer(own)) audit.notes.push_back({Topic::gains_by_layer, {name_of(side)}});
    const std::vector<Sample> samples =
        pool_slices(screen(stacks[side], side, own, audit), own, tolerance);
    diagnose_gains(samples, side, tolerance, standard, audit);
    const auto strays = std::count_if(samples.begin(), samples.end(),
                                      [](const Sample& sample) { return sample.is_stray; });
    audit.strays += strays;
    audit.looks_trained = audit.looks_trained || 2 * strays > std::ssize(stacks[side]);
  }
  for (Finding& finding : audit.findings) {
    std::set<std::string> listed;
    std::erase_if(finding.tensors,
                  [&](const std::string& name) { return !listed.insert(name).second; });
  }
}

}  // namespace deepnorm
