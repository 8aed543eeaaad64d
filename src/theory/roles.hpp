#pragma once

#include <utility>

#include "deepnorm/model.hpp"
#include "deepnorm/scheme.hpp"

namespace deepnorm {

inline bool is_query_or_key(Role role) { return role == Role::query || role == Role::key; }
inline bool is_value(Role role) { return role == Role::value || role == Role::cross_value; }
inline bool is_attention_input(Role role) { return is_query_or_key(role) || is_value(role); }
inline bool is_feed_forward(Role role) { return role == Role::up || role == Role::down; }
/// The matrix that writes to the residual stream.
inline bool ends_branch(Role role) { return !is_attention_input(role) && role != Role::up; }

inline Group group_of_weight(Role role) {
  return is_query_or_key(role) ? Group::query_key : Group::matrices;
}

inline bool holds_matrices(Group group) {
  return group == Group::matrices || group == Group::query_key;
}

/// The theorems' v and w: the two matrices that a branch's output passes through.
inline std::pair<Role, Role> matrix_roles(Branch branch) {
  if (branch == Branch::attention) return {Role::value, Role::output};
  if (branch == Branch::cross_attention) return {Role::cross_value, Role::cross_output};
  return {Role::up, Role::down};
}

}  // namespace deepnorm
