#include "report/simulator/reports.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "experiment/task.hpp"
#include "support/table.hpp"
#include "support/text.hpp"

namespace deepnorm {

std::string size_text(const Model& model, std::int64_t width, bool shows_width) {
  return depth_text(model) + (shows_width ? fmt::format(" x {}", width) : "");
}

std::string axis_text(const std::vector<Point>& points) {
  bool deepens = false;
  bool widens = false;
  for (const Point& point : points) {
    deepens = deepens || point.model != points.front().model;
    widens = widens || point.width != points.front().width;
  }
  return !widens ? "depth" : deepens ? "depth * width" : "width";
}

std::string verdict_text(const std::string& name, Verdict verdict, std::vector<Point> points) {
  std::erase_if(points, [](const Point& point) { return !point.in_fit; });
  const EnumMap<Verdict, const char*, 3> sentences{
      {"{}'s update does not grow with {}{}.", "{}'s update grows with {}{}.",
       "this run cannot tell whether {}'s update grows with {}{}."}};
  const std::string axis = axis_text(points);
  const auto size = [&](const Point& point) {
    return depth_text(point.model) +
           (axis == "depth" ? "" : fmt::format(" layers of width {}", point.width));
  };
  return fmt::format(fmt::runtime(sentences[verdict]), printable(name), axis,
                     points.size() < 2
                         ? ""
                         : fmt::format(", from {} to {}{}", size(points.front()),
                                       size(points.back()), axis == "depth" ? " layers" : ""));
}

std::string shape_text(const Simulation& simulation) {
  const Shape& shape = simulation.shape;
  std::string heads = counted(shape.heads, "head");
  if (shape.heads * shape.size_of_head() != shape.width)
    heads += fmt::format(" of {}", shape.size_of_head());
  if (shape.key_value_heads() != shape.heads)
    heads += " on " + counted(*shape.kv_heads, "key head");
  std::string block = name_of(shape.activation) + ", " + name_of(shape.norm);
  if (shape.positions == Positions::rotary) block += ", rotary";
  if (shape.qk_norm != QkNorm::none) block += ", QK-norm " + name_of(shape.qk_norm);
  if (shape.biases == Biases::none) block += ", no biases";
  return fmt::format("width {}, ffn {}, {}, {}; {} of {}", shape.width, shape.ffn, heads, block,
                     counted(simulation.batch, "sequence"),
                     counted(simulation.sequence_length, "token"));
}

std::string narrowing_text(const Simulation& simulation) {
  return fmt::format("Narrowed from width {}. The real model may need a far lower learning rate.",
                     simulation.narrowed_from.value());
}

std::string estimate_text(const std::vector<Point>& points) {
  std::vector<std::int64_t> widths;
  for (const Point& point : points) {
    if (point.is_estimated())
      widths.insert(widths.end(), point.measured_widths.begin(), point.measured_widths.end());
  }
  if (widths.empty()) return {};
  const auto [least, most] = std::minmax_element(widths.begin(), widths.end());
  return fmt::format(
      "The updates are estimates for the real width, from runs at widths {} to {}. Their intervals "
      "include the error of that step.",
      *least, *most);
}

std::string task_text(const TrainingSettings& settings) {
  if (!settings.text) return "reverse a sequence";
  const EnumMap<Arch, const char*, 3> tasks{
      {"fill in masked bytes of", "predict the next byte of", "continue a passage of"}};
  return fmt::format("{} {}", tasks[settings.simulation.model.arch()], in_quotes(*settings.text));
}

std::string schedule_text(const TrainingSettings& settings) {
  return fmt::format(
      "{} of {}, {}", counted(settings.steps, "step"), step_text(settings.simulation),
      settings.warmup > 0 ? fmt::format("warm-up {}", settings.warmup) : "no warm-up");
}

std::string text_remarks(const TrainingSettings& settings, const std::optional<TextFacts>& text) {
  if (!text) return {};
  std::string remarks = fmt::format(
      "The final loss is on held-out text. Chance is the loss of the file's own byte frequencies, "
      "{:.2f}, and byte pairs give {:.2f}.",
      text->frequency_loss, text->pair_loss);
  if (const Yardstick yardstick = yardstick_of(text); !yardstick.is_fair) {
    remarks += fmt::format(
        " On the training part those frequencies lose {:.2f}, so the held-out bytes are unlike the "
        "rest, and the run cannot be judged. Give a file of one kind of text, or shuffle its "
        "lines.",
        text->entropy);
  } else if (!yardstick.is_learnable) {
    remarks +=
        " So there may be nothing more to learn in this file, and a stall cannot be told. Give "
        "another.";
  }
  const Simulation& s = settings.simulation;
  const double passes = static_cast<double>(settings.steps) *
                        static_cast<double>(s.batch * s.sequence_length) /
                        static_cast<double>(text->training_bytes);
  if (s.model.arch() == Arch::encoder && s.sequence_length > 8)
    remarks +=
        " With --seq over 8, even a healthy encoder can stay at chance for hundreds of steps, so a "
        "stall may be a slow start.";
  if (passes > 4) {
    remarks += fmt::format(
        " The run sees each byte about {:.0f} times, so a high loss may come from learning them by "
        "heart.",
        passes);
  }
  return remarks;
}

std::string backend_text(const BackendUsed& backend, Precision precision) {
  return fmt::format("{} ({}{})", name_of(backend.kind), printable(join(backend.targets, ", ")),
                     precision == Precision::float64 ? ", float64" : "");
}

std::string step_text(const Simulation& simulation) {
  const PerTrained<const char*> tensors{
      {"the weight matrices", "the weight matrices and their biases", "every tensor"}};
  return fmt::format("{} on {}", title_of(simulation.optimizer), tensors[simulation.trained]);
}

std::string scheme_label(const Simulation& simulation, std::size_t index, const std::string& name) {
  if (index >= simulation.recipes.size()) return name;
  const Recipe& recipe = simulation.recipes[index];
  if (recipe.base && !recipe.base_width)
    return name + " with multipliers from " + depth_text(*recipe.base);
  if (recipe.base_width) return name + " from " + base_text(recipe);
  return name + (recipe.scheme.learning_rate[simulation.optimizer] == PerGroup<Rule>{}
                     ? ""
                     : " with its multipliers");
}

std::string particulars_text(const Simulation& simulation) {
  const Model& model = simulation.model;
  std::string text;
  for (const Side side : model.sides()) {
    if (model.has_paper_patterns()) break;
    text += wrapped(
        fmt::format("{} layers: {}", name_of(side), pattern_text(model.stack(side).pattern)));
  }
  std::vector<std::string> scaled;
  const Recipe* base = nullptr;
  for (const Recipe& recipe : simulation.recipes) {
    std::vector<std::string> fixed;
    for (const Side side : model.sides()) {
      for (const auto& [name, value] :
           {std::pair("alpha", recipe.alpha[side]), {"beta", recipe.beta[side]}}) {
        if (value) fixed.push_back(fmt::format("{} {} {:g}", name_of(side), name, *value));
      }
    }
    if (!fixed.empty()) {
      text += fmt::format("{} has fixed constants: {}\n", recipe.scheme.name, join(fixed, ", "));
    }
    if (!recipe.base && !recipe.base_width) continue;
    base = &recipe;
    scaled.push_back(recipe.scheme.name);
  }
  if (base == nullptr) return text;
  return text + wrapped(fmt::format("learning-rate multipliers from {} for: {}", base_text(*base),
                                    join(scaled, ", ")));
}

}  // namespace deepnorm
