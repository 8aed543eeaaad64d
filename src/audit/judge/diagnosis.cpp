#include "audit/judge/samples.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include "audit/mistakes.hpp"
#include "formats/depths.hpp"
#include "support/text.hpp"

namespace deepnorm {
namespace {

/// The deepest Transformer in the paper. A wrong base explains a gain better than more layers do.
constexpr std::int64_t deepest_plausible = 1000;

/// Frameworks give one base to query, key and value, and one to the feed-forward matrices.
int part_of(const Sample& sample) {
  const Role role = sample.matrix().role;
  const bool is_fused = sample.slices.front()->tensor->is_fused;
  return is_attention_input(role) || is_fused ? 0 : is_feed_forward(role) ? 2 : 1;
}

class GainJudge {
 public:
  GainJudge(const StackConstants& constants, const Tolerance& tolerance)
      : constants_(constants), tolerance_(tolerance) {}

  [[nodiscard]] double expected(const Sample& sample) const {
    return gain_in(constants_, sample.matrix().role);
  }
  [[nodiscard]] bool differs_by_layer(const Sample& sample) const {
    return gain_in(constants_, sample.matrix().role, 0) != expected(sample);
  }
  [[nodiscard]] double ratio(const Sample& sample, const BaseInit& base) const {
    return sample.deviation / base.deviation(sample.matrix()) / expected(sample);
  }
  [[nodiscard]] bool is_near(const Sample& sample, const BaseInit& base, double wanted) const {
    return tolerance_.accepts(ratio(sample, base) / wanted, sample.count);
  }
  /// Whether two samples are off by one factor.
  [[nodiscard]] bool are_alike(const Sample& a, const Sample& b, const BaseInit& base) const {
    return tolerance_.accepts(ratio(a, base) / ratio(b, base), 1 / (1 / a.count + 1 / b.count));
  }

  /// Empty if the gain is right.
  [[nodiscard]] std::optional<Topic> cause(const Sample& sample, const BaseInit& base) const {
    const double gain = expected(sample);
    if (is_near(sample, base, 1)) return std::nullopt;
    if (is_query_or_key(sample.matrix().role)) {
      if (is_near(sample, base, gain_in(constants_, Role::value) / gain))
        return Topic::query_key_scaled;
    } else {
      if (is_near(sample, base, 1 / gain)) return Topic::not_scaled;
      if (is_near(sample, base, 1 / (gain * gain))) return Topic::sign_flipped;
      if (is_near(sample, base, gain)) return Topic::scaled_twice;
    }
    const double xavier = BaseInit{}.deviation(sample.matrix());
    if (base.deviation(sample.matrix()) != xavier) return Topic::wrong_gain;
    for (const double fused : sample.slices.front()->tensor->fused_deviations) {
      if (is_near(sample, base, fused / xavier)) return Topic::fused_shape;
    }
    return Topic::wrong_gain;
  }

  /// How much must have gone wrong if this is the base. A known slip is likelier than a new one.
  [[nodiscard]] double cost(const std::vector<const Sample*>& samples, const BaseInit& base) const {
    std::set<Topic> slips;
    std::vector<const Sample*> factors;
    double wrong = 0;
    for (const Sample* sample : samples) {
      const std::optional<Topic> found = cause(*sample, base);
      if (!found) continue;
      ++wrong;
      const auto alike = [&](const Sample* other) { return are_alike(*sample, *other, base); };
      if (found != Topic::wrong_gain) {
        slips.insert(*found);
      } else if (std::ranges::none_of(factors, alike)) {
        factors.push_back(sample);
      }
    }
    return wrong + static_cast<double>(slips.size()) + 3 * static_cast<double>(factors.size());
  }

