#include <algorithm>
#include <cmath>
#include <numeric>

#include "observation/absorption.hpp"
#include "planning/comparison.hpp"
#include "planning/freshness.hpp"
#include "support/lists.hpp"
#include "support/numbers.hpp"
#include "theory/coverage.hpp"

namespace deepnorm {
namespace {

bool is_post_norm(const Observation& seen) {
  return !seen.stacks.empty() && seen.stacks.back().sublayers.back().residual.sites.sum;
}

double size_of(const SeenTensor& tensor) {
  return std::accumulate(tensor.stored_shape.begin(), tensor.stored_shape.end(), 1.0,
                         [](double size, std::int64_t n) { return size * static_cast<double>(n); });
}

/// The forward pass's own b/α at the top of a stack. One that is learned follows no rule of depth.
std::optional<double> branch_over_alpha(const SeenStack& stack) {
  const SeenSublayer& top = stack.sublayers.back();
  const double value = top.residual.branch / top.residual.alpha;
  return std::isnan(value) || top.has_layer_scale ? std::nullopt : std::optional(value);
}

class TracedPlanner {
 public:
  explicit TracedPlanner(const PlanRequest& request) : request_(request), both_(request.document) {}

  TracedPlan run() {
    choose_recipe();
    ModelPlan plan = begin();
    const Observation& tuned = both_.tuned();
    absorbed_.assign(tuned.tensors.size(), 1);
    if (!is_relative_) absorbed_ = fit_scheme(tuned, recipe_, plan);
    for (const Match& pair : both_.pairs) plan.tensors.push_back(planned(pair));
    remark_on_uses(plan);
    if (both_.base) {
      add_relative_values(both_, rule_, std::bind_front(&TracedPlanner::scaling_of, this), plan);
    } else if (tuned.saw(Aspect::weights)) {
      add_own_values(plan);
    }
    const bool has_run = both_.has_base_stepped || looks_trained(tuned);
    for (const auto& [name, field] : request_.document["buffers"].members()) {
      // One that is saved with the weights may be a run's state that is changed outside `forward`.
      const Look look = read_look(field);
      if (!look.is_blank_buffer() && !(has_run && field["saved"].boolean()))
        plan.buffers[name] = look.traits;
    }
    return {plan, model_, recipe_};
  }

 private:
  void choose_recipe() {
    const Scheme fitting = scheme_named(is_post_norm(both_.tuned()) ? "deepnorm" : "own");
    const Scheme scheme = request_.scheme.value_or(both_.base ? fitting : Recipe{}.scheme);
    const bool is_own = is_own_rule(scheme);
    if (both_.has_named_ends && !is_own)
      throw InputError("last_matrices is for the scheme own. Leave one of them out.");
    const bool has_sizes = request_.document["has_base_sizes"].boolean();
    is_relative_ =
        both_.base || scheme.name == "own" || (is_own && has_sizes && scheme.gain == Scheme{}.gain);
    if (is_relative_) require_readable(scheme, has_sizes);
    if (!both_.model.model) throw refusal_to_guess(both_.model.obstacles());
    if (both_.base) {
      // A lone stack's side may show only in a mask, which a model with no values lacks.
      model_ = *both_.base->model;
      for (std::size_t s = 0; s < both_.model.stacks.size(); ++s)
        model_.stacks[both_.base->stacks[s].side] = both_.model.stacks[s].stack;
      recipe_ = {.scheme = is_own ? scheme_named("own") : scheme, .base = both_.base->model};
    } else {
      model_ = *both_.model.model;
      recipe_ = request_.recipe_for(model_);
    }
    rule_ = {transfer_of(recipe_.scheme), request_.optimizer, request_.muon.value_or(rule_.muon)};
    if (!is_relative_ && is_own && !has_sizes) rule_.transfer = Transfer::none;
    constants_ = derive(model_, recipe_);
    of_base_ = derive(recipe_.base.value_or(model_), recipe_);
  }

