#pragma once

#include "deepnorm/probe.hpp"
#include "support/names.hpp"

namespace deepnorm {

/// The result of these settings before any trial has run. Throws InputError if they are bad.
ProbeResult plan_probe(ProbeSettings settings, bool is_verification);

/// The rung at which no stack is shallower than the base's.
std::int64_t depth_of_base(const Model& model, const Model& base);

/// How many of each point's trials, from the first, also measure the groups' reaches.
std::int64_t trials_with_kinds(const ProbeSettings& settings);

/// The key of a point's random numbers. Each depth has its own, since the fit takes all trials as
/// independent. Schemes and widths share them, which sharpens a comparison.
std::uint64_t point_key(std::uint64_t seed, const Model& model);

/// Throws InputError if it is out of range.
void require_shard(const std::optional<Shard>& shard);
/// A shard's part of a point with this many trials. They are dealt in turn, so each shard gets its
/// part of every depth.
std::vector<std::int64_t> dealt_to(const Shard& shard, std::int64_t points_before,
                                   std::int64_t trials);
std::vector<std::int64_t> trials_of_shard(const ProbeResult& result, std::size_t series,
                                          std::size_t point, const Shard& shard);

}  // namespace deepnorm