 private:
  const StackConstants& constants_;
  const Tolerance& tolerance_;
};

std::vector<BaseInit> candidate_bases(const Standard& standard, const AuditTarget& target) {
  if (standard.plan != nullptr) return {standard.plan->base};
  if (standard.base) return {*standard.base, BaseInit{}};
  std::vector<BaseInit> bases;
  for (const auto kind : every<BaseInit::Kind>()) bases.push_back({kind, target.normal_scale});
  return bases;
}

/// One base for the whole stack. A part takes another only if that fits it exactly and no known
/// slip explains it, since with a free choice for each role, many mistakes would pass.
std::array<BaseInit, 3> choose_bases(const std::vector<Sample>& samples,
                                     const std::vector<BaseInit>& bases, const GainJudge& judge) {
  std::vector<const Sample*> all;
  std::array<std::vector<const Sample*>, 3> parts;
  for (const Sample& sample : samples) {
    if (sample.is_stray) continue;
    all.push_back(&sample);
    parts.at(part_of(sample)).push_back(&sample);
  }
  const auto best_for = [&](const std::vector<const Sample*>& some) {
    return std::ranges::min(bases, {},
                            [&](const BaseInit& base) { return judge.cost(some, base); });
  };
  const BaseInit common = best_for(all);
  std::array<BaseInit, 3> chosen{common, common, common};
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const bool unexplained = std::ranges::any_of(parts[i], [&](const Sample* one) {
      const std::optional<Topic> cause = judge.cause(*one, common);
      return cause == Topic::wrong_gain || cause == Topic::fused_shape;
    });
    const BaseInit own = best_for(parts[i]);
    const bool is_planned = judge.cost(parts[i], BaseInit{}) == 0;
    if (judge.cost(parts[i], own) == 0 && (unexplained || is_planned)) chosen[i] = own;
  }
  // A part that is off by the same factor as a wrong value matrix shares its mistake, even if that
  // factor happens to lead to another base.
  for (const Sample* value : parts[0]) {
    if (!is_value(value->matrix().role) || chosen[0] != common ||
        judge.cause(*value, common) != Topic::wrong_gain) {
      continue;
    }
    const auto alike = [&](const Sample* one) { return judge.are_alike(*one, *value, common); };
    for (std::size_t i = 1; i < parts.size(); ++i) {
      if (std::ranges::all_of(parts[i], alike)) chosen[i] = common;
    }
  }
  return chosen;
}

/// Samples that are wrong for one reason.
struct Fault {
  Topic cause;
  BaseInit base;
  std::vector<const Sample*> samples;
};

/// A known slip's words come from the same search as check's.
std::vector<Remark> as_slip(const std::string& words) {
  return words.empty() ? std::vector<Remark>{} : std::vector{Remark{Topic::known_slip, {words}}};
}

std::vector<Remark> guess_at_beta(const Fault& fault, double gain, double margin, Side side,
                                  const Assessment& audit) {
  const bool is_whole_branch = fault.samples.size() > 1 && !fault.samples.front()->is_stray &&
                               std::ranges::none_of(fault.samples, [](const Sample* one) {
                                 return is_query_or_key(one->matrix().role);
                               });
  if (!is_whole_branch) return {};
  const AuditTarget& target = audit.target.value();
  const auto beta_of = [&](const Model& model, Side own) {
    return gain_in(derive(model, {target.recipe.scheme, target.recipe.exact})[own], Role::value);
  };
  if (audit.found.sides().size() == target.model.sides().size()) {
    const double beta =
        beta_of(audit.found, audit.found.stacks[side] ? side : audit.found.sides().front());
    if (std::abs(gain - beta) <= margin * beta) {
      return {{Topic::is_for_depth, {layers_text(audit.found)}}};
    }
  }
  if (std::string slips = slips_that_give(target.model, target.recipe, side, gain, margin);
      !slips.empty())
    return as_slip(slips);
  const bool is_plausible = (gain - beta_of(target.model.at_depth(1), side)) *
                                (gain - beta_of(target.model.at_depth(deepest_plausible), side)) <=
                            0;
  // Another depth would change every matrix that takes β.
  const auto with_beta = std::ranges::count_if(audit.roles, [&](const auto& role) {
    return role.side == side && !is_query_or_key(role.matrix.role);
  });
  if (!is_plausible || std::ssize(fault.samples) < with_beta) return {};
  return as_slip(depth_that_gives(target.model, target.recipe, side, gain));
}

/// For a gain of √β. At some depths another slip gives that too, and then both are named.
void explain_root(double beta, double gain, double margin, const AuditTarget& target,
                  Finding& finding) {
  const std::string slips =
      slips_that_give(target.model, target.recipe, finding.side, gain, margin);
  const std::string same_slip =
      slips_that_give(target.model, target.recipe, finding.side, std::sqrt(beta), 1e-9);
  if (slips == same_slip || slips.empty()) {
    finding.remark.topic = Topic::beta_on_variance;
    finding.details = {{Topic::is_root}};
    return;
  }
  finding.details = as_slip(slips);
  if (same_slip.empty())
    finding.details.insert(finding.details.end(), {{Topic::or_else}, {Topic::is_root}});
}

/// The plan is on Xavier, so on another base, drawing only the wrong matrices would mix the two.
std::vector<Remark> fixes_for(const Fault& fault, std::optional<double> ratio,
                              const GainJudge& judge, bool in_fused) {
  const Sample& first = *fault.samples.front();
  std::vector<Remark> fixes{{fault.base != BaseInit{}        ? Topic::redraw_stack
                             : judge.differs_by_layer(first) ? Topic::redraw_at_layer
                                                             : Topic::redraw_at_gain,
                             {judge.expected(first)}}};
  if (in_fused) fixes.push_back({Topic::redraw_slices});
  if (ratio && fault.base != BaseInit{}) fixes.push_back({Topic::keep_base, {1 / *ratio}});
  return fixes;
}

Finding describe(const Fault& fault, Side side, const GainJudge& judge, const Tolerance& tolerance,
                 const Assessment& audit) {
  Finding finding{{fault.cause}, side};
  double count = 0;
  double ratio = 0;
  bool in_fused = false;
  for (const Sample* sample : fault.samples) {
    for (const Slice* slice : sample->slices) add_slice(finding, *slice);
    count += sample->count;
    ratio += sample->count * judge.ratio(*sample, fault.base);
    in_fused = in_fused || sample->slices.front()->tensor->is_fused;
  }
  ratio /= count;
  const Sample& first = *fault.samples.front();
  const double expected = judge.expected(first);
  finding.remark.facts = {join(finding.roles, ", "), fault.base.name(), ratio * expected, ratio,
                          expected};
  if (fault.cause == Topic::fused_shape) return finding;
  if (!audit.depth_is_sure) {
    finding.remark.topic = Topic::unscaled_at_any_depth;
    return finding;
  }
  const auto alike = [&](const Sample* one) { return judge.is_near(*one, fault.base, ratio); };
  if (fault.cause == Topic::wrong_gain && first.is_stray &&
      !std::ranges::all_of(fault.samples, alike)) {
    finding.remark.topic = Topic::scattered;
  } else {
    finding.ratio = ratio;
  }
  finding.fixes = fixes_for(fault, finding.ratio, judge, in_fused);
  if (fault.cause == Topic::not_scaled)
    finding.details = {
        {in_fused && finding.roles.size() <= 2 ? Topic::value_unscaled : Topic::is_unscaled}};
  if (finding.remark.topic != Topic::wrong_gain) return finding;
  // The known slips are of one β for all layers.
  if (judge.differs_by_layer(first)) {
    finding.details = {{Topic::is_by_layer}};
  } else if (expected != 1 && tolerance.accepts(ratio * std::sqrt(expected), count)) {
    explain_root(expected, ratio * expected, tolerance.margin(count), *audit.target, finding);
  } else {
    finding.details = guess_at_beta(fault, ratio * expected, tolerance.margin(count), side, audit);
  }
  if (finding.details.empty()) finding.fixes.push_back({Topic::name_base});
  return finding;
}

}  // namespace

