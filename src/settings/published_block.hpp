#pragma once

// The block that a config describes, in the simulator's terms. A bad key here stops nothing.

#include "settings/settings.hpp"

namespace deepnorm {

/// The query heads that share one key and value head.
std::int64_t heads_to_a_key(ModelConfig& config, Side side);
QkNorm published_qk_norm(ModelConfig& config, Side side);
/// The plainest built-in scheme with the model's norm sites. Null if the file does not give them,
/// or no scheme has them.
const Scheme* published_scheme(ModelConfig& config, Side side);

struct Difference {
  std::string model_has;
  std::string simulator_runs;
};

/// How the block of --config differs from `run`, other than in its widths.
std::vector<Difference> differences(Arguments& arguments, Side side, const Shape& simulated,
                                    Size size);

}  // namespace deepnorm
