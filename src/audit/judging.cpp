#include "audit/judging.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "audit/samples.hpp"
#include "theory/coverage.hpp"

namespace deepnorm {
namespace {

/// Reports what is wrong at any gain, and returns the slices that have a gain to judge.
std::vector<const Slice*> screen(const std::vector<Slice>& slices, Side side,
                                 const StackConstants& constants, WeightAudit& audit) {
  const std::string redraw = "Draw all the stack's matrices again as deepnorm-calc plan says.";
  WeightFinding not_finite{"not_finite", side, "Matrices hold NaN or infinity.", redraw};
  WeightFinding constant{"constant", side, "Matrices are all zeros, or all one value.", redraw};
  WeightFinding off_centre{"off_centre", side, "Matrices have a mean far from 0.", redraw};
  WeightFinding copies{
      "copies", side,
      "Layers are copies of one another, as nn.TransformerEncoder and copy.deepcopy make them.",
      "Draw each layer's weights after the stack is built. Scaling them keeps the copies."};
  std::vector<const Slice*> usable;
  // Two independent draws do not have both sums equal to the last bit.
  std::map<std::pair<double, double>, std::int64_t> first_layer_with;
  for (const Slice& slice : slices) {
    const Moments& moments = slice.moments;
    const bool wants_zero = gain_in(constants, slice.matrix.role, slice.layer) == 0;
    if (!std::isfinite(moments.squares)) {
      add_slice(not_finite, slice);
    } else if (moments.deviation() == 0) {
      if (!wants_zero && moments.count > 1) add_slice(constant, slice);
    } else {
      if (is_off_centre(moments)) add_slice(off_centre, slice);
      const auto first = first_layer_with.try_emplace({moments.sum, moments.squares}, slice.layer);
      if (first.first->second != slice.layer && moments.count >= 16) add_slice(copies, slice);
      usable.push_back(&slice);
    }
  }
  for (const WeightFinding& finding : {not_finite, constant, off_centre, copies}) {
    if (!finding.tensors.empty()) audit.findings.push_back(finding);
  }
  return usable;
}

}  // namespace

WeightAudit judged(WeightAudit audit, const PerSide<std::vector<Slice>>& stacks,
                   const AuditOptions& options) {
  const Constants constants = derive(audit.target->model, audit.target->recipe);
  const std::size_t slices = stacks[Side::encoder].size() + stacks[Side::decoder].size();
  // Each slice is compared on its own, and at most once more in a pool.
  const Tolerance tolerance(2 * slices);
  for (const Side side : both_sides) {
    if (stacks[side].empty()) continue;
    const StackConstants& own = constants[side];
    if (has_gains_by_layer(own)) {
      audit.notes.push_back(fmt::format(
          "The {}'s gains differ by layer. Each matrix is held to its own, and every std and gain "
          "here is rescaled to the top layer's.",
          name_of(side)));
    }
    const std::vector<Sample> samples =
        pool_slices(screen(stacks[side], side, own, audit), own, tolerance);
    diagnose_gains(samples, side, tolerance, options, audit);
    const auto strays = std::count_if(samples.begin(), samples.end(),
                                      [](const Sample& sample) { return sample.is_stray; });
    audit.strays += strays;
    // Norm gains tell better, and overrule this where there are any.
    audit.looks_trained = audit.looks_trained || 2 * strays > std::ssize(stacks[side]);
  }
  for (WeightFinding& finding : audit.findings) {
    std::set<std::string> seen;
    std::erase_if(finding.tensors,
                  [&](const std::string& name) { return !seen.insert(name).second; });
  }
  return audit;
}

AuditVerdict verdict_of(WeightAudit& audit) {
  const auto fails = [&](const WeightFinding& finding) {
    if (finding.cause == "not_finite") return true;
    // Without the depth, the base is a guess too, and with it what counts as unscaled.
    return !audit.looks_trained && (audit.depth_is_sure || finding.cause != "not_scaled");
  };
  if (audit.looks_trained) {
    audit.doubts.emplace_back(
        "The weights look trained, and training changes their scale. Save them before the first "
        "step.");
  }
  const auto too_wide = [](const AuditedRole& role) {
    return role.tolerance > widest_useful_margin;
  };
  if ((audit.target && audit.roles.empty() && audit.findings.empty()) ||
      std::any_of(audit.roles.begin(), audit.roles.end(), too_wide)) {
    audit.doubts.emplace_back(
        "The matrices have too few values to tell one gain from another. Use a greater width.");
  }
  if (std::any_of(audit.findings.begin(), audit.findings.end(), fails)) return AuditVerdict::fail;
  return audit.doubts.empty() ? AuditVerdict::pass : AuditVerdict::inconclusive;
}

}  // namespace deepnorm
