#include "cli/model_flags.hpp"

#include <fmt/format.h>

#include "cli/config_flag.hpp"
#include "deepnorm/error.hpp"

namespace deepnorm {
namespace {

std::vector<Side> sides_of(Arch arch) {
  if (arch == Arch::encdec) return {Side::encoder, Side::decoder};
  return {arch == Arch::encoder ? Side::encoder : Side::decoder};
}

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
    if (arguments.has(*flag)) layers = arguments.whole(*flag, 1, max_layers);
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
  for (const Side side : sides_of(arch)) {
    const std::optional<std::int64_t> given = read_layers(arguments, arch, side);
    const std::int64_t layers = given ? *given : layers_of(side);
    const auto text = arguments.text(flag_for(arguments, arch, side, "pattern"));
    const Pattern pattern = text ? parse_pattern(*text) : pattern_of(side);
    model.stacks[side] =
        Stack{arguments.has("--sublayers") ? one_sublayer_each(pattern) : pattern, layers};
  }
  model.validate();
  report_config(arguments);
  return model;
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

FlagGroup model_flags() {
  return {"Model",
          {{"--config", "FILE",
            "A model's config.json or its folder, or a torchscale or fairseq configuration as "
            "JSON. Flags win over the file."},
           {"--arch", "NAME", "encoder, decoder or encdec (also bert, gpt, t5)."},
           {"-N,--encoder-layers", "N", "The encoder's layers, from 1 to 1000000000."},
           {"-M,--decoder-layers", "M", "The decoder's layers. A single stack takes -N or -M."},
           {"--layers", "L", "The layers of every stack."},
           {"--sublayers", "K", "A single stack's residual additions, in place of its layers."},
           {"--pattern", "LIST",
            "One layer's sublayers, from attn, ffn and conv. Default: attn,ffn. attn+ffn is "
            "parallel, and / splits a cycle of layers."},
           {"--encoder-pattern", "LIST", "The same for an encoder-decoder's encoder."},
           {"--decoder-pattern", "LIST", "And for its decoder. Default: attn,cross,ffn."}}};
}

Arch read_arch(const Arguments& arguments) {
  if (const std::optional<Arch> arch = arguments.choice<Arch>("--arch")) return *arch;
  if (ModelConfig* config = given_config(arguments)) return config->arch();
  throw InputError(
      "--arch is missing. Choose from: encoder, decoder, encdec; as in --arch encdec -N 100 -M "
      "100. Or give --config FILE.");
}

Model read_model(const Arguments& arguments, std::optional<std::int64_t> default_depth) {
  ModelConfig* config = given_config(arguments);
  const Arch arch = read_arch(arguments);
  if (arguments.has("--encoder-layers") || arguments.has("--decoder-layers")) default_depth.reset();
  return read_stacks(
      arguments, arch,
      [&](Side side) {
        if (config == nullptr && !default_depth) refuse_missing_depth(arch, side);
        return config != nullptr ? config->layers(arch, side) : *default_depth;
      },
      [&](Side side) {
        return config != nullptr ? config->pattern(arch, side) : paper_pattern(arch, side);
      });
}

Model read_model_over(const Arguments& arguments, const Model& found) {
  if (arguments.has("--config")) return read_model(arguments);
  const Arch arch = arguments.choice<Arch>("--arch").value_or(found.arch());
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
