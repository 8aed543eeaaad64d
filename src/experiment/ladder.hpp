#pragma once

#include "deepnorm/probe.hpp"
#include "support/names.hpp"

namespace deepnorm {

/// Of K·b/α, which is 1 in CompleteP and KEEL, and more in the other built-in schemes.
inline constexpr double muted_below = 0.01;

/// The result of these settings before any trial has run. Throws InputError if they are bad.
ProbeResult plan_probe(ProbeSettings settings, bool is_verification);

/// The key of a point's random numbers. Each depth has its own, since the fit takes all trials as
/// independent. Schemes share them, which sharpens a comparison.
std::uint64_t point_key(std::uint64_t seed, const Model& model);

/// Throws InputError if it is out of range.
void require_shard(const std::optional<Shard>& shard);
/// A shard's part of a point with this many trials. They are dealt in turn, so each shard gets its
/// part of every depth.
std::vector<std::int64_t> dealt_to(const Shard& shard, std::int64_t points_before,
                                   std::int64_t trials);
std::vector<std::int64_t> trials_of_shard(const ProbeResult& result, std::size_t series,
                                          std::size_t point, const Shard& shard);

/// The two doubts in words, for the simulator's rates and for those from outside. The second has no
/// full stop.
std::string collapse_text(std::string_view tokens, const Model& model, double similarity);
std::string muting_text(std::string_view branches, const Model& model, double share);
/// The first of these complete points at which a stack has collapsed, in words; or empty.
std::string collapse_of(const std::vector<Point>& points);

/// Why a real step of `learning_rate` mismeasured a complete point, with the remedy; empty if it
/// did not.
std::string doubt_about_step(const std::vector<Point>& points, std::optional<double> learning_rate,
                             Precision precision);

/// The verdict on complete points. `learning_rate` is that of a real step.
Judgement judge(const std::vector<Point>& points, std::optional<double> learning_rate,
                Precision precision);
/// A flat rate is not enough if there is a doubt, and more trials would not settle it.
inline void cast_doubt(Judgement& judgement, const std::string& doubt) {
  if (doubt.empty() || judgement.verdict == Verdict::grows) return;
  judgement.verdict = Verdict::inconclusive;
  judgement.note = doubt;
}
/// Gives each series its verdict, if this is a whole verification.
void judge_all(ProbeResult& result);

}  // namespace deepnorm
