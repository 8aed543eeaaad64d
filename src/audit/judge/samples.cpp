#include "audit/judge/samples.hpp"

#include <algorithm>
#include <cmath>
#include <set>
#include <tuple>

#include "deepnorm/check.hpp"
#include "support/lists.hpp"

namespace deepnorm {
namespace {

Sample pooled(const std::vector<Sample>& members) {
  Sample pool;
  std::set<double> seen;
  double squares = 0;
  for (const Sample& member : members) {
    pool.slices.push_back(member.slices.front());
    if (!seen.insert(member.slices.front()->moments.squares).second) continue;
    pool.count += member.count;
    squares += member.count * member.deviation * member.deviation;
  }
  pool.deviation = std::sqrt(squares / pool.count);
  return pool;
}

}  // namespace

void add_slice(Finding& finding, const Slice& slice) {
  add_once(finding.roles, slice.name());
  finding.tensors.push_back(slice.tensor->name);
}

// Eight standard errors, plus a twentieth of the deviation, which is too little to matter.
bool is_off_centre(const Moments& moments) {
  const double shift = std::abs(moments.mean()) / moments.deviation();
  return moments.count >= 64 && shift > 0.05 + 8 / std::sqrt(static_cast<double>(moments.count));
}

double gain_in(const StackConstants& constants, Role role, std::int64_t layer) {
  return constants.gain_at(role, std::min(layer, constants.layers - 1));
}

Tolerance::Tolerance(std::size_t comparisons)
    : limit_(2 * std::log(2 * static_cast<double>(comparisons) / audit_false_alarm)) {}

// Chernoff's bound: n normal values give a variance ratio beyond r with a chance of at most
// exp(−n·(r − 1 − ln r)/2). The slack allows for a rounded constant, and for 16-bit storage.
bool Tolerance::accepts(double ratio, double count) const {
  const double beyond_slack =
      std::clamp(1.0, ratio / (1 + check_tolerance), ratio * (1 + check_tolerance));
  const double r = beyond_slack * beyond_slack;
  return count * (r - 1 - std::log(r)) <= limit_;
}

double Tolerance::margin(double count) const {
  double low = 0;
  double high = 16;
  while (high - low > 1e-6) {
    const double middle = (low + high) / 2;
    (accepts(1 + middle, count) ? low : high) = middle;
  }
  return low;
}

std::vector<Sample> pool_slices(const std::vector<const Slice*>& slices,
                                const StackConstants& constants, const Tolerance& tolerance) {
  std::map<std::tuple<bool, Role, std::int64_t, std::int64_t>, std::vector<Sample>> groups;
  for (const Slice* slice : slices) {
    const MatrixSpec& matrix = slice->matrix();
    const double own = gain_in(constants, matrix.role, slice->tensor->layer);
    const double to_top = own == 0 ? 1 : gain_in(constants, matrix.role) / own;
    groups[{slice->tensor->role.starts_with("cross_"), matrix.role, matrix.rows, matrix.columns}]
        .push_back({.slices = {slice},
                    .count = static_cast<double>(slice->moments.count - 1),
                    .deviation = slice->moments.deviation() * to_top,
                    .is_stray = true});
  }
  std::vector<Sample> samples;
  for (auto& [key, members] : groups) {
    std::vector<double> deviations;
    for (const Sample& member : members) deviations.push_back(member.deviation);
    std::sort(deviations.begin(), deviations.end());
    const double median = deviations[(deviations.size() - 1) / 2];
    const auto strays =
        std::stable_partition(members.begin(), members.end(), [&](const Sample& one) {
          return one.deviation == median || tolerance.accepts(one.deviation / median, one.count);
        });
    samples.push_back(pooled({members.begin(), strays}));
    samples.insert(samples.end(), strays, members.end());
  }
  return samples;
}

}  // namespace deepnorm
