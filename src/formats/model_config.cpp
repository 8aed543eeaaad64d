#include "formats/model_config.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "formats/config_file.hpp"
#include "formats/depths.hpp"
#include "support/lists.hpp"
#include "support/numbers.hpp"
#include "support/text.hpp"

namespace deepnorm {

ModelConfig::ModelConfig(const std::string& path)
    : path_(config_in(path)), rules_(read_config_file(path_)) {
  rules_.require_whole(std::filesystem::path(path_).stem());
  const ConfigKeys& keys = rules_.keys();
  if (!keys.section().empty() && keys.document().has("vision_config"))
    assume("vision_config is not read.");
}

std::vector<std::string> ModelConfig::assumptions() const {
  std::vector<std::string> all = rules_.contradictions();
  const ConfigKeys& keys = rules_.keys();
  for (const ConfigKey& key : rules_.used()) {
    if (keys.document().repeated_keys().contains(key.path.substr(key.path.rfind('.') + 1)))
      all.push_back(fmt::format("{} is repeated, and its last value counts.", key.path));
    if (keys.is_outside(key) && parse_real(key.value.line()))
      all.push_back(fmt::format("{} is taken from outside {}.", key.path, keys.section()));
  }
  if (!defaults_.empty()) all.push_back("no key gives " + join(defaults_, ", ") + '.');
  all.insert(all.end(), assumptions_.begin(), assumptions_.end());
  return all;
}

std::string ModelConfig::source() const { return in_quotes(path_); }

void ModelConfig::assume(const std::string& sentence) {
  if (!sentence.empty()) add_once(assumptions_, sentence);
}

void ModelConfig::assume_default(std::string_view name, std::string_view value) {
  add_once(defaults_, fmt::format("--{} (taken as {})", name, value));
}

void ModelConfig::refuse_no_depth(const std::string& remedy) const {
  const std::string& section = rules_.keys().section();
  throw InputError(fmt::format("{} holds no depth{}, such as num_hidden_layers. {}.", source(),
                               section.empty() ? "" : " under " + section, remedy));
}

Arch ModelConfig::arch() {
  const auto named = settled_by("--arch", [&] { return rules_.find("arch"); });
  if (named) return named->choice<Arch>();
  const bool encoder = rules_.has_key("layers", Side::encoder);
  const bool decoder = rules_.has_key("layers", Side::decoder);
  if (encoder && decoder) return Arch::encdec;
  if (rules_.has_key("layers", {})) {
    const std::string& family = rules_.family();
    throw InputError(fmt::format(
        "{} does not say whether the model is an encoder, a decoder or both{}. Give --arch.",
        source(), family.empty() ? "" : ", and the family " + in_quotes(family) + " is unknown"));
  }
  if (!encoder && !decoder)
    refuse_no_depth("Give the model's own config.json, or --arch and --layers");
  return encoder ? Arch::encoder : Arch::decoder;
}

std::vector<std::string> ModelConfig::layer_kinds(Side side) {
  std::vector<std::string> kinds;
  const std::optional<JsonField> field = rules_.find("layer_kinds", side);
  if (!field) return kinds;
  if (field->is_array()) {
    kinds = texts_of(*field);
  } else {
    for (const char letter : field->text()) kinds.emplace_back(1, letter);
  }
  if (kinds.empty() || kinds.size() > max_pattern_branches) {
    field->refuse(fmt::format("the kinds of 1 to {} layers", max_pattern_branches));
  }
  return kinds;
}

std::int64_t ModelConfig::layers(Arch arch, Side side) {
  // In BART and its kin, num_hidden_layers counts the encoder only.
  const bool own_only = arch == Arch::encdec && side == Side::decoder && !says("shared_depth");
  const std::int64_t count = settled_by(depth_flag(side), [&]() -> std::int64_t {
    const std::optional<JsonField> field = rules_.find("layers", side, own_only);
    if (!field) return std::ssize(layer_kinds(side));
    rules_.require_settled("layers", side, true);
    const std::optional<JsonField> block = rules_.find("layers_in_a_block", side);
    const std::int64_t each = block ? block->whole(1, max_layers) : 1;
    const std::int64_t depth = each * field->whole(1, max_layers / each);
    if (block)
      assume(fmt::format("the file counts blocks of {} layers, so there are {}.", each, depth));
    const std::int64_t listed = std::ssize(if_readable([&] { return layer_kinds(side); }));
    if (listed > 0 && listed != depth) {
      assume(
          fmt::format("the depth of {} contradicts the list of {} kinds of layer, and is followed.",
                      depth, listed));
    }
    return depth;
  });
  if (count > 0) return count;
  if (!own_only) refuse_no_depth(fmt::format("Give {}", depth_flag(side)));
  throw InputError(
      fmt::format("{} holds no depth for the decoder, such as decoder_layers. Give -M.", source()));
}

Pattern ModelConfig::pattern(Arch arch, Side side) {
  const std::string flag =
      arch == Arch::encdec ? fmt::format("--{}-pattern", name_of(side)) : "--pattern";
  if (says("irregular", side)) {
    throw InputError(fmt::format(
        "{} is of a model whose layers differ in ways that its keys do not settle. Count one "
        "layer's residual additions, and give them with {}.",
        source(), flag));
  }
  if (arch != Arch::encdec && says("lone_cross_attention", side).value_or(false)) {
    throw InputError(fmt::format(
        "{} has add_cross_attention, so the stack reads an encoder. Give --arch encdec with -N and "
        "-M, or --pattern.",
        source()));
  }
  assume(word("pattern_doubt", side, flag));
  Pattern paper = paper_pattern(arch, side);
  return settled_by(flag, [&] {
    if (arch == Arch::encdec && side == Side::decoder) {
      rules_.require_settled("cross_pattern", side, false);
      return paper;
    }
    Pattern hybrid;
    for (const std::string& kind : layer_kinds(side)) {
      const std::optional<JsonField> branch = model_families()["layer_kinds"].optional(kind);
      if (!branch) {
        throw InputError(
            fmt::format("{} has a layer of the unknown kind {}.", source(), in_quotes(kind)));
      }
      hybrid.push_back(parse_pattern(branch->text()).front());
    }
    if (!hybrid.empty()) return hybrid;
    const std::optional<JsonField> named = rules_.find("pattern", side);
    rules_.require_settled("pattern", side, named.has_value());
    if (named) return parse_pattern(named->text());
    if (!rules_.knows_family() && !rules_.has_key("layers", side)) {
      assume(fmt::format("the family is unknown, so a layer is taken as {} ({}).",
                         pattern_text(paper), flag));
    }
    return paper;
  });
}

std::optional<std::int64_t> ModelConfig::size(std::string_view setting, Side side,
                                              std::string_view flag) {
  if (setting == "heads") assume(word("attention_doubt", side, flag));
  return settled_by(flag, [&]() -> std::optional<std::int64_t> {
    const std::optional<JsonField> field = rules_.find(setting, side);
    // A ratio may still give the feed-forward width.
    rules_.require_settled(setting, side, field || setting == "ffn");
    if (!field) return std::nullopt;
    return field->whole(setting == "experts" ? 0 : 1,
                        setting.ends_with("ffn") || setting == "vocabulary" ? max_ffn : max_width);
  });
}

std::optional<std::int64_t> ModelConfig::expert_ffn(Side side) {
  if (if_readable([&] { return size("experts", side, ""); }) == 0) return std::nullopt;
  return settled_by("--ffn", [&]() -> std::optional<std::int64_t> {
    const std::optional<JsonField> field = rules_.find("expert_ffn", side);
    if (!field) return std::nullopt;
    // Some families list a width for each layer.
    std::int64_t first = 0;
    for (const JsonField& item : field->one_or_more()) {
      const std::int64_t own = item.whole(0, max_ffn);
      if (first == 0) first = own;
      if (own != first) assume("the experts differ in width, and the first is taken (--ffn).");
    }
    return first > 0 ? std::optional(first) : std::nullopt;
  });
}

std::int64_t ModelConfig::ffn_from_width(Side side, std::int64_t width) {
  const auto times = [](const JsonField& factor, std::int64_t count) {
    if (factor.number() <= 0 || factor.number() > 1024) factor.refuse("above 0 and at most 1024");
    return static_cast<std::int64_t>(factor.number() * static_cast<double>(count));
  };
  if (const auto ratio = rules_.find("ffn_ratio", side)) return times(*ratio, width);
  // A gated branch with the parameters of a plain one: Meta rounds up, and Megatron down.
  std::int64_t gated = 8 * width / 3;
  if (const auto step = rules_.find("gated_ffn_rounds_up_to", side)) {
    if (const auto factor = rules_.find("gated_ffn_factor", side)) gated = times(*factor, gated);
    const std::int64_t unit = step->whole(1, max_ffn);
    return (gated + unit - 1) / unit * unit;
  }
  if (const auto step = rules_.find("gated_ffn_rounds_down_to", side))
    return gated - gated % step->whole(1, max_ffn);
  rules_.require_settled("ffn", side, false);
  assume_default("ffn", "4 times the width");
  return 4 * width;
}

std::int64_t ModelConfig::ffn(Side side, std::int64_t width) {
  assume(word("ffn_doubt", side, "--ffn"));
  if (const std::optional<std::int64_t> expert = expert_ffn(side)) {
    settled_by("--ffn", [&] { rules_.require_settled("ffn", side, true); });
    const auto dense = if_readable([&] { return size("ffn", side, ""); });
    if (dense && dense != expert)
      assume(fmt::format("--ffn is an expert's, and any dense layer has {}.", *dense));
    return *expert;
  }
  const std::optional<std::int64_t> given = size("ffn", side, "--ffn");
  const std::int64_t stated =
      given ? *given : settled_by("--ffn", [&] { return ffn_from_width(side, width); });
  return says("ffn_counts_gate", side).value_or(false) ? std::max<std::int64_t>(1, stated / 2)
                                                       : stated;
}

double ModelConfig::logit_multiplier(std::int64_t width) {
  const auto number = [&](const char* setting, double otherwise) {
    const std::optional<JsonField> field = rules_.find(setting);
    if (field && field->number() <= 0) field->refuse("positive");
    return field ? field->number() : otherwise;
  };
  const auto own = static_cast<double>(width);
  return number("logit_multiplier", 1) / number("logit_divisor", 1) *
         number("logit_base_width", own) / own;
}

std::optional<double> ModelConfig::init_deviation() {
  return settled_by("--base-init", [&]() -> std::optional<double> {
    const std::optional<JsonField> field = rules_.find("init_deviation");
    return field && field->number() > 0 ? std::optional(field->number()) : std::nullopt;
  });
}

}  // namespace deepnorm
