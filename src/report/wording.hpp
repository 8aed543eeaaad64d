#pragma once

#include <string>

#include "deepnorm/probe.hpp"

namespace deepnorm {

/// "width 64, ffn 128, 2 heads, relu, layernorm; 4 sequences of 16 tokens".
std::string shape_text(const Simulation& simulation);
/// "simd (AVX2)".
std::string backend_text(const BackendUsed& backend, Precision precision);
/// "SGD on the weight matrices".
std::string step_text(const Simulation& simulation);
/// One line for each pattern, fixed constant or base depth that the titles do not show.
std::string particulars_text(const Simulation& simulation);

enum class Tone { good, bad, unsure };
/// `word` in green, red or yellow, if `colour` is set.
std::string toned(const std::string& word, Tone tone, bool colour);

}  // namespace deepnorm
