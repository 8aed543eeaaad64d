#pragma once

#include <string>
#include <vector>

#include "deepnorm/probe.hpp"
#include "formats/json_field.hpp"

namespace deepnorm {

/// A shard's JSON holds its own trials of every point. Otherwise, only complete points are shown.
Json probe_json(const ProbeResult& result);
std::string probe_text(const ProbeResult& result, bool colour);
std::string probe_csv(const ProbeResult& result);

/// The settings of a saved result of measure or verify.
ProbeSettings read_probe_settings(const JsonField& settings);

/// The slope that theory gives a series, if it covers it.
std::optional<double> predicted_slope(const ProbeResult& result, const Series& series);

/// Joins the saved shards of one run into its whole result. Throws an InputError that names any
/// shard that is missing, repeated, cut short or from another run.
ProbeResult merge_shards(const std::vector<std::string>& paths);

}  // namespace deepnorm
