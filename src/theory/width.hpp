#pragma once

// How a learning rate follows the width. docs/scaling.md has the rules and their sources.

#include <cmath>

#include "theory/optimizers.hpp"

namespace deepnorm {

/// How Muon scales an orthogonal step: torch.optim.Muon's default, or to an rms of 0.2 as Adam's.
enum class MuonScaling { original, match_rms_adamw };
inline Spellings spellings(MuonScaling) { return {"original", "match_rms_adamw"}; }

/// For a matrix whose inputs are `ratio` times the base's. A step adds up over its inputs.
inline double rate_for_inputs(double ratio, std::optional<MuonScaling> muon = {}) {
  return !muon ? 1 / ratio : *muon == MuonScaling::original ? 1 : 1 / std::sqrt(ratio);
}

}  // namespace deepnorm
