#include <fmt/format.h>

#include <stdexcept>

#include "experiment/verdict.hpp"
#include "report/simulator/reports.hpp"

namespace deepnorm {
namespace {

/// A setting as the reader would give it. Rates from a file came from no setting of ours.
std::string setting_text(const std::string& name, RateSource source) {
  if (source == RateSource::simulator) return "--" + name;
  return source == RateSource::pytorch ? '`' + name + "=`" : name;
}

}  // namespace

std::string doubt_text(const LadderDoubt& doubt, RateSource source) {
  const bool is_simulated = source == RateSource::simulator;
  const std::string layers = doubt.model ? layers_text(*doubt.model) : "";
  const std::string stack = doubt.side ? name_of(*doubt.side) : "stack";
  const std::string depths = setting_text("depths", source);
  const auto [from, to] = doubt.depths;
  switch (doubt.kind) {
    case LadderDoubt::Kind::not_finite:
      return fmt::format("An update is not finite at {}.{}", layers,
                         doubt.value > 0 ? " Lower --lr, or leave it out." : "");
    case LadderDoubt::Kind::no_power:
      return fmt::format(
          "At {}, no power of the width fits the small widths, so they say little of the real one. "
          "Run it without --narrow, at the largest --width that you can afford.",
          layers);
    case LadderDoubt::Kind::collapsed:
      return fmt::format(
          "The {}'s tokens have collapsed at {}: their similarity is {:.3f}. The lower layers' "
          "gradients vanish in such a stack, so its update says little.{}",
          stack, layers, doubt.value, is_simulated ? " Try train." : "");
    case LadderDoubt::Kind::muted:
      return fmt::format(
          "At {}, the {}'s branches together can add only {:.2g} of the residual stream, so it may "
          "not learn{}",
          layers, stack, doubt.value,
          is_simulated ? ". Lower alpha, or raise the branch multiplier."
                       : ", and the update is that of the tensors outside it.");
    case LadderDoubt::Kind::drowned:
      return fmt::format(
          "A step moved the output by {:.2g}, which drowns in float32's rounding. Raise --lr, "
          "leave it out, or use --precision float64.",
          doubt.value);
    case LadderDoubt::Kind::unmoved:
      return fmt::format(
          "At {}, a step did not move the output, so an update is 0.{}", layers,
          is_simulated ? " Use a larger --width, gains above 0, or --precision float64." : "");
    case LadderDoubt::Kind::partly_moved:
      return fmt::format(
          "At {}, the step reached only {:.0f}% of the sublayers. The others are frozen, in no "
          "group, or cut off from the gradient, so the update is not that of the whole stack.",
          layers, 100 * doubt.value);
    case LadderDoubt::Kind::gradient_cut:
      return fmt::format(
          "At {}, the gradient is cut off inside the stack, as by detach or no_grad, so the update "
          "is not that of the whole stack.",
          layers);
    case LadderDoubt::Kind::unregistered_weights:
      return fmt::format(
          "At {}, the model uses weights that are not among its parameters, as in a plain Python "
          "list of layers. They never train, so the update is not that of the whole stack.",
          layers);
    case LadderDoubt::Kind::larger_step_blew_up:
      return fmt::format("At {}, a larger step blew up.", layers);
    case LadderDoubt::Kind::not_smooth:
      return fmt::format(
          "At {}, a larger step gave {:.2g} times the update per unit of learning rate. The output "
          "is not smooth in the weights, or it is noisy, so the measurement is not reliable.",
          layers, doubt.value);
    case LadderDoubt::Kind::below_base:
      return fmt::format(
          "The fit starts at the base depth, and from there the ladder spans less than {}x. Give "
          "{} {},{},{},{}.",
          least_span, depths, from, 2 * from, 4 * from, to);
    case LadderDoubt::Kind::short_span:
      return fmt::format("The ladder spans less than {}x. Add {} up to {} or more.", least_span,
                         depths, to);
    case LadderDoubt::Kind::narrow_span:
      return fmt::format(
          "The ladder spans less than {}x in width, and less than {}x in depth times width. Add a "
          "larger model.",
          least_width_span, least_span);
    case LadderDoubt::Kind::saturated:
      return fmt::format(
          "A step moved the normalized output by {:.2g}, so it is saturated and the update reads "
          "too low. Lower --lr, or leave it out.",
          doubt.value);
    case LadderDoubt::Kind::undecided:
      return fmt::format(
          "The slope's interval holds the threshold, {}. More {}, or a wider span of {}, would "
          "settle it.",
          slope_threshold, setting_text("trials", source), depths);
    case LadderDoubt::Kind::levelling:
      return fmt::format(
          "The update rises, with the slope {:+.2f}, but the theory expects it to level off, and "
          "the last two points do not show growth. Give {} {},{},{} to see.",
          doubt.value, depths, from, 3 * from, to);
    case LadderDoubt::Kind::late_growth:
      if (from == to)
        return fmt::format(
            "The whole ladder is flat, but its wider half has the slope {:+.2f}. Add a wider "
            "model.",
            doubt.value);
      return fmt::format(
          "The whole ladder is flat, but from {} to {} layers the slope is {:+.2f}. Add deeper {}.",
          from, to, doubt.value, depths);
    case LadderDoubt::Kind::growing_kind:
      return fmt::format(
          "The total is flat, but the update from {} has the slope {:+.2f}, and will lift it in a "
          "larger model. Scale that kind's learning rate by its multiplier.",
          printable(doubt.tensors), doubt.value);
    case LadderDoubt::Kind::no_similarity:
      return fmt::format(
          "Token similarity was not measured, so a collapse, which also flattens the update, is "
          "not ruled out. {}",
          source == RateSource::file ? "Give each point its token_similarity, and with both N and "
                                       "M its encoder_token_similarity."
                                     : "Run it again, with two tokens or more in a sequence.");
    case LadderDoubt::Kind::vanishing:
      return fmt::format(
          "The update vanishes as the model grows, so a large one may barely train.{}",
          is_simulated ? ""
                       : " Look for a residual that is added twice, or a learning rate that is "
                         "scaled twice.");
  }
  throw std::invalid_argument("not a doubt");
}

std::string note_text(const std::vector<LadderDoubt>& doubts, RateSource source) {
  std::vector<std::string> sentences;
  for (const LadderDoubt& doubt : doubts) {
    if (sentences.empty() || doubt.kind >= LadderDoubt::Kind::no_similarity)
      sentences.push_back(doubt_text(doubt, source));
  }
  return join(sentences, " ");
}

}  // namespace deepnorm
