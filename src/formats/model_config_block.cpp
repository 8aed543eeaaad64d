#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "formats/model_config.hpp"
#include "support/text.hpp"

namespace deepnorm {
namespace {

bool holds(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

double positive_number(const JsonField& field) {
  if (field.number() <= 0) field.refuse("above 0");
  return field.number();
}

}  // namespace

std::string ModelConfig::word(std::string_view setting, std::optional<Side> side,
                              std::string_view flag) {
  return settled_by(flag, [&] {
    const std::optional<JsonField> field = rules_.find(setting, side);
    if (!field) return std::string();
    // MaxText lists the gate's activation before the other matrix's.
    return field->is_array() && !field->items().empty() ? field->items()[0].text() : field->text();
  });
}

std::optional<bool> ModelConfig::says(std::string_view setting, std::optional<Side> side) {
  if (setting == "no_biases" || setting == "some_biases") {
    const std::string biases = word("biases", side);
    if (biases.empty()) return std::nullopt;
    return biases == (setting == "no_biases" ? "none" : "some");
  }
  if (setting == "partial_rotary") return rotates_part(side.value_or(Side::decoder));
  return settled_by("", [&]() -> std::optional<bool> {
    const std::optional<JsonField> field = rules_.find(setting, side);
    return field ? std::optional(field->boolean()) : std::nullopt;
  });
}

std::optional<bool> ModelConfig::rotates_part(Side side) {
  const std::optional<bool> rotary = says("rotary", side);
  if (!rotary.value_or(false)) return rotary;
  if (const std::optional<std::int64_t> rotated = size("rotary_size", side, "")) {
    if (const auto head = size("head_size", side, "--head-size")) return *rotated < *head;
    const std::optional<std::int64_t> width = size("width", side, "--width");
    const std::optional<std::int64_t> heads = size("heads", side, "--heads");
    if (width && heads) return *rotated * *heads < *width;
  }
  return settled_by("", [&] {
    const std::optional<JsonField> share = rules_.find("rotary_share", side);
    return share && share->number() < 1;
  });
}

std::optional<Norm> ModelConfig::norm(Side side) {
  const auto field = settled_by("--norm", [&] { return rules_.find("norm", side); });
  return field ? std::optional(field->choice<Norm>()) : std::nullopt;
}

std::optional<NormSites> ModelConfig::norm_sites(Side side) {
  const std::optional<bool> post_norm = says("post_norm", side);
  const bool output = says("output_norm", side).value_or(false);
  if (!post_norm && !output) return std::nullopt;
  const bool sum = post_norm.value_or(false);
  return NormSites{.input = !sum && says("input_norm", side).value_or(true),
                   .inner = says("inner_norm", side).value_or(false),
                   .output = output,
                   .sum = sum};
}

std::optional<std::string> ModelConfig::qk_norm(Side side) {
  const std::string kind = word("qk_norm", side);
  return kind.empty() ? std::nullopt : std::optional(kind);
}

std::string ModelConfig::pre_norm_key(Side side) {
  return settled_by("", [&] {
    const auto reading = rules_.read("post_norm", side);
    if (!reading || reading->value.boolean()) return std::string();
    return join(reading->evidence, " with ", &ConfigKey::text);
  });
}

std::optional<ModelConfig::FeedForward> ModelConfig::feed_forward(Side side) {
  const std::string given = word("activation", side, "--activation");
  const std::string name = fold_name(given);
  std::optional<bool> gated = says("gated", side);
  if (name.starts_with("gated") || name.ends_with("glu")) gated = true;
  settled_by("--activation",
             [&] { rules_.require_settled("activation", side, gated.value_or(false)); });
  if (name.empty() && !gated.value_or(false)) return std::nullopt;
  const bool is_silu = name.empty() || holds(name, "silu") || holds(name, "swi");
  if (!gated) {
    gated = is_silu;
    assume(fmt::format("{} is taken as {}gated (--activation).", in_quotes(given),
                       is_silu ? "" : "not "));
  }
  if (*gated)
    return FeedForward{Activation::swiglu, is_silu ? "" : "a gate with " + in_quotes(given)};
  const Activation nearest = holds(name, "relu") ? Activation::relu : Activation::gelu;
  return FeedForward{nearest, name == name_of(nearest) ? "" : "the activation " + in_quotes(given)};
}

std::vector<ModelConfig::Stated> ModelConfig::stated(std::string_view constant, Side side,
                                                     std::int64_t layers) {
  std::vector<Stated> values;
  const auto add = [&](double value, const std::string& origin) {
    if (std::ranges::count(values, value, &Stated::value) == 0) values.push_back({value, origin});
  };
  settled_by(fmt::format("--{}", constant), [&] {
    for (const ConfigKey& key : rules_.find_all(constant, side))
      add(positive_number(key.value), rules_.keys().shortened(key).path);
    const auto depth = static_cast<double>(layers);
    if (constant == "alpha" && rules_.find("alpha_is_root_sublayers", side)) {
      add(std::sqrt(2 * depth), fmt::format("sqrt({}), in the family's code", 2 * layers));
    }
    if (constant != "branch") return;
    for (const ConfigKey& key : rules_.find_all("branch_times_root_layers", side)) {
      const double scale = positive_number(key.value);
      add(scale / std::sqrt(depth), fmt::format("{}/sqrt({}), from {}", scale, layers, key.path));
    }
  });
  return values;
}

}  // namespace deepnorm
