#pragma once

// Holds an observed model to a recipe. Each function needs the observation's model.

#include <map>

#include "audit/traced/observation.hpp"
#include "deepnorm/audit.hpp"

namespace deepnorm {

// The forward pass: forward.cpp.

/// "x = norm(2.21 * x + f(x))".
std::string residual_line(const Residual& residual);
/// `training` is the same model in train mode.
void audit_forward(const Observation& seen, const Observation& training, WeightAudit& audit);
/// Throws an InputError that shows the line to write, unless the model has the recipe's sites.
void require_sites(const Observation& seen, const Constants& constants, const Recipe& recipe);

/// What must multiply a sublayer's branch, and its input, on top of what does now.
struct Correction {
  double branch = 1;
  double input = 1;
};
/// For every sublayer in order. Throws as require_sites does if no hook can do it.
std::vector<Correction> corrections(const Observation& seen, const Constants& constants,
                                    const Recipe& recipe);

/// Why the stack's input is too small for the recipe's branch multiplier to work; or empty.
std::string doubt_about_input(const SeenStack& stack, const Recipe& recipe);

// The weights: tensors.cpp.

/// Whether a gain or a learning rate depends on a tensor's role, so that every role must be known.
bool needs_roles(const Constants& constants);
void audit_tensors(const Observation& seen, const AuditOptions& options, WeightAudit& audit);

/// A tensor's fresh values are N(mean, deviation²).
struct Draw {
  double mean = 0;
  double deviation = 0;
};
/// For every tensor in order; empty for one that stays. Throws InputError if they look trained.
std::vector<std::optional<Draw>> draws(const Observation& seen, const Constants& constants,
                                       const BaseInit& base);

// The optimizer: groups.cpp.

struct ParameterRate {
  /// "decoder.matrices", or "outside".
  std::string group = "outside";
  double multiplier = 1;
  double epsilon_multiplier = 1;
  /// A matrix of the layers, as against a vector, an embedding or a head.
  bool is_hidden_matrix = false;
  bool decays = false;
};
/// By name, for the parameters that are trained. One with several roles takes the lowest rate.
std::map<std::string, ParameterRate> parameter_rates(const Observation& seen,
                                                     const Constants& constants,
                                                     Optimizer optimizer);

struct SeenOptimizer {
  struct Member {
    std::string name;
    double learning_rate = 0;
    /// NaN if it has none.
    double epsilon = 0;
  };
  /// Empty if the rules know no such optimizer.
  std::optional<Optimizer> kind;
  std::string title;
  std::vector<Member> members{};
};
/// `learning_rate` is the one that the multipliers apply to.
void audit_groups(const Observation& seen, const std::vector<SeenOptimizer>& optimizers,
                  std::optional<double> learning_rate, WeightAudit& audit);

/// Adds the name to an equal finding, or else adds the finding.
void add_finding(WeightAudit& audit, WeightFinding finding, const std::string& name);

}  // namespace deepnorm
