#pragma once

#include <string>
#include <vector>

#include "audit/file/tensor_names.hpp"
#include "audit/observation.hpp"
#include "deepnorm/audit.hpp"

namespace deepnorm {

/// Reads the file of --names: a JSON object from globs to roles. Throws InputError.
std::vector<NameRule> read_name_rules(const std::string& path);

/// Gives each tensor the role of the longest glob that matches it, and returns notes for the user.
/// Throws InputError for an unknown role, or if two globs of one length disagree on a tensor.
std::vector<Remark> apply_name_rules(const std::vector<NameRule>& rules,
                                     std::vector<ParsedTensor>& tensors);

}  // namespace deepnorm
