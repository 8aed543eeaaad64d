#pragma once

#include <optional>
#include <vector>

#include "deepnorm/probe.hpp"
#include "model/first_step.hpp"
#include "model/head.hpp"
#include "model/passes.hpp"

namespace deepnorm {

/// What a trial does once its weights and inputs are set.
struct StepSettings {
  Optimizer optimizer = Optimizer::sgd;
  Trained trained = Trained::matrices;
  std::optional<double> learning_rate{};
  Index classes = 64;
  /// As FirstStep takes them.
  int tile_threads = 0;
  double width_ratio = 1;
};

/// The groups that have a tensor to move.
std::vector<Group> moving_groups(const Network& network, Trained trained);

/// One batch of trials: a forward and a backward pass, then the tangent of the optimizer's first
/// step, or the step itself.
class StepProbe {
 public:
  /// run() calls `on_block` this many times for each block.
  static constexpr int visits = 3;

  StepProbe(Arena& arena, const Network& network, const StepSettings& settings, Tape tape);

  [[nodiscard]] const Passes& passes() const { return passes_; }
  [[nodiscard]] const Head& head() const { return head_; }
  /// ΔF/η after run(), or ΔF after a real step.
  [[nodiscard]] const Matrix& change() const { return moved_.output(); }

  /// Draws the stacks' inputs, the head and the labels.
  void draw_task(Backend& backend, const RandomStream& root) const;
  std::vector<Trial> run(Backend& backend, Weights& weights, const Passes::Visit& on_block);
  /// After run(), whose forward and backward passes it shares: gives its trials their reaches. It
  /// overwrites change().
  void add_reaches(Backend& backend, Weights& weights, const Passes::Visit& on_block,
                   std::vector<Trial>& trials);
  /// After run(), likewise: the rates of query and key when what their layers share cancels.
  std::vector<double> incoherent_rates(Backend& backend, Weights& weights,
                                       const Passes::Visit& on_block);

 private:
  /// For each trial, after the forward pass.
  std::vector<double> token_similarities(Backend& backend, Side side) const;
  void move_output(Backend& backend, Weights& weights, const Passes::Visit& on_block,
                   std::optional<Group> only = {}, bool alternates = false);
  /// For each trial, from a change of the output.
  std::vector<double> rates_of(Backend& backend, const Matrix& moved) const;
  /// The right side of Theorem 4.2 or 4.3 for each trial; NaN where they do not apply.
  std::vector<double> theorem_bounds(Backend& backend) const;

  const Network& network_;
  StepSettings settings_;
  Passes passes_;
  /// The tangents, or the values of the stepped model.
  Store moved_;
  FirstStep step_;
  Head head_;
  /// What the groups measured so far leave of the whole change.
  Matrix rest_;
  Matrix squares_;
  /// A row of the tokens' factors, and one of features for each group of tokens.
  Matrix token_factors_;
  Matrix group_sums_;
};

}  // namespace deepnorm
