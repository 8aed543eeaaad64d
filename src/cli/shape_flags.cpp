#include <fmt/format.h>

#include "cli/config_flag.hpp"
#include "cli/model_flags.hpp"
#include "deepnorm/error.hpp"

namespace deepnorm {
namespace {

Shape with_flags(const Arguments& arguments, Shape shape) {
  shape.width = arguments.whole("--width", 1, max_width).value_or(shape.width);
  if (arguments.has("--width")) shape.ffn = 2 * shape.width;
  shape.ffn = arguments.whole("--ffn", 1, max_ffn).value_or(shape.ffn);
  shape.heads = arguments.whole("--heads", 1, max_width).value_or(shape.heads);
  shape.activation = arguments.choice<Activation>("--activation").value_or(shape.activation);
  shape.norm = arguments.choice<Norm>("--norm").value_or(shape.norm);
  return shape;
}

/// The stack whose shape the simulator gives to both.
Side leading_side(const Arguments& arguments) {
  return read_arch(arguments) == Arch::encoder ? Side::encoder : Side::decoder;
}

void take_functions(const Arguments& arguments, Side side, Shape& shape) {
  ModelConfig* config = given_config(arguments);
  if (config == nullptr) return;
  if (!arguments.has("--activation")) {
    const auto branch = config->feed_forward(side);
    if (!branch) config->assume_default("activation", name_of(shape.activation));
    if (branch) shape.activation = branch->activation;
  }
  if (!arguments.has("--norm")) {
    const std::optional<Norm> norm = config->norm(side);
    if (!norm) config->assume_default("norm", name_of(shape.norm));
    shape.norm = norm.value_or(shape.norm);
  }
}

/// Flags, then the config, then the defaults. The heads may not divide the width.
Shape stack_shape(const Arguments& arguments, Side side, const Shape& defaults) {
  Shape shape = with_flags(arguments, defaults);
  ModelConfig* config = given_config(arguments);
  if (config == nullptr) return shape;
  const std::optional<std::int64_t> width = given_size(arguments, "--width", "width", side);
  if (!width) {
    throw InputError(
        fmt::format("{} holds no width, such as hidden_size. Give --width.", config->source()));
  }
  shape.width = *width;
  const std::optional<std::int64_t> heads = given_size(arguments, "--heads", "heads", side);
  if (!heads) config->assume_default("heads", std::to_string(shape.heads));
  shape.heads = heads.value_or(shape.heads);
  if (!arguments.has("--ffn")) shape.ffn = config->ffn(side, shape.width);
  take_functions(arguments, side, shape);
  return shape;
}

/// A head size in the file belongs to the file's own width and heads.
std::optional<std::int64_t> given_head_size(const Arguments& arguments, Side side) {
  if (arguments.has("--width") || arguments.has("--heads")) {
    return arguments.whole("--head-size", 1, max_width);
  }
  return given_size(arguments, "--head-size", "head_size", side);
}

}  // namespace

std::optional<std::int64_t> given_size(const Arguments& arguments, const std::string& flag,
                                       std::string_view setting, Side side) {
  if (arguments.has(flag)) return arguments.whole(flag, 1, flag == "--ffn" ? max_ffn : max_width);
  ModelConfig* config = given_config(arguments);
  return config != nullptr ? config->size(setting, side, flag) : std::nullopt;
}

FlagGroup shape_flags(const Shape& defaults) {
  return {
      "Shape",
      {{"--width", "D", fmt::format("The model's width. Default: {}.", defaults.width)},
       {"--ffn", "D", "The feed-forward width. Default: twice the width."},
       {"--heads", "H",
        fmt::format("Attention heads, which must divide the width. Default: {}.", defaults.heads)},
       {"--activation", "NAME", "relu, gelu or swiglu. Default: relu."},
       {"--norm", "NAME", "layernorm or rmsnorm. Default: layernorm."}}};
}

Shape read_shape(const Arguments& arguments, const Shape& defaults) {
  if (!arguments.has("--config")) return read_small_shape(arguments, defaults);
  const Side side = leading_side(arguments);
  Shape shape = stack_shape(arguments, side, defaults);
  if (given_head_size(arguments, side)) {
    while (shape.width % shape.heads != 0) --shape.heads;
  }
  shape.validate();
  report_config(arguments);
  return shape;
}

Shape read_small_shape(const Arguments& arguments, const Shape& defaults) {
  Shape shape = with_flags(arguments, defaults);
  if (arguments.has("--config")) take_functions(arguments, leading_side(arguments), shape);
  shape.validate();
  report_config(arguments);
  return shape;
}

Sizes read_sizes(const Arguments& arguments, Side side) {
  const Shape shape = stack_shape(arguments, side, {});
  const std::optional<std::int64_t> head_size = given_head_size(arguments, side);
  if (!head_size) shape.validate();
  return {.width = shape.width,
          .ffn = shape.ffn,
          .heads = shape.heads,
          .kv_heads = given_size(arguments, "--kv-heads", "kv_heads", side).value_or(shape.heads),
          .head_size = head_size.value_or(shape.width / shape.heads),
          .gated = shape.activation == Activation::swiglu};
}

std::vector<std::string> simulation_caveats(const Arguments& arguments, const Shape& run) {
  std::vector<std::string> caveats;
  ModelConfig* config = given_config(arguments);
  if (config == nullptr) return caveats;
  const Side side = leading_side(arguments);
  const Sizes real = read_sizes(arguments, side);
  const auto add = [&](const std::string& has, const std::string& runs) {
    caveats.push_back(fmt::format("the model has {}; the simulator runs {}.", has, runs));
  };
  const auto says = [&](const char* setting) {
    return config->says(setting, side).value_or(false);
  };
  if (const auto experts = config->size("experts", side, "").value_or(0); experts > 1) {
    add(fmt::format("{} experts", experts),
        fmt::format("one dense feed-forward branch of width {}", run.ffn));
  }
  if (says("rotary")) add("rotary positions", "attention without positions");
  if (says("state_space"))
    add("state-space or linear-attention layers", "softmax attention for them");
  if (says("latent_attention"))
    add("low-rank latent attention", "full query, key and value matrices");
  if (says("windowed")) add("a sliding attention window", "attention over the whole sequence");
  if (real.kv_heads < real.heads) {
    add(fmt::format("grouped key and value heads ({})", real.kv_heads), "one for each query head");
  }
  if (real.heads * real.head_size != real.width) {
    add(fmt::format("{} heads of size {}", real.heads, real.head_size),
        fmt::format("{} of size {}", run.heads, run.width / run.heads));
  }
  if (!arguments.has("--activation")) {
    const auto branch = config->feed_forward(side);
    if (branch && !branch->differs.empty()) add(branch->differs, name_of(run.activation));
  }
  if (says("no_biases")) add("matrices without biases", "each with a bias that starts at 0");
  if (read_arch(arguments) == Arch::encdec) {
    if (const Sizes encoder = read_sizes(arguments, Side::encoder); encoder != real) {
      add(fmt::format("an encoder of another shape (width {}, feed-forward {}, {} heads)",
                      encoder.width, encoder.ffn, encoder.heads),
          "the decoder's shape in both stacks");
    }
  }
  report_config(arguments);
  return caveats;
}

}  // namespace deepnorm
