#pragma once

#include "deepnorm/plan.hpp"
#include "theory/names.hpp"

namespace deepnorm {

inline Spellings spellings(BaseInit::Kind) {
  return {"xavier|glorot", "pytorch", "fairseq",    "torch-layer", "torch-transformer",
          "normal",        "gpt2",    "kaiming|he", "t5",          "lecun"};
}

inline bool is_query_or_key(Role role) { return role == Role::query || role == Role::key; }
inline bool is_value(Role role) { return role == Role::value || role == Role::cross_value; }
inline bool is_attention_input(Role role) { return is_query_or_key(role) || is_value(role); }
inline bool is_feed_forward(Role role) { return role == Role::up || role == Role::down; }
/// The matrix that writes to the residual stream.
inline bool ends_branch(Role role) { return !is_attention_input(role) && role != Role::up; }

/// A matrix's name in a plan: its role's, with cross-attention's query and key told apart.
inline std::string plan_name(Role role, bool cross) {
  return (cross && is_query_or_key(role) ? "cross_" : "") + name_of(role);
}

}  // namespace deepnorm
