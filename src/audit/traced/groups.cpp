#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <tuple>

#include "audit/mistakes.hpp"
#include "audit/traced/rules.hpp"
#include "deepnorm/check.hpp"
#include "deepnorm/growth.hpp"
#include "support/text.hpp"
#include "theory/optimizers.hpp"
#include "theory/roles.hpp"

namespace deepnorm {
namespace {

using Rates = std::map<std::string, ParameterRate>;

Group group_of(const SeenTensor& tensor) {
  switch (tensor.job) {
    case Job::matrix: return group_of_weight(tensor.matrix.role);
    case Job::router:
    case Job::score_bias: return Group::query_key;
    case Job::inner_bias: return Group::inner_bias;
    case Job::last_bias: return Group::last_bias;
    case Job::norm:
    case Job::temperature:
    case Job::shift: return Group::norm;
    default: return Group::matrices;  // Roles may be unknown only where the groups share one rate.
  }
}

/// The rate that the multipliers apply to. The parameters outside the stacks have it as it is.
double base_rate_of(const SeenOptimizer& optimizer, const Rates& rates, WeightAudit& audit) {
  std::map<double, std::int64_t> implied;
  std::set<double> outside;
  std::set<double> multipliers;
  for (const auto& member : optimizer.members) {
    const ParameterRate& rate = rates.at(member.name);
    if (rate.group == ParameterRate{}.group) {
      outside.insert(member.learning_rate);
    } else if (rate.multiplier > 0) {
      ++implied[member.learning_rate / rate.multiplier];
      multipliers.insert(rate.multiplier);
    }
  }
  if (outside.size() > 1)
    audit.notes.emplace_back("The parameters outside the stacks have different learning rates.");
  const auto votes = [&](double base) {
    std::int64_t count = 0;
    for (const auto& [rate, members] : implied) count += is_close(rate, base) ? members : 0;
    return count;
  };
  std::vector<double> candidates(outside.rbegin(), outside.rend());
  for (const auto& [rate, members] : implied) {
    if (outside.empty()) candidates.push_back(rate);
  }
  if (outside.empty() && multipliers.size() == 1 && *multipliers.begin() != 1) {
    audit.doubts.push_back(fmt::format(
        "All of {}'s parameters have one multiplier, so nothing shows whether it is applied. Give "
        "lr, the rate at the base depth.",
        optimizer.title));
  }
  const auto best = std::max_element(candidates.begin(), candidates.end(),
                                     [&](double a, double b) { return votes(a) < votes(b); });
  return best == candidates.end() ? 0 : *best;
}

void audit_rates(const SeenOptimizer& optimizer, const Rates& rates, double base,
                 WeightAudit& audit) {
  const AuditTarget& target = audit.target.value();
  audit.notes.push_back(fmt::format("{}'s rates were held to the multipliers for {} at lr {:.4g}.",
                                    optimizer.title, title_of(*optimizer.kind), base));
  std::vector<std::string> large_epsilon;
  for (const auto& [name, learning_rate, epsilon] : optimizer.members) {
    const ParameterRate& rate = rates.at(name);
    const bool is_outside = rate.group == ParameterRate{}.group;
    const double wanted = base * rate.multiplier;
    if (rate.epsilon_multiplier < 1 && epsilon >= StackConstants{}.adam_epsilon[Group::matrices])
      large_epsilon.push_back(name);
    if (learning_rate > 0 ? is_outside || is_close(learning_rate, wanted) : rate.multiplier == 0)
      continue;
    add_finding(
        audit,
        {"wrong_rate",
         rate.group.starts_with("encoder") ? Side::encoder : target.model.sides().back(),
         fmt::format("The learning rate of {} is {:.4g}, where {:.4g} times {:.4g} is {:.4g}.",
                     rate.group, learning_rate, base, rate.multiplier, wanted),
         fmt::format("Build the optimizer from param_groups, {}. If the embeddings have a rate of "
                     "their own, give lr.",
                     target.recipe.base ? "with the same scheme and base_layers"
                                        : "and give audit its base_layers too")},
        name);
  }
  if (!large_epsilon.empty() && row_of(*optimizer.kind).has_epsilon) {
    audit.notes.push_back(fmt::format("{} also scales Adam's epsilon, which {} lack.",
                                      target.recipe.scheme.name, some_of(large_epsilon)));
  }
  const auto slopes = predict_growth(target.model, target.recipe, *optimizer.kind).slope;
  if (slopes && (*slopes)[Trained::all] > 0 && !target.recipe.base) {
    audit.notes.push_back(fmt::format(
        "Under {} on every tensor, this scheme's update still grows as depth^{:.2g}. Give "
        "base_layers to param_groups and to audit.",
        title_of(*optimizer.kind), (*slopes)[Trained::all]));
  }
}

}  // namespace

Rates parameter_rates(const Observation& seen, const Constants& constants, Optimizer optimizer) {
  Rates rates;
  for (const SeenTensor& tensor : seen.tensors) {
    if (!tensor.is_trained) continue;
    const bool is_added = tensor.job >= Job::score_bias && tensor.job <= Job::shift;
    ParameterRate rate{.decays = !tensor.is_vector() && !is_added};
    rate.is_hidden_matrix = rate.decays && tensor.is_in_layer && tensor.stored_shape.size() == 2;
    if (tensor.places.empty()) rates.emplace(tensor.name, rate);
    for (const SeenTensor::Place& place : tensor.places) {
      const Side side = seen.stacks[place.stack].side;
      const Group group = group_of(tensor);
      rate.group = fmt::format("{}.{}", name_of(side), name_of(group));
      rate.multiplier = constants[side].lr_multiplier[optimizer][group];
      rate.epsilon_multiplier =
          constants[side].adam_epsilon[group] / StackConstants{}.adam_epsilon[group];
      ParameterRate& lowest = rates.emplace(tensor.name, rate).first->second;
      if (std::tie(rate.multiplier, rate.group) < std::tie(lowest.multiplier, lowest.group))
        lowest = rate;
    }
  }
  return rates;
}

void audit_groups(const Observation& seen, const std::vector<SeenOptimizer>& optimizers,
                  std::optional<double> learning_rate, WeightAudit& audit) {
  const AuditTarget& target = audit.target.value();
  const Constants constants = derive(target.model, target.recipe);
  std::map<std::string, int> memberships;
  for (SeenOptimizer optimizer : optimizers) {
    for (const auto& member : optimizer.members) ++memberships[member.name];
    if (!optimizer.kind) {
      audit.doubts.push_back(fmt::format(
          "There is no rule for the rates of {}. If it steps as one of {} does, give that as "
          "steps_like.",
          in_quotes(optimizer.title), join(names_of<Optimizer>(), ", ")));
      continue;
    }
    const Rates rates = parameter_rates(seen, constants, *optimizer.kind);
    std::erase_if(optimizer.members, [&](const auto& one) { return !rates.contains(one.name); });
    if (optimizer.members.empty()) continue;
    audit_rates(optimizer, rates,
                learning_rate ? *learning_rate : base_rate_of(optimizer, rates, audit), audit);
  }
  std::vector<std::string> frozen;
  bool has_frozen_matrix = false;
  const Side last = target.model.sides().back();
  for (const SeenTensor& tensor : seen.tensors) {
    if (!tensor.is_trained) {
      if (!tensor.places.empty()) frozen.push_back(tensor.name);
      has_frozen_matrix = has_frozen_matrix || tensor.job == Job::matrix;
    } else if (memberships[tensor.name] == 0) {
      add_finding(audit,
                  {"no_group", last, "Parameters are in no group of the optimizer, and never move.",
                   "Build the optimizer from param_groups, after the last change to the model."},
                  tensor.name);
    } else if (memberships[tensor.name] > 1) {
      add_finding(audit,
                  {"two_groups", last, "Parameters are listed twice, and take two steps.",
                   "Give each to one group."},
                  tensor.name);
    }
  }
  if (frozen.empty()) return;
  (has_frozen_matrix ? audit.doubts : audit.notes)
      .push_back(fmt::format("Parameters of the layers are frozen: {}.", some_of(frozen)));
}

}  // namespace deepnorm