void diagnose_gains(const std::vector<Sample>& samples, Side side, const Tolerance& tolerance,
                    const Standard& standard, Assessment& audit) {
  const AuditTarget& target = audit.target.value();
  const StackConstants constants = derive(target.model, target.recipe)[side];
  const GainJudge judge(constants, tolerance);
  const auto bases = choose_bases(samples, candidate_bases(standard, target), judge);
  std::vector<Fault> faults;
  std::map<std::string, Finding> by_base;
  for (const Sample& sample : samples) {
    const BaseInit& base = bases.at(part_of(sample));
    const std::optional<Topic> cause = judge.cause(sample, base);
    if (!sample.is_stray) {
      audit.roles.push_back({side, sample.slices.front()->name(), sample.matrix(),
                             std::ssize(sample.slices), sample.deviation, base,
                             judge.ratio(sample, base) * judge.expected(sample),
                             judge.expected(sample), tolerance.margin(sample.count), !cause});
    }
    // Any other cause, and any base, is told by a β that is only a guess.
    if (!audit.depth_is_sure && cause != Topic::not_scaled) continue;
    if (!cause) {
      if (judge.is_near(sample, BaseInit{}, 1)) continue;
      Finding& finding = by_base.try_emplace(base.name(), Finding{{}, side}).first->second;
      for (const Slice* slice : sample.slices) add_slice(finding, *slice);
      continue;
    }
    const auto fault = std::ranges::find_if(faults, [&](const Fault& known) {
      const Sample& first = *known.samples.front();
      if (known.cause != cause || known.base != base) return false;
      if (cause == Topic::fused_shape) return true;
      if (judge.expected(first) != judge.expected(sample)) return false;
      return cause != Topic::wrong_gain || (first.is_stray && sample.is_stray) ||
             (!first.is_stray && judge.are_alike(first, sample, base));
    });
    (fault != faults.end() ? *fault : faults.emplace_back(Fault{*cause, base, {}}))
        .samples.push_back(&sample);
  }
  for (const Fault& fault : faults) {
    audit.findings.push_back(describe(fault, side, judge, tolerance, audit));
  }
  for (auto& [base, finding] : by_base) {
    const std::string roles = join(finding.roles, ", ");
    if (!standard.strict) {
      audit.notes.push_back({Topic::only_strict, {roles, base, name_of(side)}});
      continue;
    }
    finding.remark = {Topic::other_base, {roles, base}};
    if (base.starts_with("torch-") && finding.roles.front() == "q")
      finding.details = {{Topic::fused_base}};
    audit.findings.push_back(finding);
  }
}

}  // namespace deepnorm
