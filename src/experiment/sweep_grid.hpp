#pragma once

#include "deepnorm/sweep.hpp"

namespace deepnorm {

/// The result of these settings before any run. Throws InputError if they are bad.
SweepResult plan_sweep(SweepSettings settings);

/// The probe that centres the grids: the same stacks, with the probe's own batch and trials.
ProbeSettings centring_probe(const SweepSettings& settings);
/// Gives each point its grid.
void centre_grids(SweepResult& result, const ProbeResult& probe);

/// The indices of the point's runs that belong to the shard.
std::vector<std::int64_t> trainings_of_shard(const SweepResult& result, std::size_t series,
                                             std::size_t point, const Shard& shard);

}  // namespace deepnorm
