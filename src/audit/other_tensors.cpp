#include "audit/other_tensors.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "audit/samples.hpp"
#include "deepnorm/check.hpp"
#include "support/text.hpp"

namespace deepnorm {
namespace {

/// Ten times the greatest scale that any framework draws an embedding or a head with.
constexpr double huge_table = 10;

struct MeasuredTensor {
  const StoredTensor& tensor;
  const TensorName& name;
  Moments moments;

  [[nodiscard]] double rms() const {
    return std::sqrt(moments.squares / static_cast<double>(moments.count));
  }
  [[nodiscard]] bool is_all(double value) const {
    return moments.deviation() == 0 && std::abs(moments.mean() - value) <= check_tolerance;
  }
  [[nodiscard]] bool is_called(std::initializer_list<std::string_view> parts) const {
    return mentions(fold_name(tensor.name), parts);
  }
};

/// "'a'", or "'a' and 3 more".
std::string first_of(const std::vector<std::string>& names) {
  return in_quotes(names.front()) +
         (names.size() == 1 ? "" : fmt::format(" and {} more", names.size() - 1));
}

class OtherTensors {
 public:
  OtherTensors(const Layout& layout, WeightAudit& audit) : layout_(layout), audit_(audit) {
    for (const std::optional<StackLayout>& stack : layout.stacks.values) {
      if (!stack) continue;
      width_ = static_cast<double>(stack->width);
      for (const PlacedMatrix& matrix : stack->matrices) modules_.insert(matrix.name.module);
    }
  }

  void measure() {
    std::vector<std::string> broken;
    std::vector<std::string> dead;
    for (const auto& [tensor, name] : layout_.others) {
      if (name.kind == TensorKind::norm_gain) modules_.insert(name.module);
      const Moments moments =
          tensor->dtype ? read_moments(*tensor, {tensor->elements}).front() : Moments{};
      // The sum is −∞ only if no value is NaN or +∞.
      const bool is_masking = (name.kind == TensorKind::mask || name.kind == TensorKind::ignored) &&
                              moments.sum == -HUGE_VAL;
      if (tensor->dtype ? !std::isfinite(moments.squares) && !is_masking
                        : holds_non_finite(*tensor)) {
        broken.push_back(tensor->name);
      } else if (name.kind == TensorKind::ignored) {
        continue;
      } else if (!tensor->dtype || name.kind == TensorKind::other ||
                 name.kind == TensorKind::router || name.kind == TensorKind::mask) {
        audit_.unchecked.push_back(tensor->name);
        if (may_be_norm_gain(*tensor, name) && static_cast<double>(moments.count) == width_ &&
            moments.squares == 0) {
          dead.push_back(tensor->name);
        }
      } else {
        auto& list = name.kind == TensorKind::norm_gain ? gains_
                     : name.kind == TensorKind::bias    ? biases_
                                                        : outer_;
        list.push_back({*tensor, name, moments});
      }
    }
    report("not_finite", broken, "Tensors hold NaN or infinity.",
           "Initialize them. Memory from torch.empty or to_empty holds anything until then.");
    if (dead.empty()) return;
    audit_.doubts.push_back(
        fmt::format("Vectors that may be norm gains are all 0: {}. Give them the role norm or "
                    "ignore with --names.",
                    first_of(dead)));
  }

  /// Fresh gains are all one value, and the first step moves them apart.
  void look_for_training() {
    const bool may_add_one = adds_one() != false;
    std::int64_t gains = 0;
    std::int64_t moved = 0;
    for (const MeasuredTensor& gain : gains_) {
      if (!is_in_stack(gain)) continue;
      ++gains;
      // Gains that were drawn like matrices have a mean of 0, within four standard errors.
      const double error =
          gain.moments.deviation() / std::sqrt(static_cast<double>(gain.moments.count));
      if (error > 0 && (may_add_one || std::abs(gain.moments.mean()) > 4 * error)) ++moved;
    }
    if (gains > 0) audit_.looks_trained = 2 * moved > gains;
    if (!audit_.looks_trained) return;
    for (auto* list : {&gains_, &biases_, &outer_}) {
      for (const MeasuredTensor& one : *list) audit_.unchecked.push_back(one.tensor.name);
      list->clear();
    }
  }

