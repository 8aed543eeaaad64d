#pragma once

// The one rule that carries a tuned model's settings to a wider and deeper one, with another batch
// and more tokens. docs/launch.md has it in words, and docs/evidence.md its sources.

#include "deepnorm/constants.hpp"
#include "theory/optimizers.hpp"

namespace deepnorm {

inline Spellings spellings(MuonScaling) { return {"original", "match_rms_adamw"}; }
inline Spellings spellings(Transfer) { return {"none", "reach", "own", "mup", "depth_mup"}; }

struct TransferRule {
  Transfer transfer = Transfer::none;
  Optimizer optimizer = Optimizer::adam;
  MuonScaling muon = MuonScaling::original;

  [[nodiscard]] bool is_mup() const {
    return transfer == Transfer::mup || transfer == Transfer::depth_mup;
  }
};

/// Tokens in one step, and in the whole run.
struct RunSize {
  double batch = 1;
  double tokens = 1;
};

/// What a tensor is.
struct TensorPart {
  bool is_embedding = false;
  bool is_head = false;
  /// The last norm before a head that is tied to the embeddings.
  bool is_before_tied_head = false;
  /// A branch's last matrix or bias, or the gain of a norm after them.
  bool ends_branch = false;
  bool takes_muon = false;
};

/// The target's numbers over the base's.
struct Ratios {
  /// Of what this tensor's product sums over.
  double inputs = 1;
  double width = 1;
  /// Of its stack's sublayers.
  double depth = 1;
  /// Of the parameters in all the layers' matrices, and the part of that which depth gives.
  double parameters = 1;
  double parameters_by_depth = 1;
  /// Of a multiplier that the forward pass has on the logits, and of one on this matrix itself.
  double logits = 1;
  double on_matrix = 1;
  /// The base's run, and the target's.
  std::optional<std::pair<RunSize, RunSize>> runs{};
};

/// What a scheme's own formulas in depth give this tensor. `own` has none.
struct SchemeFactors {
  double lr = 1;
  double epsilon = 1;
  double gain = 1;
  /// The multipliers that its values stand in for: on a branch, and on attention's logits.
  double branch = 1;
  double query = 1;
};

/// A multiplier, by its reasons.
struct Reasons {
  double width = 1;
  double depth = 1;
  double run = 1;
  /// What the base had already. The rule leaves it at 1.
  double base = 1;

  [[nodiscard]] double total() const { return width * depth * run * base; }
  Reasons operator*(const Reasons& b) const {
    return {width * b.width, depth * b.depth, run * b.run};
  }
  Reasons operator/(const Reasons& b) const {
    return {width / b.width, depth / b.depth, run / b.run};
  }
  bool operator==(const Reasons&) const = default;
};

struct Factors {
  Reasons values{};
  Reasons lr{};
  Reasons epsilon{};
  Reasons decay{};
  /// The multiplier that the values and the steps stand in for.
  double absorbed = 1;
};

Factors factors_for(const TransferRule& rule, const TensorPart& kind, const Ratios& ratios,
                    const SchemeFactors& scheme = {});
/// Of the learning rate times the weight decay.
Reasons decay_per_step(const TransferRule& rule, const Ratios& ratios);

/// Throws InputError if the rule has no multipliers for its optimizer.
void require_rule(const TransferRule& rule, bool has_runs = false);
void require_rule_for(const Recipe& recipe, Optimizer optimizer);

/// The power of the width in the reach of a matrix or a vector, at one learning rate. A matrix adds
/// up its step over its inputs. Its entries fall as the width's root, and so do Muon's steps on it
/// and, under a head of N(0, 1/width), every gradient.
inline double width_power(Optimizer optimizer, bool is_matrix) {
  const OptimizerRow row = row_of(optimizer);
  const double of_vector = 0 - row.gradient_power / 2;
  if (!is_matrix) return of_vector;
  return optimizer == Optimizer::muon ? 0.5 : 1 + of_vector - row.weight_power / 2;
}

// The rule for a stack's groups, as the calculator and the simulator have them:
// transfer_groups.cpp.

/// What the matrices sum over. One that is not known is taken to keep its ratio to the width.
struct Widths {
  std::int64_t model = 1;
  std::optional<std::int64_t> ffn{};
  /// Of all the heads together.
  std::optional<std::int64_t> attention{};
};
inline Widths widths_of(const Shape& shape) {
  return {shape.width, shape.ffn, shape.heads * shape.size_of_head()};
}

/// What a base's config says beyond a recipe.
struct StatedBase {
  PerSide<std::optional<Widths>> widths{};
  /// The model's over the base's, in the layers' matrices.
  std::optional<double> parameters{};
};

/// For derive(), once the constants have the scheme's own formulas.
void add_depth_rule(const Model& model, const Recipe& recipe, Constants& constants);
/// derive()'s constants, with the multipliers from the recipe's base width, if it has one.
/// Throws InputError for a convolution branch.
Constants widened(Constants constants, const Model& model, const Recipe& recipe,
                  const PerSide<Widths>& widths, MuonScaling muon = MuonScaling::match_rms_adamw,
                  const StatedBase& stated = {});

}  // namespace deepnorm
