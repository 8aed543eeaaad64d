#pragma once

#include <string_view>

#include "audit/layout.hpp"
#include "deepnorm/audit.hpp"

namespace deepnorm {

/// Tokens have an rms of 1, and a bias adds the same vector to all of them. At a quarter of that,
/// 16 sublayers add as much as the tokens hold.
inline constexpr double large_bias = 0.25;

/// Whether the norms of this `model_type` multiply by 1 + w, so that a fresh gain is stored as 0.
bool norms_add_one(std::string_view family);

/// Streams and judges all but the placed matrices: norm gains, biases, embeddings and heads, and
/// any tensor for NaN and infinity. The audit has its roles by now, and a target if it has a stack.
void judge_other_tensors(const Layout& layout, bool strict, WeightAudit& audit);

}  // namespace deepnorm
