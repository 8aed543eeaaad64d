#pragma once

// What deepnorm.torch saw when it ran a model. src/python/deepnorm/torch/_observation.py writes it.

#include <optional>
#include <string>
#include <vector>

#include "deepnorm/plan.hpp"
#include "formats/json_field.hpp"
#include "formats/moments.hpp"

namespace deepnorm {

/// x ← N_sum(α·x + b·N_output(f(c·N_input(x)))). A multiplier that is not one number is NaN.
struct Residual {
  NormSites sites{};
  double alpha = 1;
  double branch = 1;
  double input = 1;
};

struct SeenSublayer {
  std::string module;
  /// As in a pattern, or "other" for a branch that mixes tokens without softmax attention.
  std::vector<std::string> branches{};
  Residual residual{};
  /// The largest of its norms'.
  double epsilon = 0;
  /// From 0.
  std::int64_t layer = 0;
  /// 0 without attention.
  std::int64_t head_size = 0;
  std::optional<bool> is_causal{};
  bool has_qk_norm = false;
  /// In eval mode without gradients, PyTorch runs a stock layer in its place.
  bool is_bypassed = false;
  /// Whether a hook on some module's output can multiply the branch, and its input.
  bool can_scale_branch = false;
  bool can_scale_input = false;
};

struct SeenStack {
  Side side = Side::decoder;
  /// Empty if its attention does not show it. A lone stack's constants do not depend on its side.
  std::optional<bool> is_causal{};
  Stack stack{};
  std::int64_t width = 0;
  std::vector<SeenSublayer> sublayers{};
  /// NaN if it is not known.
  double input_rms = 1;
  /// The tables that its input is the sum of, if they serve nothing else.
  std::vector<std::string> embeddings{};
};

/// What a parameter does. All but the last four belong to a sublayer.
enum class Job {
  matrix,
  /// It only weighs experts, heads or positions, and so acts as query and key do.
  router,
  score_bias,
  inner_bias,
  last_bias,
  norm,
  /// The gain of a norm on queries or keys, or one number for a whole norm.
  temperature,
  shift,
  unknown,
  embedding,
  outer_norm,
  outside,
  unreached
};
inline Spellings spellings(Job) {
  return {"matrix", "router",  "score_bias", "inner_bias", "last_bias", "norm",     "temperature",
          "shift",  "unknown", "embedding",  "outer_norm", "outside",   "unreached"};
}

/// A parameter, or those of its rows that have one role.
struct SeenTensor {
  struct Place {
    std::size_t stack = 0;
    std::size_t sublayer = 0;
  };
  std::string name;
  Job job = Job::unknown;
  /// For a matrix: its name in a plan, and its shape.
  std::string role{};
  MatrixSpec matrix{};
  std::vector<std::int64_t> stored_shape{};
  /// The sublayers that use it.
  std::vector<Place> places{};
  bool is_trained = true;
  bool is_in_layer = false;
  bool is_slice = false;
  /// A norm's mean gain as it acts, whether it is stored so or as 1 + w.
  double gain = 1;
  /// One for each expert. Empty unless the weights were measured.
  std::vector<Moments> moments{};

  [[nodiscard]] bool is_vector() const;
};

struct Observation {
  std::vector<SeenStack> stacks{};
  /// Empty unless the stacks are one, or an encoder and its decoder.
  std::optional<Model> model{};
  std::vector<SeenTensor> tensors{};
  /// What could not be worked out about the stacks, in words.
  std::vector<std::string> puzzles{};
  /// Where a multiplier lies inside a branch, in words. Only schemes that need roles mind that.
  std::string inner_factors{};
  bool is_finite = true;

  [[nodiscard]] const SeenSublayer& sublayer(const SeenTensor::Place& place) const {
    return stacks.at(place.stack).sublayers.at(place.sublayer);
  }
};

Observation read_observation(const JsonField& document);

/// The parameters of the layers that have no known role, in words; empty if there are none.
std::string unknown_roles(const Observation& seen);
/// The matrices outside the layers that the output does not depend on, likewise.
std::string unreached_matrices(const Observation& seen);
/// "'a', 'b' and 3 more".
std::string some_of(std::vector<std::string> names);

}  // namespace deepnorm
