#pragma once

// What an audit or a plan has to say, as values. report/calculator/phrases.cpp has the words for
// each topic, and so shows which facts go with it.

#include <cstdint>
#include <exception>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "deepnorm/model.hpp"
#include "deepnorm/scheme.hpp"

namespace deepnorm {

/// x ← N_sum(α·x + b·N_output(f(c·N_input(x)))). A multiplier that is not one number is NaN.
struct Residual {
  NormSites sites{};
  double alpha = 1;
  double branch = 1;
  double input = 1;

  bool operator==(const Residual&) const = default;
};

enum class Topic {
  // clang-format off
  // Reading a file.
  unmatched_globs, ignored_tensors, missing_shards, missing_layers, partial_branch, second_norm,
  unplaced_matrix, unplaced_type, unplaced_shape, nothing_placed, little_placed, lone_decoder,
  own_pattern, other_depth, lone_stack, excerpt, lost_branch, unsure_depth, parallel_guess,
  whole_slices_by_head, whole_slices_in_blocks, nanogpt_layout, found_heads, spare_output_norm,
  named_output_norm, zero_vectors, gemma_gains, zero_gains, not_in_file, not_in_plan, wrong_shape,
  // Reading a trace.
  no_stack, many_stacks, foreign_term, uneven_norms, uneven_multiplier, hidden_norm, no_gradient,
  other_axis, reordered_stream, inner_factor, outside_stack, unknown_operation, unregistered,
  coarse_stream, no_activation,
  large_epsilon, unknown_role, idle_in_layer, unreached, shared_weights, other_sublayers,
  unseen_gradients, unseen_forward,
  // The forward pass.
  alpha_in_preln, output_norm, inner_norm, norm_sites, no_last_norm, wrong_residual, wrong_branch,
  wrong_input, alpha_missing, alpha_on_branch, alpha_twice, acts_as_alpha, same_base, override_forward,
  output_not_finite, wrong_input_size, unknown_input, unknown_form, absorbed_form, scheme_warning,
  // The matrices.
  matrix_not_finite, constant_matrix, off_centre, copies, repeated_shards, dead_part, outliers, gains_by_layer, too_few_values,
  looks_trained, not_scaled, query_key_scaled, sign_flipped, scaled_twice, wrong_gain,
  beta_on_variance, fused_shape, unscaled_at_any_depth, scattered, other_base, is_unscaled,
  value_unscaled, is_by_layer, is_root, or_else, is_for_depth, known_slip, redraw_at_gain,
  redraw_at_layer, redraw_stack, redraw_slices, keep_base, name_base, give_pattern, fused_base,
  only_strict,
  // The other tensors.
  tensor_not_finite, gain_constant, gain_spread, gain_is_offset, gain_may_be_offset, large_bias,
  unusual_bias, constant_table, huge_tensor, outer_scaled, maybe_scaled, wrong_rms, tied_logits,
  apply_redraws,
  // The optimizer.
  unknown_optimizer, other_optimizer, uneven_outer_rates, one_multiplier, rates_checked, wrong_rate,
  stored_rate, give_base, wrong_decay, unscaled_epsilon, still_grows, no_group, two_groups, frozen,
  muon_on_table,
  // A rehearsal.
  loss_not_finite, gradient_not_finite, step_not_finite, still_layers, slow_adapter,
  high_first_loss, climbs, overshoots, no_progress, huge_step,
  lost_steps, without_gradient, unused, decay_dominates, epsilon_dominates, saturated_attention,
  mixed_sequences, unknown_time_axis, sees_future, stream_dropout, heavy_dropout, collapsed, stream_explodes,
  out_of_line, stream_leaps, memorized, not_stepped,
  // Making and applying a plan.
  other_sites, fitting_schemes, not_understood, cannot_absorb, layer_scale, idle_experts,
  kept_values, explicit_forward, scaled_embedding, shrunk_last_norm, untie_head, scaled_query,
  no_width_rule, try_measured, other_transfer, own_multiplier, width_multiplier, same_multiplier, trained_base,
  unknown_rows, other_multiplier, missing_last_norm, may_be_trained, cannot_tell_trained, uninitialized,
  // clang-format on
};

/// Where a remark holds, if not in every pass.
enum class Mode { any, eval, train, fast_path };

/// A list is of the user's names, which are quoted and cut short.
using Fact = std::variant<std::int64_t, double, std::string, std::vector<std::string>, Residual>;

struct Remark {
  Topic topic{};
  std::vector<Fact> facts{};
  Mode mode = Mode::any;

  bool operator==(const Remark&) const = default;
};

/// One of the user's names, as a fact.
inline Fact named(const std::string& name) { return std::vector{name}; }

/// What fails an audit. Its remark's topic gives the cause, and the fix unless it has its own.
struct Finding {
  Remark remark;
  Side side = Side::encoder;
  std::vector<std::string> tensors{};
  std::vector<std::string> roles{};
  std::optional<double> ratio{};
  std::vector<Remark> details{};
  std::vector<Remark> fixes{};
};

/// Why no plan is made, or applied.
struct Refusal : std::exception {
  explicit Refusal(std::vector<Remark> own) : reasons(std::move(own)) {}
  std::vector<Remark> reasons;
};

}  // namespace deepnorm
