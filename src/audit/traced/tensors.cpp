#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "audit/judging.hpp"
#include "audit/mistakes.hpp"
#include "audit/other_tensors.hpp"
#include "audit/traced/rules.hpp"
#include "deepnorm/check.hpp"
#include "deepnorm/error.hpp"
#include "theory/roles.hpp"

namespace deepnorm {
namespace {

bool is_bias(Job job) {
  return job == Job::inner_bias || job == Job::last_bias || job == Job::shift;
}

bool has_moved(const SeenTensor& gain) { return gain.moments.at(0).deviation() > 1e-6; }

/// Fresh gains are all one value, and the first step moves them apart. Gains that were drawn like
/// matrices are near 0 instead.
bool has_trained_gains(const Observation& seen) {
  std::int64_t balance = 0;
  for (const SeenTensor& tensor : seen.tensors) {
    if (tensor.job != Job::norm) continue;
    const Moments& moments = tensor.moments.at(0);
    const double error = moments.deviation() / std::sqrt(static_cast<double>(moments.count));
    balance += has_moved(tensor) && std::abs(tensor.gain) > 4 * error ? 1 : -1;
  }
  return balance > 0;
}

PerSide<std::vector<Slice>> slices_of(const Observation& seen) {
  PerSide<std::vector<Slice>> slices;
  for (const SeenTensor& tensor : seen.tensors) {
    if (tensor.job != Job::matrix) continue;
    const SeenTensor::Place& place = tensor.places.front();
    const std::vector<std::int64_t>& shape = tensor.stored_shape;
    std::vector<double> fused;
    if (tensor.is_slice) fused.push_back(xavier_deviation(shape.back(), shape[shape.size() - 2]));
    for (const Moments& moments : tensor.moments) {
      slices[seen.stacks[place.stack].side].push_back(
          {tensor.name, tensor.matrix, moments, seen.sublayer(place).layer,
           tensor.role.starts_with("cross_"),
           tensor.is_slice && is_attention_input(tensor.matrix.role), fused});
    }
  }
  return slices;
}

void audit_other(const SeenTensor& tensor, Side side, WeightAudit& audit) {
  const auto report = [&](const char* cause, const char* message, const char* fix) {
    add_finding(audit, {cause, side, message, fix}, tensor.name);
  };
  for (const Moments& moments : tensor.moments) {
    const bool is_gain =
        tensor.job == Job::norm || tensor.job == Job::temperature || tensor.job == Job::outer_norm;
    if (!std::isfinite(moments.squares)) {
      report("not_finite", "Tensors hold NaN or infinity.", "Draw them again.");
    } else if ((is_gain && tensor.gain == 0) ||
               (tensor.job == Job::norm &&
                (has_moved(tensor) || std::abs(tensor.gain - 1) > check_tolerance))) {
      report("norm_gain", "Norm gains are not 1.",
             "Keep them out of the loop that draws or scales weights.");
    } else if (is_bias(tensor.job) &&
               moments.squares > std::pow(large_bias, 2) * static_cast<double>(moments.count)) {
      report("large_bias", "Biases or shifts are far from 0.", "Set them to 0.");
    }
  }
  if (tensor.job != Job::norm && !is_bias(tensor.job) &&
      (!tensor.is_vector() || tensor.job == Job::unknown))
    audit.unchecked.push_back(tensor.name);
}

}  // namespace

bool needs_roles(const Constants& constants) {
  return std::any_of(both_sides.begin(), both_sides.end(), [&](Side side) {
    if (!constants.stacks[side]) return false;
    const auto& rates = constants[side].lr_multiplier.values;
    return scales_branch_weights(constants[side]) ||
           std::any_of(rates.begin(), rates.end(), [](const PerGroup<double>& own) {
             return own != PerGroup<double>::filled(own[Group::matrices]);
           });
  });
}

void audit_tensors(const Observation& seen, const AuditOptions& options, WeightAudit& audit) {
  audit = judged(audit, slices_of(seen), options);
  const auto is_norm = [](const SeenTensor& tensor) { return tensor.job == Job::norm; };
  if (std::any_of(seen.tensors.begin(), seen.tensors.end(), is_norm))
    audit.looks_trained = has_trained_gains(seen);
  std::set<std::string> matrices;
  for (const SeenTensor& tensor : seen.tensors) {
    const Side side =
        seen.stacks[tensor.places.empty() ? seen.stacks.size() - 1 : tensor.places[0].stack].side;
    if (tensor.job == Job::matrix) {
      matrices.insert(tensor.name);
    } else {
      audit_other(tensor, side, audit);
    }
  }
  audit.checked = std::ssize(matrices);
  audit.verdict = verdict_of(audit);
  if (!audit.looks_trained) return;
  std::erase_if(audit.findings, [](const WeightFinding& f) { return f.cause != "not_finite"; });
  audit.roles.clear();
  audit.doubts.back() += " To audit the rest of a resumed run, give weights=False.";
}

std::vector<std::optional<Draw>> draws(const Observation& seen, const Constants& constants,
                                       const BaseInit& base) {
  if (has_trained_gains(seen)) {
    throw InputError(
        "the weights look trained, and apply would draw them again. Nothing is changed. To resume "
        "a run, call apply on the fresh model, and then load the checkpoint.");
  }
  std::vector<std::optional<Draw>> all;
  for (const SeenTensor& tensor : seen.tensors) {
    std::optional<Draw>& draw = all.emplace_back();
    if (is_bias(tensor.job) || (tensor.job == Job::score_bias && tensor.is_vector())) draw = Draw{};
    if (tensor.job == Job::norm) {
      // 0 if it is stored as w in 1 + w.
      const double stored = std::round(1 + tensor.moments.at(0).mean() - tensor.gain);
      draw = Draw{.mean = std::isfinite(stored) ? stored : 1};
    }
    if (tensor.job != Job::matrix) continue;
    const SeenTensor::Place& place = tensor.places.front();
    const double gain = constants[seen.stacks[place.stack].side].gain_at(
        tensor.matrix.role, seen.sublayer(place).layer);
    draw = Draw{.deviation = gain * base.deviation(tensor.matrix)};
  }
  return all;
}

}  // namespace deepnorm