  void judge_gains() {
    const bool all_zero = any_gain([&](const auto& gain) { return is_in_stack(gain); }) &&
                          !any_gain([&](const MeasuredTensor& gain) {
                            return is_in_stack(gain) && !is_gated_norm(gain) && !gain.is_all(0);
                          });
    const bool is_offset = adds_one().value_or(all_zero);
    if (!adds_one().has_value() && all_zero) {
      // Of the models with these names, only Gemma 2 and its heirs have this norm.
      if (any_gain([](const MeasuredTensor& gain) {
            return gain.is_called({"prefeedforwardlayernorm", "preffwnorm"});
          })) {
        audit_.notes.emplace_back(
            "The norm gains are stored as 0, and are read as 1 + w, since the names are Gemma's.");
      } else {
        audit_.doubts.emplace_back(
            "Every norm gain is 0. That is right if the norms multiply by 1 + w, as Gemma's do, "
            "and otherwise nothing passes through them. Give --config, which says which.");
        for (const MeasuredTensor& gain : gains_) audit_.unchecked.push_back(gain.tensor.name);
        return;
      }
    }
    std::vector<std::string> wrong;
    std::string first;
    for (const MeasuredTensor& gain : gains_) {
      if (gain.is_all(is_offset ? 0 : 1)) continue;
      // Such a family has plain norms too, in its vision tower and its state-space branches.
      const bool may_be_plain =
          is_offset && gain.is_all(1) && (is_gated_norm(gain) || !is_beside_stack(gain));
      // A constant gain on queries or keys is only a temperature.
      const bool is_temperature = gain.name.is_query_key_norm && gain.moments.deviation() == 0 &&
                                  !gain.is_all(is_offset ? -1 : 0);
      (may_be_plain || is_temperature ? audit_.unchecked : wrong).push_back(gain.tensor.name);
      if (wrong.size() != 1 || !first.empty()) continue;
      const double mean = gain.moments.mean() + (is_offset ? 1 : 0);
      first = gain.moments.deviation() == 0
                  ? fmt::format("is {:.3g} throughout", mean)
                  : fmt::format("has a mean of {:.3g} and a std of {:.3g}", mean,
                                gain.moments.deviation());
    }
    std::string fix =
        is_offset ? "These norms multiply by 1 + w, so set w to 0."
                  : "Set them to 1, and keep them out of the loop that draws or scales weights.";
    if (all_zero && !is_offset)
      fix += " If your norms multiply by 1 + w, ignore them with --names.";
    report("norm_gain", wrong, fmt::format("Norm gains are not 1. The first {}.", first), fix);
  }

  void judge_biases() {
    // PyTorch draws a bias within 1/√inputs, and others at the scale of their weights.
    const double usual = std::max(width_ > 0 ? 1 / std::sqrt(width_) : 0, 2 * normal_scale());
    std::vector<std::string> large;
    std::vector<std::string> unusual;
    double largest = 0;
    for (const MeasuredTensor& bias : biases_) {
      if (bias.rms() <= usual) continue;
      // Others may be large on purpose, such as a head's prior or a state-space branch's step.
      const bool should_be_zero = modules_.contains(bias.name.module) || bias.name.is_from_rule;
      if (should_be_zero && bias.rms() > large_bias) {
        large.push_back(bias.tensor.name);
        largest = std::max(largest, bias.rms());
      } else {
        unusual.push_back(bias.tensor.name);
        audit_.unchecked.push_back(bias.tensor.name);
      }
    }
    report(
        "large_bias", large,
        fmt::format("Biases or norm shifts have an rms of up to {:.3g}, beside 1 for the tokens. "
                    "They add the same vector to every token.",
                    largest),
        "Set them to 0.");
    if (unusual.empty() || !audit_.target) return;
    audit_.notes.push_back(
        fmt::format("Some biases are larger than frameworks draw them: {}. The plan has them at 0.",
                    first_of(unusual)));
  }

