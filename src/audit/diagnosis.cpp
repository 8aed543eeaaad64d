#include "audit/samples.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "audit/base_init.hpp"
#include "audit/mistakes.hpp"
#include "formats/depths.hpp"
#include "support/text.hpp"

namespace deepnorm {
namespace {

enum class Cause {
  none,
  not_scaled,
  query_key_scaled,
  sign_flipped,
  scaled_twice,
  fused_shape,
  wrong_gain
};
Spellings spellings(Cause) {
  return {"none",         "not_scaled",  "query_key_scaled", "sign_flipped",
          "scaled_twice", "fused_shape", "wrong_gain"};
}

/// The deepest Transformer in the paper. A wrong base explains a gain better than more layers do.
constexpr std::int64_t deepest_plausible = 1000;

/// Frameworks give one base to query, key and value, and one to the feed-forward matrices.
int part_of(const Sample& sample) {
  const Role role = sample.matrix().role;
  return is_attention_input(role) ? 0 : is_feed_forward(role) ? 2 : 1;
}

class Judge {
 public:
  Judge(const StackConstants& constants, const Tolerance& tolerance)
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

  [[nodiscard]] Cause cause(const Sample& sample, const BaseInit& base) const {
    const double gain = expected(sample);
    if (is_near(sample, base, 1)) return Cause::none;
    if (is_query_or_key(sample.matrix().role)) {
      if (is_near(sample, base, gain_in(constants_, Role::value) / gain)) {
        return Cause::query_key_scaled;
      }
    } else {
      if (is_near(sample, base, 1 / gain)) return Cause::not_scaled;
      if (is_near(sample, base, 1 / (gain * gain))) return Cause::sign_flipped;
      if (is_near(sample, base, gain)) return Cause::scaled_twice;
    }
    const double xavier = BaseInit{}.deviation(sample.matrix());
    if (base.deviation(sample.matrix()) != xavier) return Cause::wrong_gain;
    for (const double fused : sample.slices.front()->fused_deviations) {
      if (is_near(sample, base, fused / xavier)) return Cause::fused_shape;
    }
    return Cause::wrong_gain;
  }

  /// How much must have gone wrong if this is the base. A known slip is likelier than a new one.
  [[nodiscard]] double cost(const std::vector<const Sample*>& samples, const BaseInit& base) const {
    std::set<Cause> slips;
    std::vector<const Sample*> factors;
    double wrong = 0;
    for (const Sample* sample : samples) {
      const Cause found = cause(*sample, base);
      if (found == Cause::none) continue;
      ++wrong;
      const auto alike = [&](const Sample* other) { return are_alike(*sample, *other, base); };
      if (found != Cause::wrong_gain) {
        slips.insert(found);
      } else if (std::none_of(factors.begin(), factors.end(), alike)) {
        factors.push_back(sample);
      }
    }
    return wrong + static_cast<double>(slips.size()) + 3 * static_cast<double>(factors.size());
  }

