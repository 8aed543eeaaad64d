#include "audit/observation.hpp"

#include <algorithm>

namespace deepnorm {

bool SeenTensor::is_vector() const {
  return std::ranges::count_if(stored_shape, [](auto n) { return n > 1; }) < 2;
}

bool SeenTensor::is_gain() const {
  return purpose == Purpose::norm || purpose == Purpose::temperature ||
         purpose == Purpose::outer_norm;
}

bool SeenTensor::is_bias() const {
  return purpose == Purpose::inner_bias || purpose == Purpose::last_bias ||
         purpose == Purpose::shift || (purpose == Purpose::score_bias && is_vector());
}

const SeenTensor* Observation::find(const std::string& name) const {
  const auto found = std::ranges::find(tensors, name, &SeenTensor::name);
  return found == tensors.end() ? nullptr : &*found;
}

std::vector<std::string> Observation::names_where(
    const std::function<bool(const SeenTensor&)>& is_one) const {
  std::vector<std::string> names;
  for (const SeenTensor& t : tensors) {
    if (is_one(t) && (names.empty() || names.back() != t.name)) names.push_back(t.name);
  }
  return names;
}

std::vector<Remark> Observation::obstacles() const {
  std::vector<Remark> remarks = doubts;
  for (const Finding& finding : findings) remarks.push_back(finding.remark);
  return remarks;
}

void remark_on(std::vector<Remark>& remarks, Topic topic, const std::vector<std::string>& names) {
  if (!names.empty()) remarks.push_back({topic, {names}});
}

std::vector<Remark> unaccounted(const Observation& seen) {
  std::vector<Remark> remarks;
  remark_on(remarks, Topic::unknown_role, seen.names_with(Purpose::unknown));
  remark_on(remarks, Topic::idle_in_layer, seen.names_where([](const SeenTensor& t) {
    return t.purpose == Purpose::unreached && t.is_in_layer && (t.is_trainable || !t.is_vector());
  }));
  remark_on(remarks, Topic::unreached, seen.names_where([](const SeenTensor& t) {
    return t.purpose == Purpose::unreached && !t.is_in_layer && !t.is_vector() && t.is_trainable;
  }));
  return remarks;
}

}  // namespace deepnorm