  void judge_embeddings_and_heads(bool strict) {
    std::vector<std::string> constant;
    std::vector<std::string> scaled;
    std::vector<std::string> perhaps;
    std::vector<std::string> huge;
    const std::vector<double> betas = sure_betas();
    const Tolerance tolerance(std::max<std::size_t>(outer_.size(), 1));
    for (const MeasuredTensor& one : outer_) {
      const bool is_matrix = one.tensor.shape.size() == 2 && one.moments.count > 1;
      if (is_matrix && one.moments.deviation() == 0 && is_token_table(one)) {
        constant.push_back(one.tensor.name);
        continue;
      }
      if (is_matrix && one.rms() > huge_table) huge.push_back(one.tensor.name);
      const auto count = static_cast<double>(one.moments.count - 1);
      if (!is_matrix || one.moments.deviation() == 0 || is_off_centre(one.moments) ||
          tolerance.margin(count) > widest_useful_margin) {
        audit_.unchecked.push_back(one.tensor.name);
        continue;
      }
      const auto has = [&](const std::vector<double>& scales, const std::vector<double>& gains) {
        return std::any_of(gains.begin(), gains.end(), [&](double gain) {
          return std::any_of(scales.begin(), scales.end(), [&](double scale) {
            return tolerance.accepts(one.moments.deviation() / (gain * scale), count);
          });
        });
      };
      const auto [likely, usual] = scales_for(one);
      if (has(usual, {1})) {
        if (has(likely, betas)) audit_.unchecked.push_back(one.tensor.name);
      } else if (has(likely, betas)) {
        scaled.push_back(one.tensor.name);
      } else {
        if (has(usual, betas)) perhaps.push_back(one.tensor.name);
        audit_.unchecked.push_back(one.tensor.name);
      }
    }
    report("constant", constant, "The embedding is all one value, so tokens do not differ.",
           "Draw it so that the first layer's inputs have an rms near 1.");
    if (!huge.empty()) {
      audit_.doubts.push_back(
          fmt::format("The embedding or the head has an rms of over {:g}: {}. If your code scales "
                      "it down, ignore it with --names.",
                      huge_table, first_of(huge)));
    }
    const std::string rule = "Beta belongs only inside the layers.";
    if (strict) {
      report("outer_scaled", scaled, "The embedding or the head has gain beta. " + rule,
             "Draw them again without beta.");
    } else if (!scaled.empty()) {
      audit_.notes.push_back(
          fmt::format("The embedding or the head has gain beta: {}. {} --strict fails this.",
                      join(scaled, ", ", in_quotes), rule));
    }
    if (perhaps.empty()) return;
    audit_.notes.push_back(fmt::format("The embedding or the head may have gain beta: {}. {}",
                                       join(perhaps, ", ", in_quotes), rule));
  }

 private:
  template <class Test>
  [[nodiscard]] bool any_gain(Test test) const {
    return std::any_of(gains_.begin(), gains_.end(), test);
  }

  /// Empty if it cannot be told.
  [[nodiscard]] std::optional<bool> adds_one() const {
    if (!audit_.target) return std::nullopt;
    if (!audit_.target->family.empty()) return norms_add_one(audit_.target->family);
    const bool has_such_names = any_gain([](const MeasuredTensor& gain) {
      return gain.is_called({"inputlayernorm", "prefeedforwardlayernorm", "preattentionnorm"});
    });
    return has_such_names ? std::nullopt : std::optional(false);
  }

  static bool is_gated_norm(const MeasuredTensor& gain) { return gain.is_called({"linearattn"}); }

  /// Tables of positions and the like may start at 0, and so may a head.
  static bool is_token_table(const MeasuredTensor& one) {
    const bool names_tokens =
        one.is_called({"tok", "word", "wte", "shared", "embedin", "embed0", "emb.", "embed.",
                       "embedding.", "embedding/", "embedder"});
    const bool names_more =
        one.is_called({"pos", "type", "cls", "mask", "register", "patch", "time"});
    return one.name.kind == TensorKind::embedding && (names_tokens || one.name.is_from_rule) &&
           !names_more;
  }

