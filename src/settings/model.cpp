#include <fmt/format.h>

#include <algorithm>

#include "deepnorm/error.hpp"
#include "formats/depths.hpp"
#include "settings/settings.hpp"

namespace deepnorm {
namespace {

std::string side_flag(Side side, std::string_view name) {
  return fmt::format("--{}-{}", name_of(side), name);
}

std::optional<std::int64_t> read_layers(const Arguments& arguments, Arch arch, Side side) {
  const std::vector<std::string> flags =
      arch == Arch::encdec ? std::vector<std::string>{side_flag(side, "layers"), "--layers"}
                           : std::vector<std::string>{"--encoder-layers", "--decoder-layers",
                                                      "--layers", "--sublayers"};
  std::optional<std::int64_t> layers;
  for (auto flag = flags.begin(); flag != flags.end(); ++flag) {
    for (auto later = flag + 1; later != flags.end(); ++later) {
      arguments.forbid_together(*flag, *later);
    }
    if (arguments.has(*flag)) layers = given(arguments, *flag, layer_count());
  }
  return layers;
}

[[noreturn]] void refuse_missing_depth(Arch arch, Side side) {
  throw InputError(fmt::format(
      "the {}'s depth is missing. Give {} LAYERS{}.", name_of(side), depth_flag(side),
      arch == Arch::encdec ? ", as in -N 100 -M 100, or --layers for both stacks" : ""));
}

/// With --sublayers, each sublayer of the pattern counts as a layer.
Pattern one_sublayer_each(const Pattern& pattern) {
  Pattern flat;
  for (const Layer& layer : pattern) {
    for (const Sublayer& sublayer : layer) flat.push_back({sublayer});
  }
  return flat;
}

/// `layers_of` and `pattern_of` are asked only for what no flag gives.
Model read_stacks(const Arguments& arguments, Arch arch,
                  const std::function<std::int64_t(Side)>& layers_of,
                  const std::function<Pattern(Side)>& pattern_of) {
  if (arch == Arch::encdec && arguments.has("--sublayers")) {
    throw InputError(
        "--sublayers is for a single stack. With --arch encdec, give -N and -M, with "
        "--encoder-pattern and --decoder-pattern.");
  }
  Model model;
  for (const Side side : both_sides) {
    if (arch == (side == Side::encoder ? Arch::decoder : Arch::encoder)) continue;
    const std::optional<std::int64_t> stated = read_layers(arguments, arch, side);
    const std::int64_t layers = stated ? *stated : layers_of(side);
    const auto text = arguments.text(flag_for(arguments, arch, side, "pattern"));
    const Pattern pattern = text ? parse_pattern(*text) : pattern_of(side);
    model.stacks[side] =
        Stack{arguments.has("--sublayers") ? one_sublayer_each(pattern) : pattern, layers};
  }
  model.validate();
  return model;
}

Model read_model(Arguments& arguments) {
  ModelConfig* config = arguments.config();
  if (config == nullptr && !arguments.has("--arch")) {
    throw InputError(
        "--arch is missing. Choose from: encoder, decoder, encdec; as in --arch encdec -N 100 -M "
        "100. Or give --config FILE.");
  }
  const Arch arch =
      arguments.has("--arch") ? *given(arguments, "--arch", choice<Arch>()) : config->arch();
  const auto layers_of = [&](Side side) {
    if (config != nullptr) return config->layers(arch, side);
    // A ladder with no depth of its own ends at its deepest rung.
    const auto depths = given(arguments, "--depths", list_of(layer_count()));
    if (!depths || arguments.has("--encoder-layers") || arguments.has("--decoder-layers"))
      refuse_missing_depth(arch, side);
    return *std::ranges::max_element(*depths);
  };
  return read_stacks(arguments, arch, layers_of, [&](Side side) {
    return config != nullptr ? config->pattern(arch, side) : paper_pattern(arch, side);
  });
}

void save_model(const Model& model, Json& json) {
  json["arch"] = name_of(model.arch());
  json.update(depths_json(model));
  for (const Side side : both_sides) {
    json[name_of(side) + "_pattern"] =
        model.stacks[side] ? Json(pattern_text(model.stack(side).pattern)) : Json();
  }
}

Model load_model(const JsonField& json) {
  Model model;
  for (const Side side : both_sides) {
    if (const auto pattern = json.optional(name_of(side) + "_pattern"))
      model.stacks[side] = Stack{parse_pattern(pattern->text())};
  }
  model = read_depths(json, model);
  model.validate();
  return model;
}

std::string model_words(const Model& model) {
  std::string words = " --arch " + name_of(model.arch());
  for (const Side side : model.sides()) {
    const Stack& stack = model.stack(side);
    words += fmt::format(" {} {}", depth_flag(side), stack.layers);
    if (stack.pattern == paper_pattern(model.arch(), side)) continue;
    words += fmt::format(" --{}-pattern {}", name_of(side), pattern_text(stack.pattern));
  }
  return words;
}

}  // namespace

std::string flag_for(const Arguments& arguments, Arch arch, Side side, std::string_view name) {
  const std::string plain = fmt::format("--{}", name);
  const std::string own = side_flag(side, name);
  const std::string other = side_flag(side == Side::encoder ? Side::decoder : Side::encoder, name);
  if (arch == Arch::encdec && arguments.has(plain)) {
    throw InputError(fmt::format("{} is for a single stack. With --arch encdec, use {} and {}.",
                                 plain, own, other));
  }
  if (arch != Arch::encdec && arguments.has(other)) {
    throw InputError(fmt::format("{} is for a stack that --arch {} lacks. Use {}.", other,
                                 name_of(arch), plain));
  }
  arguments.forbid_together(plain, own);
  return arguments.has(plain) ? plain : own;
}

Table model_settings(Model& model) {
  const Json depth{{"type", {"integer", "null"}}};
  const Json pattern{{"type", {"string", "null"}}};
  return section(
      "Model",
      {{.flags = {{"--config", "FILE",
                   "A model's configuration in JSON, YAML or TOML, or the folder that holds it. "
                   "Flags win over the file."},
                  {"--arch", "NAME", "encoder, decoder or encdec (also bert, gpt, t5)."},
                  {"--encoder-layers", "N", "The encoder's layers, from 1 to 1000000000.", "-N"},
                  {"--decoder-layers", "M", "The decoder's layers. A single stack takes -N or -M.",
                   "-M"},
                  {"--layers", "L", "The layers of every stack."},
                  {"--sublayers", "K",
                   "A single stack's residual additions, in place of its layers."},
                  {"--pattern", "LIST",
                   "One layer's sublayers, from attn, ffn and conv. Default: attn,ffn. attn+ffn is "
                   "parallel, and / splits a cycle of layers."},
                  {"--encoder-pattern", "LIST", "The same for an encoder-decoder's encoder."},
                  {"--decoder-pattern", "LIST", "And for its decoder. Default: attn,cross,ffn."}},
        .read = [&](Arguments& arguments) { model = read_model(arguments); },
        .save = [&](Json& json) { save_model(model, json); },
        .load = [&](const JsonField& json) { model = load_model(json); },
        .reproduce = [&](Script& script) { script.back() += model_words(model); },
        .schema = {{"arch", choice<Arch>().schema},
                   {"N", depth},
                   {"M", depth},
                   {"encoder_pattern", pattern},
                   {"decoder_pattern", pattern}}}});
}

Model read_model_over(Arguments& arguments, const Model& found) {
  if (arguments.has("--config")) return read_model(arguments);
  const Arch arch = given(arguments, "--arch", choice<Arch>()).value_or(found.arch());
  const auto stack = [&](Side side) {
    if (found.stacks[side]) return found.stack(side);
    if (arch == Arch::encdec) refuse_missing_depth(arch, side);
    return found.stack(found.sides().front());
  };
  const bool same_stacks = (arch == Arch::encdec) == (found.arch() == Arch::encdec);
  return read_stacks(
      arguments, arch, [&](Side side) { return stack(side).layers; },
      [&](Side side) { return same_stacks ? stack(side).pattern : paper_pattern(arch, side); });
}

}  // namespace deepnorm
