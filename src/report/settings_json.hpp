#pragma once

#include <string>

#include "deepnorm/probe.hpp"
#include "formats/json_field.hpp"

namespace deepnorm {

/// The most bytes in a saved result or shard.
inline constexpr std::size_t max_result_bytes = 256'000'000;

/// What begins every saved result: "schema", "command", "version", the "settings" that the probe
/// and the training run share, "backend" and "partial".
Json result_json(const std::string& command, const Simulation& simulation, Precision precision,
                 const BackendUsed& backend, bool partial);

/// The "command" of a saved result. Throws InputError if it is none, or of a later format.
std::string saved_command(const JsonField& document);
Simulation read_simulation(const JsonField& settings);
BackendUsed read_backend(const JsonField& backend);

}  // namespace deepnorm
