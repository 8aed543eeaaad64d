#pragma once

#include "deepnorm/probe.hpp"
#include "theory/names.hpp"

namespace deepnorm {

inline Spellings spellings(Verdict) { return {"bounded", "grows", "inconclusive"}; }

/// The result of these settings before any trial has run. Throws InputError if they are bad.
ProbeResult plan_probe(ProbeSettings settings, bool is_verification);

/// Which shard, from 1, runs a trial. Trials are dealt in turn, so each shard gets its part of
/// every depth.
inline std::int64_t shard_of(const ProbeResult& result, std::size_t series, std::size_t point,
                             std::int64_t trial, std::int64_t shards) {
  const auto points_before = static_cast<std::int64_t>(point * result.series.size() + series);
  return (points_before * result.settings.trials + trial) % shards + 1;
}

/// The verdict on complete points. `learning_rate` is that of a real step.
Judgement judge(const std::vector<Point>& points, std::optional<double> learning_rate,
                Precision precision);
/// Gives each series its verdict, if this is a whole verification.
void judge_all(ProbeResult& result);

}  // namespace deepnorm
