// Judges a rehearsal. docs/diagnose.md gives each threshold's reason, and the families' distance
// from it.

#include <algorithm>
#include <cmath>
#include <map>

#include "audit/judge/judge.hpp"

namespace deepnorm {
namespace {

constexpr double least_progress = 1e-3;
constexpr double least_relative_steps = 1e-6;
constexpr double most_relative_step = 1;
constexpr double most_trained_loss_over_chance = 5;
constexpr double least_changed = 0.5;
constexpr double most_shrinkage = 0.5;
constexpr double least_gradient_over_epsilon = 0.1;
constexpr double most_fresh_logits = 10;
constexpr double most_trained_logits = 1000;
constexpr double most_similarity = 0.99;
constexpr double most_growth_per_layer = 4;
constexpr double most_over_median = 100;
constexpr double most_leak = 1e-3;

/// Of those that were measured; NaN if none was.
double median_of(std::vector<double> values) {
  std::erase_if(values, [](double value) { return std::isnan(value); });
  if (values.empty()) return std::nan("");
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

constexpr const char* digits = "0123456789";

/// The name up to its last number: a layer's, or an expert's.
std::string item_of(const std::string& name) {
  return name.substr(0, name.find_last_of(digits) + 1);
}

/// The same without that number.
std::string list_of(const std::string& name) {
  const std::string item = item_of(name);
  return item.substr(0, item.find_last_not_of(digits) + 1);
}

/// Additions make the stream grow as the layer's number at most, but for a jump at an output norm.
/// Behind that jump they add about as much in each layer, where a factor adds more and more.
bool multiplies(const std::vector<RehearsedLayer>& layers) {
  const auto gain = [&](std::size_t i) { return layers[i].stream_rms - layers[i - 1].stream_rms; };
  for (std::size_t i = layers.size() / 2; i < layers.size() && i > 0; ++i) {
    if (!(gain(i) > layers[i - 1].stream_rms / static_cast<double>(i))) return false;
    if (i > 1 && gain(i) < gain(i - 1)) return false;
  }
  return layers.size() > 2;
}

class StepJudge {
 public:
  StepJudge(const Observation& seen, bool is_trained, Assessment& audit)
      : seen_(seen), run_(*seen.rehearsal), is_trained_(is_trained), audit_(audit) {
    for (const SeenTensor& tensor : seen.tensors) by_name_.emplace(tensor.name, &tensor);
  }

  void run() {
    judge_gradients();
    judge_leaks();
    for (const std::string& module : run_.stream_dropout) fail({Topic::stream_dropout}, module);
    for (const std::string& module : run_.heavy_dropout) fail({Topic::heavy_dropout}, module);
    if (std::isnan(run_.losses.front())) return fail({Topic::loss_not_finite}, "the loss");
    // Both must be high, since the user's loss need not be a cross-entropy.
    const double excess = std::max(
        tolerable_excess, is_trained_ ? (most_trained_loss_over_chance - 1) * run_.chance : 0);
    if (run_.excess_loss > excess && run_.losses.front() > run_.chance + excess)
      fail({Topic::high_first_loss, {run_.losses.front(), run_.chance}}, "the logits");
    judge_layers();
    if (run_.has_steps()) return judge_steps();
    for (const RehearsedTensor& one : run_.tensors) {
      if (one.has_gradient && std::isnan(one.gradient))
        fail({Topic::gradient_not_finite}, one.name);
    }
    if (seen_.saw(Aspect::optimizer)) audit_.doubts.push_back({Topic::not_stepped});
  }

 private:
  void fail(const Remark& remark, const std::string& name) {
    audit_.add({remark, seen_.stacks.empty() ? Side::decoder : seen_.stacks.back().side}, name);
  }

  /// Over the matrices that have a gradient. Most rows of an embedding have none.
  template <class Value>
  [[nodiscard]] double median_matrix(Value value) const {
    std::vector<double> values;
    for (const RehearsedTensor& one : run_.tensors) {
      const SeenTensor& tensor = *by_name_.at(one.name);
      if (one.has_gradient == true && !tensor.is_vector() && tensor.purpose != Purpose::embedding)
        values.push_back(value(one));
    }
    return median_of(values);
  }

  /// Whether the example left out an expert, or a whole attention such as Longformer's global one.
  [[nodiscard]] std::set<std::string> optional_parts() const {
    std::set<std::string> busy;
    std::map<std::pair<std::string, std::int64_t>, int> idle_inputs;
    for (const RehearsedTensor& one : run_.tensors) {
      const SeenTensor& tensor = *by_name_.at(one.name);
      if (one.has_gradient == true) busy.insert({list_of(one.name), item_of(one.name)});
      if (tensor.purpose == Purpose::unreached && tensor.stored_shape.size() == 2)
        ++idle_inputs[{item_of(one.name), tensor.stored_shape[1]}];
    }
    std::set<std::string> items;
    for (const auto& [place, count] : idle_inputs) {
      const std::string list = list_of(place.first);
      const bool is_expert = list.find_first_of(digits) != std::string::npos && busy.contains(list);
      if (busy.contains(place.first) ? count >= 3 : is_expert) items.insert(place.first);
    }
    return items;
  }

  void judge_gradients() {
    const std::set<std::string> optional = optional_parts();
    std::vector<std::string> unused;
    for (const RehearsedTensor& one : run_.tensors) {
      const SeenTensor& tensor = *by_name_.at(one.name);
      // A gradient of 0 can be right: for a key's bias, or until a matrix of zeros has moved.
      const bool is_dead =
          run_.has_steps() && run_.has_distinct_tokens && tensor.purpose == Purpose::matrix;
      if (one.has_gradient.value_or(false) || (one.has_gradient && !is_dead)) continue;
      const bool is_optional =
          tensor.purpose == Purpose::unreached && optional.contains(item_of(one.name));
      const bool is_needed =
          (tensor.is_in_layer || tensor.holds_tokens || tensor.purpose == Purpose::head) &&
          !is_optional;
      is_needed && (one.has_gradient || !one.may_be_idle)
          ? fail({Topic::without_gradient}, one.name)
          : unused.push_back(one.name);
    }
    remark_on(audit_.notes, Topic::unused, unused);
  }

  void judge_leaks() {
    const auto leaks = [](const std::optional<Leak>& leak) {
      return leak && leak->others > most_leak * leak->own && leak->others > leak->rounding;
    };
    const auto share = [](const std::optional<Leak>& leak) { return leak->others / leak->own; };
    const std::optional<Leak>& across =
        run_.time_axis == 0 ? run_.across_second_axis : run_.across_first_axis;
    if (leaks(across) && (run_.time_axis || leaks(run_.across_second_axis))) {
      fail({Topic::mixed_sequences, {share(across)}}, "the output");
    } else if (leaks(across)) {
      audit_.doubts.push_back({Topic::unknown_time_axis});
    }
    if (leaks(run_.from_future))
      fail({Topic::sees_future, {share(run_.from_future)}}, "the output");
  }

  void judge_layers() {
    std::map<std::string, std::vector<RehearsedLayer>> stacks;
    for (const RehearsedLayer& layer : run_.layers) stacks[list_of(layer.name)].push_back(layer);
    const auto fail_first_over = [&](double most, double RehearsedLayer::*measure, Topic topic,
                                     const std::vector<RehearsedLayer>& layers) {
      for (const RehearsedLayer& one : layers) {
        if (one.*measure > most) return fail({topic, {named(one.name), one.*measure}}, one.name);
      }
    };
    fail_first_over(is_trained_ ? most_trained_logits : most_fresh_logits,
                    &RehearsedLayer::attention_logits, Topic::saturated_attention, run_.layers);
    for (const auto& [name, layers] : stacks) {
      look_for_stray_layer(layers);
      if (is_trained_) continue;
      if (run_.has_distinct_tokens && layers.back().token_similarity > most_similarity)
        fail_first_over(most_similarity, &RehearsedLayer::token_similarity, Topic::collapsed,
                        layers);
      const double growth = layers.back().stream_rms / layers.front().stream_rms;
      if (growth > most_growth_per_layer * static_cast<double>(layers.size()) && multiplies(layers))
        fail({Topic::stream_explodes, {growth, std::ssize(layers)}}, layers.back().name);
    }
  }

  void look_for_stray_layer(const std::vector<RehearsedLayer>& layers) {
    constexpr std::array<std::pair<const char*, double RehearsedLayer::*>, 3> measures{
        {{"attention logits' deviation", &RehearsedLayer::attention_logits},
         {"stream's rms", &RehearsedLayer::stream_rms},
         {"gradient's rms", &RehearsedLayer::gradient_rms}}};
    std::optional<Remark> found;
    std::size_t lowest = layers.size();
    bool is_gradient = false;
    for (const auto& [title, member] : measures) {
      std::vector<double> values;
      values.reserve(layers.size());
      for (const RehearsedLayer& layer : layers) values.push_back(layer.*member);
      const double median = median_of(values);
      // One layer's fault reaches the gradients of all below it, so those come last.
      const bool is_echo = found && member == &RehearsedLayer::gradient_rms;
      for (std::size_t i = 0; i < lowest && layers.size() > 2 && median > 0 && !is_echo; ++i) {
        if (!(values[i] > most_over_median * median)) continue;
        found = {Topic::out_of_line, {named(layers[i].name), title, values[i], median}};
        lowest = i;
        is_gradient = member == &RehearsedLayer::gradient_rms;
      }
    }
    // Where the stream leaps, the median layer is sick too, and the gradients below stand out.
    for (std::size_t i = lowest + 1; is_gradient && i < layers.size(); ++i) {
      if (!(layers[i].stream_rms > most_over_median * layers[i - 1].stream_rms)) continue;
      found = {Topic::stream_leaps,
               {named(layers[i].name), layers[i].stream_rms / layers[i - 1].stream_rms}};
      lowest = i;
      break;
    }
    // A fresh model's first layer has a far smaller input than the others, and so is always apart.
    if (found && is_trained_) fail(*found, layers[lowest].name);
  }

  void judge_steps() {
    const std::vector<double>& losses = run_.losses;
    if (std::isnan(losses.back()))
      return fail({Topic::step_not_finite, {std::ssize(losses) - 1}}, "the loss");
    const std::size_t known = audit_.findings.size();
    // A matrix that starts near 0 grows many times over in any step.
    const double step = median_matrix(
        [](const auto& one) { return one.norm > 1e-5 ? one.first_step / one.norm : std::nan(""); });
    if (step > most_relative_step) fail({Topic::huge_step, {step}}, "the optimizer");
    for (const RehearsedTensor& one : run_.tensors) {
      if (one.changed < least_changed) fail({Topic::lost_steps}, one.name);
    }
    const double shrinkage =
        median_matrix([](const auto& one) { return one.shrinkage / (one.norm * one.all_steps); });
    if (shrinkage > most_shrinkage) fail({Topic::decay_dominates, {shrinkage}}, "the optimizer");
    if (median_matrix([](const auto& one) { return one.gradient / one.epsilon; }) <
            least_gradient_over_epsilon &&
        losses.back() > 0.5 * losses.front())
      fail({Topic::epsilon_dominates, {median_matrix([](const auto& one) { return one.epsilon; })}},
           "the optimizer");
    const auto change_in_layers = [&](const auto& one) {
      return by_name_.at(one.name)->is_in_layer ? one.all_steps / one.norm : std::nan("");
    };
    const auto is_left_out = [](const Finding& one) { return one.remark.topic == Topic::no_group; };
    if (audit_.findings.size() > known || std::ranges::any_of(audit_.findings, is_left_out)) return;
    judge_progress();
    if (audit_.findings.size() == known && median_matrix(change_in_layers) < least_relative_steps)
      fail({Topic::still_layers}, "the optimizer");
  }

  /// Without a warm-up the first steps may overshoot, so the best of the later half counts.
  void judge_progress() {
    const std::vector<double>& losses = run_.losses;
    const double first = losses.front();
    const double best = *std::min_element(losses.begin() + std::ssize(losses) / 2, losses.end());
    const double margin = least_progress * std::abs(first);
    if (best < first - margin) return;
    double slope = 0;
    for (const RehearsedTensor& one : run_.tensors)
      slope += std::isnan(one.loss_slope) ? 0 : one.loss_slope;
    const bool rises = best > first + margin;
    // A running optimizer's momentum comes from other batches, and its rate may have fallen since.
    if (is_trained_ && best < first + tolerable_excess)
      return audit_.doubts.push_back({Topic::memorized, {first, best}});
    const auto frozen =
        seen_.names_where([](const SeenTensor& t) { return !t.is_trainable && !t.is_vector(); });
    if (best < first && std::ssize(frozen) >= std::max<std::int64_t>(2, std::ssize(run_.layers)))
      return audit_.doubts.push_back({Topic::slow_adapter, {first, best}});
    fail({!rises      ? Topic::no_progress
          : slope > 0 ? Topic::climbs
                      : Topic::overshoots,
          {first, best}},
         "the optimizer");
  }

  const Observation& seen_;
  const Rehearsal& run_;
  bool is_trained_;
  Assessment& audit_;
  std::map<std::string, const SeenTensor*> by_name_;
};

}  // namespace

void judge_rehearsal(const Observation& seen, bool is_trained, Assessment& audit) {
  audit.rehearsal = seen.rehearsal;
  StepJudge(seen, is_trained, audit).run();
}

}  // namespace deepnorm