  /// Only what the plan at hand needs is in the way.
  void require_readable(const Scheme& scheme, bool has_sizes) {
    const Observation& tuned = both_.tuned();
    std::vector<std::string> reasons;
    reasons.reserve(tuned.findings.size());
    for (const Finding& finding : tuned.findings) reasons.push_back(finding.message);
    if (!is_own_rule(scheme)) {
      reasons =
          tuned.obstacles({"uneven_multiplier", "hidden_norm", "large_epsilon", "uneven_norms"});
      if (reasons.empty() && !both_.has_stacks()) reasons = both_.model.obstacles();
      if (!has_relative_depth(scheme))
        remark_on_unknown_roles(reasons, tuned.names_with(Purpose::unknown));
      if (!reasons.empty() && !is_post_norm(tuned))
        reasons.emplace_back("The scheme own needs no roles.");
    }
    std::vector<std::string> shared = tuned.names_where(&SeenTensor::is_shared_matrix);
    for (const Match& pair : both_.pairs) {
      if (pair.is_sliced && is_own_rule(scheme)) std::erase(shared, pair.like);
    }
    remark_on_shared_weights(reasons, shared);
    if (!reasons.empty()) throw refusal_to_guess(reasons);
    if (!is_own_rule(scheme) && scheme.norm_sites.sum != is_post_norm(tuned)) {
      throw InputError(fmt::format(
          "the base's norms are not where {} has them. Leave the scheme out, or use {}.",
          scheme.name, is_post_norm(tuned) ? "deepnorm" : "own"));
    }
    if (both_.has_named_ends || !both_.has_stacks())
      both_.use_streams(has_sizes || request_.document["depth_differs"].boolean());
  }

  [[nodiscard]] std::size_t stack_of(const SeenTensor& tensor) const {
    const std::vector<SeenStack>& stacks = both_.tuned().stacks;
    return stacks.size() > 1 && tensor.side == stacks.front().side ? 0 : stacks.size() - 1;
  }

  [[nodiscard]] double width_ratio(std::size_t s) const {
    const std::int64_t width = both_.model.stacks[s].width;
    return quotient(width,
                    both_.base ? both_.base->stacks[s].width : recipe_.base_width.value_or(width));
  }

  /// What the forward passes themselves do about the depth.
  [[nodiscard]] double multiplier_ratio(std::size_t s) const {
    if (!both_.base) return 1;
    const auto base = branch_over_alpha(both_.base->stacks[s]);
    const auto own = branch_over_alpha(both_.model.stacks[s]);
    return base && own && *own / *base > 0 ? *own / *base : 1;
  }

  /// Without a base, all sizes in the layers keep their ratio to the width, unless they are given.
  [[nodiscard]] double inputs_ratio(const Match& pair, const SeenTensor& tensor) const {
    const auto [base, own] = pair.fan_in;
    if (both_.base) return base > 0 && own > 0 ? own / base : 1;
    const auto given =
        tensor.matrix.role == Role::down ? recipe_.base_ffn : recipe_.base_attention_width;
    if (given && tensor.is_last_matrix() && !both_.uses_streams)
      return own / static_cast<double>(*given);
    const bool grows = tensor.is_in_layer
                           ? own > 1 && !pair.is_depthwise
                           : own == static_cast<double>(both_.model.stacks.back().width);
    return grows ? width_ratio(stack_of(tensor)) : 1;
  }

  ModelPlan begin() {
    const Model base = recipe_.base.value_or(model_);
    const std::size_t last = both_.model.stacks.size() - 1;
    whole_ = {.width = width_ratio(last),
              .parameters_by_depth = quotient(model_.sublayers(), base.sublayers()),
              .runs = request_.runs};
    ModelSize small{base.depth(),
                    both_.base ? both_.base->stacks[last].width
                               : recipe_.base_width.value_or(both_.model.stacks[last].width)};
    ModelSize large{model_.depth(), both_.model.stacks[last].width};
    const auto count = [](const Observation& seen, ModelSize& size) {
      double in_layers = 0;
      size.parameters = 0;
      for (const Entries entries : parameters_in(seen)) {
        const SeenTensor& tensor = entries.front();
        *size.parameters += size_of(tensor);
        if (tensor.is_in_layer && !tensor.is_vector()) in_layers += size_of(tensor);
      }
      return std::max(in_layers, 1.0);
    };
    const double own = count(both_.model, large);
    whole_.parameters = both_.base ? own / count(*both_.base, small)
                                   : whole_.parameters_by_depth * whole_.width * whole_.width;
    ModelPlan plan = begin_plan(recipe_.scheme, rule_, small, large, whole_);
    if (!recipe_.base && !recipe_.base_width && !request_.runs) {
      plan.base_size.reset();
      plan.single.reset();
    }
    plan.is_relative = is_relative_;
    if (request_.muon || whole_.width != 1) plan.muon = rule_.muon;
    for (std::size_t s = 0; both_.base && !both_.uses_streams && s <= last; ++s) {
      plan.branch_over_alpha[both_.base->stacks[s].side] = branch_over_alpha(both_.model.stacks[s]);
      if (is_close(multiplier_ratio(s), 1)) continue;
      plan.notes.push_back(fmt::format(
          "The forward pass multiplies each branch by {:.4g} times what the base's does, and the "
          "plan does not do that again.",
          multiplier_ratio(s)));
    }
    if (both_.base && rule_.transfer != Transfer::own &&
        request_.has_absorbed(*both_.base, recipe_))
      base_absorbed_ = absorption(*both_.base, of_base_).factors;
    return plan;
  }

