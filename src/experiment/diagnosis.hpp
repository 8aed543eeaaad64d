#pragma once

#include <cmath>

#include "deepnorm/training.hpp"
#include "theory/names.hpp"

namespace deepnorm {

inline Spellings spellings(Diagnosis) { return {"learned", "learning", "stalled", "diverged"}; }

inline double chance_loss() { return std::log(static_cast<double>(task_symbols)); }

inline Diagnosis diagnose(double final_loss) {
  const double share = final_loss / chance_loss();
  if (share < 0.1) return Diagnosis::learned;
  if (share <= 0.9) return Diagnosis::learning;
  return share <= 2 ? Diagnosis::stalled : Diagnosis::diverged;
}

}  // namespace deepnorm
