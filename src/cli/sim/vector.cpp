#include <fmt/format.h>

#include "cli/config_flag.hpp"
#include "cli/model_flags.hpp"
#include "cli/output.hpp"
#include "cli/sim/commands.hpp"
#include "cli/sim/result_output.hpp"
#include "cli/sim/simulation_flags.hpp"
#include "deepnorm/error.hpp"
#include "experiment/known_answer.hpp"
#include "formats/files.hpp"
#include "formats/model_json.hpp"
#include "formats/table.hpp"
#include "report/wording.hpp"
#include "theory/text.hpp"

namespace deepnorm {
namespace {

constexpr Shape vector_shape{.width = 16, .ffn = 32};
constexpr std::int64_t vector_batch = 2;
constexpr std::int64_t vector_length = 5;

/// What a test needs to know beside the tensors. The file's metadata holds the same.
Json description_of(const Simulation& s, const KnownAnswer& answer) {
  Json json = Json::object({{"schema", json_schema},
                            {"command", "vector"},
                            {"arch", name_of(s.model.arch())},
                            {"scheme", s.recipes.front().scheme.name},
                            {"N", layers_json(s.model, Side::encoder)},
                            {"M", layers_json(s.model, Side::decoder)},
                            {"width", s.shape.width},
                            {"ffn", s.shape.ffn},
                            {"heads", s.shape.heads},
                            {"activation", name_of(s.shape.activation)},
                            {"norm", name_of(s.shape.norm)},
                            {"norm_epsilon", StackConstants{}.norm_epsilon},
                            {"seed", s.seed},
                            {"tolerance", answer.tolerance},
                            {"missing_alpha_error", answer.missing_alpha_error}});
  const Constants constants = derive(s.model, s.recipes.front());
  for (const Side side : both_sides) {
    const bool present = s.model.stacks[side].has_value();
    json[name_of(side) + "_alpha"] = present ? Json(constants[side].alpha) : Json();
    json[name_of(side) + "_pattern"] =
        present ? Json(pattern_text(s.model.stack(side).pattern)) : Json();
  }
  return json;
}

/// safetensors takes strings only.
std::vector<std::pair<std::string, std::string>> metadata_of(const Json& description) {
  std::vector<std::pair<std::string, std::string>> metadata;
  for (const auto& [key, field] : JsonField(description, "").members()) {
    if (!field.is_null())
      metadata.emplace_back(key, field.is_text() ? field.text() : field.json().line());
  }
  return metadata;
}

std::string vector_text(const std::string& path, const Simulation& s, const KnownAnswer& answer) {
  std::string advice = fmt::format(
      "Load its weights into your layers, feed them {}, and compare with output, in train and in "
      "eval mode, without dropout. Allow an absolute error of {:.2g}.",
      s.model.arch() == Arch::encdec ? "encoder_input and decoder_input"
                                     : name_of(s.model.arch()) + "_input",
      answer.tolerance);
  if (s.model.arch() == Arch::encdec) advice += " Compare the encoder's with encoder_output too.";
  if (answer.missing_alpha_error) {
    advice += fmt::format(
        " Alpha left off the lowest, middle or highest sublayer gave an error of at least {:.2g}.",
        *answer.missing_alpha_error);
  }
  return fmt::format("Wrote {}: {}, {}\n{}\n{}\n{}", in_quotes(path), s.recipes.front().scheme.name,
                     title_of(s.model), shape_text(s), particulars_text(s), wrapped(advice));
}

Exit run_vector(const Arguments& arguments) {
  const std::optional<std::string> path = arguments.text("--output");
  if (!path) throw InputError("no output is named. Add -o vector.safetensors.");
  check_result_flags(arguments);
  const Model model = read_model(arguments);
  const Simulation simulation{
      .model = model,
      .recipes = {read_recipe_without_rates(arguments, model)},
      .shape = read_small_shape(arguments, vector_shape),
      .batch = arguments.whole("--batch", 1, max_tokens).value_or(vector_batch),
      .sequence_length = arguments.whole("--seq", 1, max_sequence_length).value_or(vector_length),
      .seed = read_seed(arguments)};
  for (const std::string& caveat : simulation_caveats(arguments, simulation.shape))
    print_note(caveat);
  const KnownAnswer answer = known_answer(simulation);
  Json json = description_of(simulation, answer);
  write_file(*path, safetensors_bytes(answer.tensors, Dtype::f32, metadata_of(json)));
  if (answer.missing_alpha_error && *answer.missing_alpha_error < 2 * answer.tolerance) {
    print_warning(
        "alpha left off a single sublayer may stay within the tolerance. Test fewer layers too, "
        "with the real depth's --alpha.");
  }
  json["file"] = *path;
  add_config_json(arguments, json);
  print(arguments.has("--json") ? json.dump() : vector_text(*path, simulation, answer));
  return Exit::done;
}

}  // namespace

Command vector_command() {
  return {.name = "vector",
          .summary = "Write weights, inputs and the right output, to test your own forward pass.",
          .examples = {"deepnorm-sim vector --arch encoder -N 100 -o vector.safetensors"},
          .groups = {model_flags(),
                     recipe_flags(),
                     shape_flags(vector_shape),
                     {"Inputs",
                      {{"--batch", "B", fmt::format("Sequences. Default: {}.", vector_batch)},
                       {"--seq", "T", fmt::format("Tokens in each. Default: {}.", vector_length)},
                       seed_flag()}},
                     {"Output",
                      {{"-o,--output", "FILE", "The .safetensors file to write."}, json_flag()}}},
          .run = run_vector};
}

}  // namespace deepnorm