  /// µP divides attention's logits by the head size, and not by its root.
  [[nodiscard]] double query_factor(const Match& pair, const SeenTensor& tensor) const {
    const SeenTensor& own = both_.own(pair).front();
    // A fused matrix has one rate.
    if (!rule_.is_mup() || tensor.purpose != Purpose::matrix || tensor.matrix.role != Role::query ||
        tensor.axis || own.places.empty())
      return 1;
    const SeenSublayer& small = both_.base->sublayer(tensor.places.front());
    const SeenSublayer& large = both_.model.sublayer(own.places.front());
    const double factor = std::sqrt(quotient(small.head_size, large.head_size)) *
                          small.logit_scale / large.logit_scale;
    return small.has_qk_norm || !(factor > 0) || is_close(factor, 1) ? 1 : factor;
  }

  [[nodiscard]] Scaling scaling_of(const Match& pair, const SeenTensor& tensor) const {
    const std::size_t s = stack_of(tensor);
    const Side side = both_.tuned().stacks[s].side;
    Scaling own{kind_of(both_.tuned(), tensor, rule_.optimizer), whole_};
    own.kind.takes_muon = pair.takes_muon.value_or(own.kind.takes_muon);
    own.ratios.width = width_ratio(s);
    own.ratios.inputs = inputs_ratio(pair, tensor);
    const double depth = both_.uses_streams && both_.base && pair.layers[0] > 0
                             ? pair.layers[1] / pair.layers[0]
                             : quotient(model_.stack(side).sublayers(),
                                        recipe_.base.value_or(model_).stack(side).sublayers());
    // A multiplier in the forward pass does the rule's work already.
    const double written =
        both_.uses_streams ? pair.multiplier[1] / pair.multiplier[0] : multiplier_ratio(s);
    own.ratios.depth = depth_beside(depth, written);
    if (!is_relative_) own.scheme.branch = absorbed_.at(&tensor - both_.model.tensors.data());
    if (!both_.base) return own;
    own.kind.is_head |= pair.is_head && !pair.is_looked_up && rule_.transfer == Transfer::own;
    own.kind.is_before_tied_head &= both_.model.stacks.back().tied_head.has_value();
    const Match& head = own.kind.is_before_tied_head ? tied_head() : pair;
    own.ratios.logits = head.multiplier[1] / head.multiplier[0];
    own.ratios.on_matrix = pair.on_matrix;
    if (rule_.transfer == Transfer::own || tensor.places.empty()) return own;
    const auto& carriers = both_.base->sublayer(tensor.places.front()).branch_carriers;
    const double more = more_on_branch(of_base_[side], constants_[side]) / multiplier_ratio(s);
    if (std::ranges::count(carriers, tensor.name) > 0 && std::abs(more - 1) >= check_tolerance / 2)
      own.scheme.branch = more;
    own.scheme.query = query_factor(pair, tensor);
    const Role role = tensor.purpose == Purpose::matrix ? tensor.matrix.role : Role::query;
    if (tensor.purpose == Purpose::matrix)
      own.scheme.gain = constants_[side].gain[role] / of_base_[side].gain[role];
    return own;
  }

  [[nodiscard]] const Match& tied_head() const {
    return *std::ranges::find(both_.pairs, both_.model.stacks.back().tied_head.value().table,
                              &Match::name);
  }

