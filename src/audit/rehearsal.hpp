#pragma once

// What a few real steps on copies of a model showed. A number that was not measured is NaN.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace deepnorm {

struct RehearsedLayer {
  std::string name;
  double stream_rms = 0;
  double gradient_rms = 0;
  /// Of the squared change of the output in the first step. The layers' sum to under 1.
  double update_share = 0;
  /// The standard deviation over a query's keys.
  double attention_logits = 0;
  double token_similarity = 0;
};

struct RehearsedTensor {
  std::string name;
  /// Empty if the loss does not depend on it; false if its gradient was 0 in every step.
  std::optional<bool> has_gradient{};
  /// The rms in the last step.
  double gradient = 0;
  /// Lengths: its own, its first step's, and that of all steps together.
  double norm = 0;
  double first_step = 0;
  double all_steps = 0;
  /// Dot products: of the first step with the gradient, and of all steps with minus the weights.
  double loss_slope = 0;
  double shrinkage = 0;
  /// For 16 bits with no master weights: the share of its values with a gradient that changed.
  double changed = 0;
  double epsilon = 0;
  /// Another output than the loss has a gradient for it, or it only decides a choice such as top-k.
  bool may_be_idle = false;
};

/// The rms changes of the output when one sequence or one token of the input is changed.
struct Leak {
  double others = 0;
  double own = 0;
  /// What rounding alone may give.
  double rounding = 0;
};

struct Rehearsal {
  /// Before each step, and after the last.
  std::vector<double> losses{};
  /// Where the output is logits: the loss at chance, and what unknown labels would cost beyond it.
  double chance = 0;
  double excess_loss = 0;
  std::vector<RehearsedLayer> layers{};
  std::vector<RehearsedTensor> tensors{};
  std::optional<Leak> across_first_axis{};
  std::optional<Leak> across_second_axis{};
  std::optional<Leak> from_future{};
  /// Empty if nothing shows which axis holds a sequence's tokens.
  std::optional<std::int64_t> time_axis{};
  std::optional<bool> is_causal{};
  /// The modules with dropout on the residual stream.
  std::vector<std::string> stream_dropout{};
  /// Those with dropout that keeps under a quarter.
  std::vector<std::string> heavy_dropout{};
  /// The optimizer has taken steps before.
  bool is_resumed = false;
  /// Without that, the tokens are alike in any model, and query and key get no gradient.
  bool has_distinct_tokens = true;

  [[nodiscard]] bool has_steps() const { return losses.size() > 1; }
};

}  // namespace deepnorm