 private:
  const StackConstants& constants_;
  const Tolerance& tolerance_;
};

std::vector<BaseInit> candidate_bases(const AuditOptions& options, const AuditTarget& target) {
  if (options.base) return {*options.base, BaseInit{}};
  std::vector<BaseInit> bases;
  for (const auto kind : every<BaseInit::Kind>()) bases.push_back({kind, target.normal_scale});
  return bases;
}

/// One base for the whole stack. A part takes another only if that fits it exactly and no known
/// slip explains it, since with a free choice for each role, many mistakes would pass.
std::array<BaseInit, 3> choose_bases(const std::vector<Sample>& samples,
                                     const std::vector<BaseInit>& bases, const Judge& judge) {
  std::vector<const Sample*> all;
  std::array<std::vector<const Sample*>, 3> parts;
  for (const Sample& sample : samples) {
    if (sample.is_stray) continue;
    all.push_back(&sample);
    parts.at(part_of(sample)).push_back(&sample);
  }
  const auto best_for = [&](const std::vector<const Sample*>& some) {
    return *std::min_element(bases.begin(), bases.end(), [&](const BaseInit& a, const BaseInit& b) {
      return judge.cost(some, a) < judge.cost(some, b);
    });
  };
  const BaseInit common = best_for(all);
  std::array<BaseInit, 3> chosen{common, common, common};
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const bool unexplained = std::any_of(parts[i].begin(), parts[i].end(), [&](const Sample* one) {
      const Cause cause = judge.cause(*one, common);
      return cause == Cause::wrong_gain || cause == Cause::fused_shape;
    });
    const BaseInit own = best_for(parts[i]);
    const bool is_planned = judge.cost(parts[i], BaseInit{}) == 0;
    if (judge.cost(parts[i], own) == 0 && (unexplained || is_planned)) chosen[i] = own;
  }
  // A part that is off by the same factor as a wrong value matrix shares its mistake, even if that
  // factor happens to lead to another base.
  for (const Sample* value : parts[0]) {
    if (!is_value(value->matrix().role) || chosen[0] != common ||
        judge.cause(*value, common) != Cause::wrong_gain) {
      continue;
    }
    const auto alike = [&](const Sample* one) { return judge.are_alike(*one, *value, common); };
    for (std::size_t i = 1; i < parts.size(); ++i) {
      if (std::all_of(parts[i].begin(), parts[i].end(), alike)) chosen[i] = common;
    }
  }
  return chosen;
}

/// Samples that are wrong for one reason.
struct Fault {
  Cause cause;
  BaseInit base;
  std::vector<const Sample*> samples;
};

std::string guess_at_beta(const Fault& fault, double gain, double margin, Side side,
                          const WeightAudit& audit) {
  const bool is_whole_branch =
      fault.samples.size() > 1 && !fault.samples.front()->is_stray &&
      std::none_of(fault.samples.begin(), fault.samples.end(),
                   [](const Sample* one) { return is_query_or_key(one->matrix().role); });
  if (!is_whole_branch) return {};
  const AuditTarget& target = audit.target.value();
  const auto beta_of = [&](const Model& model, Side own) {
    return gain_in(derive(model, {target.recipe.scheme, target.recipe.exact})[own], Role::value);
  };
  if (audit.found.sides().size() == target.model.sides().size()) {
    const double beta =
        beta_of(audit.found, audit.found.stacks[side] ? side : audit.found.sides().front());
    if (std::abs(gain - beta) <= margin * beta) {
      return fmt::format("It is right for the file's own {}.", layers_text(audit.found));
    }
  }
  if (std::string slips = slips_that_give(target.model, target.recipe, side, gain, margin);
      !slips.empty())
    return slips;
  const bool is_plausible = (gain - beta_of(target.model.at_depth(1), side)) *
                                (gain - beta_of(target.model.at_depth(deepest_plausible), side)) <=
                            0;
  // Another depth would change every matrix that takes β.
  const auto with_beta = std::count_if(
      audit.roles.begin(), audit.roles.end(),
      [&](const auto& role) { return role.side == side && !is_query_or_key(role.matrix.role); });
  if (!is_plausible || std::ssize(fault.samples) < with_beta) return {};
  return depth_that_gives(target.model, target.recipe, side, gain);
}

/// For a gain of √β. At some depths another slip gives that too, and then both are named.
std::string explain_root(double beta, double gain, double margin, const AuditTarget& target,
                         WeightFinding& finding) {
  std::string why =
      "This is sqrt(beta): beta is applied to the variance, but belongs on the standard deviation. "
      "In variance_scaling, the scale is beta squared.";
  std::string slips = slips_that_give(target.model, target.recipe, finding.side, gain, margin);
  const std::string same_slip =
      slips_that_give(target.model, target.recipe, finding.side, std::sqrt(beta), 1e-9);
  if (slips != same_slip && !slips.empty()) {
    return same_slip.empty() ? slips + " Or: " + why : slips;
  }
  finding.cause = "beta_on_variance";
  return why;
}

/// The plan is on Xavier, so on another base, drawing only the wrong matrices would mix the two.
std::string fix_for(const Fault& fault, std::optional<double> ratio, const Judge& judge,
                    bool in_fused) {
  const Sample& first = *fault.samples.front();
  const char* slices = in_fused ? ", each slice of a fused matrix on its own" : "";
  if (fault.base == BaseInit{}) {
    return fmt::format("Draw them again at {}{}, with the std that deepnorm-calc plan gives.",
                       judge.differs_by_layer(first)
                           ? "their own layer's gain"
                           : fmt::format("gain {:.7g}", judge.expected(first)),
                       slices);
  }
  return fmt::format(
      "Draw all the stack's matrices again, query and key too{}, with the std that deepnorm-calc "
      "plan gives.{}",
      slices,
      ratio ? fmt::format(" Or keep this base, and multiply these by {:.3g}.", 1 / *ratio) : "");
}

WeightFinding describe(const Fault& fault, Side side, const Judge& judge,
                       const Tolerance& tolerance, const WeightAudit& audit) {
  WeightFinding finding{.cause = name_of(fault.cause), .side = side, .message = {}, .fix = {}};
  double count = 0;
  double ratio = 0;
  bool in_fused = false;
  for (const Sample* sample : fault.samples) {
    for (const Slice* slice : sample->slices) add_slice(finding, *slice);
    count += sample->count;
    ratio += sample->count * judge.ratio(*sample, fault.base);
    in_fused = in_fused || sample->slices.front()->is_fused;
  }
  ratio /= count;
  const double expected = judge.expected(*fault.samples.front());
  const std::string roles = join(finding.roles, ", ");
  if (fault.cause == Cause::fused_shape) {
    finding.message = fmt::format(
        "Beta is right, but on Xavier of a fused shape, such as query with key, gate with up, or "
        "all experts together. That gives {} a smaller std than the plan's.",
        roles);
    finding.fix = "Draw each slice by its own shape, with the std that deepnorm-calc plan gives.";
    return finding;
  }
  if (!audit.depth_is_sure) {
    finding.message = fmt::format("The gain of {} is 1 on the base {}: beta is not applied.", roles,
                                  fault.base.name());
    finding.fix = "Draw them again as deepnorm-calc plan says for the model's real depth.";
    return finding;
  }
  const auto alike = [&](const Sample* one) { return judge.is_near(*one, fault.base, ratio); };
  if (fault.cause == Cause::wrong_gain && fault.samples.front()->is_stray &&
      !std::all_of(fault.samples.begin(), fault.samples.end(), alike)) {
    finding.message =
        fmt::format("Some matrices ({}) are each off by a factor of their own.", roles);
    finding.fix = fix_for(fault, std::nullopt, judge, in_fused);
    return finding;
  }
  finding.ratio = ratio;
  std::string why;
  switch (fault.cause) {
    case Cause::not_scaled:
      why = in_fused && finding.roles.size() <= 2
                ? "The value slice of the fused QKV matrix is left unscaled."
                : "Beta is not applied.";
      break;
    case Cause::query_key_scaled: why = "Query and key are scaled by beta, but stay at 1."; break;
    case Cause::sign_flipped: why = "This is 1/beta: the exponent's sign is flipped."; break;
    case Cause::scaled_twice: why = "Beta is applied twice."; break;
    default:
      // The known slips are of one β for all layers.
      if (judge.differs_by_layer(*fault.samples.front())) {
        why = "The gain must change from layer to layer.";
      } else if (expected != 1 && tolerance.accepts(ratio * std::sqrt(expected), count)) {
        why = explain_root(expected, ratio * expected, tolerance.margin(count), *audit.target,
                           finding);
      } else {
        why = guess_at_beta(fault, ratio * expected, tolerance.margin(count), side, audit);
      }
  }
  finding.message = fmt::format(
      "The gain of {} is {:.3g} on the base {}: {:.3g} times the expected {:.4g}.{}{}", roles,
      ratio * expected, fault.base.name(), ratio, expected, why.empty() ? "" : " ", why);
  finding.fix = fix_for(fault, ratio, judge, in_fused);
  if (why.empty()) finding.fix += " If the base is another, name it with --base-init.";
  return finding;
}

void report_bases(const std::map<std::string, WeightFinding>& by_base, bool strict,
                  WeightAudit& audit) {
  for (auto [base, finding] : by_base) {
    finding.message = fmt::format(
        "The gain of {} is right, but on the base {} instead of Xavier, so the bound's "
        "constant is not the paper's.",
        join(finding.roles, ", "), base);
    if (base.starts_with("torch-") && finding.roles.front() == "q") {
      finding.message += " That base takes Xavier of the fused shape of query, key and value.";
    }
    finding.fix = "Draw them again as deepnorm-calc plan says.";
    if (strict) {
      audit.findings.push_back(finding);
    } else {
      audit.notes.push_back(fmt::format("In the {}: {} --strict fails this.", name_of(finding.side),
                                        finding.message));
    }
  }
}

}  // namespace