  [[nodiscard]] bool is_in_stack(const MeasuredTensor& one) const {
    const auto& stacks = layout_.stacks.values;
    return one.name.layer &&
           (!audit_.target || std::any_of(stacks.begin(), stacks.end(), [&](const auto& stack) {
             return stack && stack->prefix == one.name.stack;
           }));
  }

  /// In a placed stack, or in the module that holds one, as a final norm is.
  [[nodiscard]] bool is_beside_stack(const MeasuredTensor& one) const {
    const auto& stacks = layout_.stacks.values;
    return is_in_stack(one) || std::any_of(stacks.begin(), stacks.end(), [&](const auto& stack) {
             return stack && stack->prefix.starts_with(one.name.parent);
           });
  }

  [[nodiscard]] double normal_scale() const {
    return audit_.target ? audit_.target->normal_scale : BaseInit{}.scale;
  }

  [[nodiscard]] std::vector<double> sure_betas() const {
    std::vector<double> betas;
    for (const AuditedRole& role : audit_.roles) {
      if (audit_.depth_is_sure && role.matrix.role == Role::value && role.expected_gain != 1) {
        betas.push_back(role.expected_gain);
      }
    }
    return betas;
  }

  /// The deviations that the plan or the layers' own base would give it, and then all usual ones.
  [[nodiscard]] std::pair<std::vector<double>, std::vector<double>> scales_for(
      const MeasuredTensor& one) const {
    MatrixSpec matrix{Role::up, one.tensor.shape[0], one.tensor.shape[1]};
    if (one.name.is_kernel) std::swap(matrix.rows, matrix.columns);
    const auto on = [&](BaseInit::Kind kind) { return BaseInit{kind}.deviation(matrix); };
    std::vector<double> likely{on(BaseInit::Kind::xavier), on(BaseInit::Kind::lecun)};
    if (one.name.kind == TensorKind::embedding) likely.push_back(1);
    for (const AuditedRole& role : audit_.roles) {
      if (role.matrix.role == Role::up) likely.push_back(role.base.deviation(matrix));
    }
    // Keras draws an embedding within ±0.05.
    std::vector<double> usual{on(BaseInit::Kind::pytorch), on(BaseInit::Kind::kaiming),
                              on(BaseInit::Kind::normal),  normal_scale(),
                              0.05 / std::sqrt(3.0),       1};
    usual.insert(usual.end(), likely.begin(), likely.end());
    return {likely, usual};
  }

  /// One finding for each stack that has some of the tensors.
  void report(const std::string& cause, const std::vector<std::string>& tensors,
              const std::string& message, const std::string& fix) {
    const Side last = audit_.target ? audit_.target->model.sides().back() : Side::encoder;
    const bool has_both = layout_.stacks[Side::encoder] && layout_.stacks[Side::decoder];
    for (const Side side : both_sides) {
      WeightFinding finding{cause, side, message, fix};
      for (const std::string& name : tensors) {
        const bool in_encoder =
            has_both && fold_name(dotted_name(name))
                            .starts_with(fold_name(layout_.stacks[Side::encoder]->prefix));
        if ((in_encoder ? Side::encoder : last) == side) finding.tensors.push_back(name);
      }
      if (!finding.tensors.empty()) audit_.findings.push_back(finding);
    }
  }

  const Layout& layout_;
  WeightAudit& audit_;
  double width_ = 0;
  /// Of the placed matrices and the norms.
  std::set<std::string> modules_;
  std::vector<MeasuredTensor> gains_;
  std::vector<MeasuredTensor> biases_;
  std::vector<MeasuredTensor> outer_;
};

}  // namespace

bool norms_add_one(std::string_view family) {
  // Gemma 3n and Gemma 4 went back to plain gains.
  if (mentions(family, {"gemma"})) return !mentions(family, {"gemma3n", "gemma4"});
  return family == "nemotron" || mentions(family, {"qwen3_next", "qwen3_5"});
}

void judge_other_tensors(const Layout& layout, bool strict, WeightAudit& audit) {
  OtherTensors others(layout, audit);
  others.measure();
  others.look_for_training();
  others.judge_gains();
  others.judge_biases();
  others.judge_embeddings_and_heads(strict);
}

}  // namespace deepnorm