  [[nodiscard]] ParameterPlan planned(const Match& pair) const {
    const Entries like = both_.like(pair);
    const SeenTensor& tensor = both_.own(pair).front();
    ParameterPlan own =
        plan_parameter(both_.tuned(), like, rule_, constants_,
                       std::bind_front(&TracedPlanner::scaling_of, this, std::cref(pair)));
    own.name = tensor.name;
    own.aliases = tensor.aliases;
    own.shape = tensor.stored_shape;
    own.layer = !own.side ? 0 : tensor.places.empty() ? pair.layer.value_or(0) : tensor.layer;
    own.tuned = pair.tuned;
    // The base's learning rate goes with whatever multipliers the base had, so those stay.
    const bool is_seen = !pair.inherited && !base_absorbed_.empty() && !like.front().places.empty();
    const double held = is_seen ? base_absorbed_.at(like.data() - both_.base->tensors.data())
                                : pair.inherited_absorbed;
    Factors& factors = own.factors.value();
    own.absorbed *= held;
    if (held != 1 && own.side && own.group.find(".absorbed") == std::string::npos)
      own.group.insert(std::min(own.group.find('.', own.group.find('.') + 1), own.group.size()),
                       ".absorbed");
    if (pair.tuned) {
      if (pair.tuned->decay > 0 && own.step.decay == 0) {
        own.step = multipliers_of(factors, rule_.optimizer, true);
        if (own.group.ends_with(".no_decay")) own.group.erase(own.group.rfind('.'));
      }
    }
    const StepMultipliers old = pair.inherited.value_or(absorbing(rule_.optimizer, held));
    own.step *= old;
    std::tie(factors.lr.base, factors.epsilon.base, factors.decay.base) =
        std::tie(old.lr, old.epsilon, old.decay);
    return own;
  }

  void remark_on_uses(ModelPlan& plan) const {
    std::vector<std::string> idle;
    std::vector<std::string> unknown;
    for (const Match& pair : both_.pairs) {
      const SeenTensor& like = both_.like(pair).front();
      if (pair.fan_in[1] > 0 || like.is_vector() || !like.is_trainable) continue;
      const bool is_resized = both_.base ? like.stored_shape != both_.own(pair).front().stored_shape
                                         : whole_.width != 1;
      if (is_relative_ && like.is_in_layer && (is_resized || whole_.parameters != 1)) {
        idle.push_back(pair.name);
      } else if (is_resized) {
        unknown.push_back(pair.name);
      }
    }
    if (!idle.empty()) {
      throw InputError(fmt::format(
          "no matrix product of PyTorch's reads {}, so their inputs are not known. Give an example "
          "that reaches them, turn custom kernels off for the plan, or freeze them.",
          some_of(idle)));
    }
    remark_on(plan.warnings,
              "no matrix product of PyTorch's reads {} on this example, so they get no factor for "
              "their width. If they are trained, give an example that reaches them.",
              unknown);
    const auto has_inherited = [](const ParameterPlan& own) { return own.factors->lr.base != 1; };
    if (std::ranges::any_of(plan.tensors, has_inherited))
      plan.notes.emplace_back(
          "The base was tuned with multipliers of its own, and the plan keeps them.");
    const bool has_width = std::ranges::any_of(both_.pairs, [&](const Match& pair) {
      return inputs_ratio(pair, both_.like(pair).front()) != 1;
    });
    if (has_width && rule_.optimizer != Optimizer::adam && rule_.optimizer != Optimizer::muon) {
      throw InputError(fmt::format(
          "there is no rule in width for {} on a model's own initial values. Use Adam or Muon, or "
          "draw the model as deepnorm-calc plan says and take its multipliers.",
          title_of(rule_.optimizer)));
    }
  }

  /// Without a base, the model shows how its own code starts it.
  void add_own_values(ModelPlan& plan) const {
    for (std::size_t i = 0; i < both_.pairs.size(); ++i) {
      Moments all;
      for (const SeenTensor& entry : both_.own(both_.pairs[i])) {
        plan.tensors[i].may_be_zero |= is_mostly_zero(entry.moments.at(0));
        all += entry.moments.at(0);
      }
      plan.tensors[i].starts_constant = is_constant(all);
    }
    if (!is_relative_) add_scheme_values(both_.model, recipe_, plan);
  }

  const PlanRequest& request_;
  Comparison both_;
  Model model_;
  Recipe recipe_;
  TransferRule rule_;
  Constants constants_;
  Constants of_base_;
  /// Its numbers are relative to a tuned model's, whatever that model's form.
  bool is_relative_ = false;
  /// What all tensors share.
  Ratios whole_;
  /// For each entry of the model, and of the base.
  std::vector<double> absorbed_;
  std::vector<double> base_absorbed_;
};

}  // namespace

TracedPlan plan_traced(const PlanRequest& request) { return TracedPlanner(request).run(); }

}  // namespace deepnorm