void diagnose_gains(const std::vector<Sample>& samples, Side side, const Tolerance& tolerance,
                    const AuditOptions& options, WeightAudit& audit) {
  const AuditTarget& target = audit.target.value();
  const StackConstants constants = derive(target.model, target.recipe)[side];
  const Judge judge(constants, tolerance);
  const auto bases = choose_bases(samples, candidate_bases(options, target), judge);
  std::vector<Fault> faults;
  std::map<std::string, WeightFinding> by_base;
  for (const Sample& sample : samples) {
    const BaseInit& base = bases.at(part_of(sample));
    const Cause cause = judge.cause(sample, base);
    if (!sample.is_stray) {
      audit.roles.push_back(
          {side, sample.slices.front()->name(), sample.matrix(), std::ssize(sample.slices),
           sample.deviation, base, judge.ratio(sample, base) * judge.expected(sample),
           judge.expected(sample), tolerance.margin(sample.count), cause == Cause::none});
    }
    // Any other cause, and any base, is told by a β that is only a guess.
    if (!audit.depth_is_sure && cause != Cause::not_scaled) continue;
    if (cause == Cause::none) {
      if (judge.is_near(sample, BaseInit{}, 1)) continue;
      WeightFinding& finding = by_base[base.name()];
      finding.cause = "other_base";
      finding.side = side;
      for (const Slice* slice : sample.slices) add_slice(finding, *slice);
      continue;
    }
    const auto fault = std::find_if(faults.begin(), faults.end(), [&](const Fault& known) {
      const Sample& first = *known.samples.front();
      if (known.cause != cause || known.base != base) return false;
      if (cause == Cause::fused_shape) return true;
      if (judge.expected(first) != judge.expected(sample)) return false;
      return cause != Cause::wrong_gain || (first.is_stray && sample.is_stray) ||
             (!first.is_stray && judge.are_alike(first, sample, base));
    });
    (fault != faults.end() ? *fault : faults.emplace_back(Fault{cause, base, {}}))
        .samples.push_back(&sample);
  }
  for (const Fault& fault : faults) {
    audit.findings.push_back(describe(fault, side, judge, tolerance, audit));
  }
  report_bases(by_base, options.strict, audit);
}

}  // namespace deepnorm
