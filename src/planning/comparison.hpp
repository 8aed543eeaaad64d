#pragma once

// A traced model beside its base, parameter by parameter.

#include <map>

#include "planning/planner.hpp"

namespace deepnorm {

/// How one of the model's parameters and its counterpart are used, whatever their roles.
struct Match {
  std::string name;
  /// The counterpart, and its name without a layer's or an expert's number.
  std::string like;
  std::string kind;
  /// What a product sums over, in the base and in the model: 1 if none reads it, and 0 if unknown.
  std::array<double, 2> fan_in{};
  /// What the forward pass multiplies a head's logits by, or a last matrix's output.
  std::array<double, 2> multiplier{};
  /// What the model's multiplies the matrix itself by, over what the base's does.
  double on_matrix = 1;
  /// The layers that write to its residual stream.
  std::array<double, 2> layers{};
  /// Its number in a list of modules.
  std::optional<std::int64_t> layer{};
  bool is_looked_up = false;
  bool is_head = false;
  /// It is a convolution that sums over a window and no channels.
  bool is_depthwise = false;
  bool writes_stream = false;
  /// Each product reads another part of it.
  bool is_sliced = false;
  /// What the counterpart has in the base's optimizer, and in a plan that it was tuned under.
  std::optional<Tuned> tuned{};
  std::optional<bool> takes_muon{};
  std::optional<StepMultipliers> inherited{};
  double inherited_absorbed = 1;
};

struct Comparison {
  explicit Comparison(const JsonField& document);

  /// Whether the sublayers of both were read, so that roles and stacks can be trusted.
  [[nodiscard]] bool has_stacks() const;
  /// In place of that, gives each one stack, and each tensor the role that its use shows. Throws
  /// InputError if the depth differs and a branch's last matrix is not known.
  void use_streams(bool depth_may_differ);

  [[nodiscard]] const Observation& tuned() const { return base ? *base : model; }
  /// The counterpart's entries, and the parameter's own.
  [[nodiscard]] Entries like(const Match& pair) const;
  [[nodiscard]] Entries own(const Match& pair) const { return own_.at(pair.name); }

  Observation model;
  std::optional<Observation> base;
  std::vector<Match> pairs;
  /// The user named the branches' last matrices.
  bool has_named_ends = false;
  bool has_base_stepped = false;
  bool uses_streams = false;

 private:
  void index();

  std::array<std::int64_t, 2> stream_widths_{};
  std::vector<std::string> layers_without_end_;
  std::map<std::string, Entries> own_;
  std::map<std::string, Entries> like_;
};

/// Gives a plan that is relative to the base its initial values, or under `own` the range in which
/// the model's own must lie. `scaling_of` is the one that the plan's steps were made with.
void add_relative_values(const Comparison& both, const TransferRule& rule,
                         const std::function<Scaling(const Match&, const SeenTensor&)>& scaling_of,
                         ModelPlan& plan);

}  // namespace deepnorm
