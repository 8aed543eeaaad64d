#include "audit/rehearsal.hpp"

#include <cmath>

namespace deepnorm {
namespace {

double measured(const JsonField& parent, std::string_view key) {
  return parent.has(key) ? parent[key].number_or_nan() : std::nan("");
}

std::optional<Leak> read_leak(const JsonField& parent, std::string_view key) {
  if (!parent.optional(key)) return std::nullopt;
  const std::vector<JsonField> sizes = parent[key].items();
  if (sizes.size() != 3) parent[key].refuse("three numbers");
  return Leak{sizes[0].number_or_nan(), sizes[1].number_or_nan(), sizes[2].number_or_nan()};
}

}  // namespace

Rehearsal read_rehearsal(const JsonField& field) {
  Rehearsal seen{.chance = measured(field, "chance"),
                 .excess_loss = measured(field, "excess_loss"),
                 .across_first_axis = read_leak(field, "across_first_axis"),
                 .across_second_axis = read_leak(field, "across_second_axis"),
                 .from_future = read_leak(field, "from_future"),
                 .stream_dropout = texts_of(field["stream_dropout"]),
                 .heavy_dropout = texts_of(field["heavy_dropout"]),
                 .is_resumed = field["resumed"].boolean()};
  if (const auto own = field.optional("distinct_tokens")) seen.has_distinct_tokens = own->boolean();
  if (const auto axis = field.optional("time_axis")) seen.time_axis = axis->whole(0, 1);
  if (const auto causal = field.optional("causal")) seen.is_causal = causal->boolean();
  for (const JsonField& loss : field["losses"].items()) seen.losses.push_back(loss.number_or_nan());
  if (seen.losses.empty()) field["losses"].refuse("at least one loss");
  double update = 0;
  for (const JsonField& one : field["tensors"].items()) {
    const std::optional<JsonField> has = one.optional("has_gradient");
    seen.tensors.push_back(
        {one["name"].text(), has ? std::optional(has->boolean()) : std::nullopt,
         measured(one, "last_gradient"), measured(one, "norm"), measured(one, "first_step"),
         measured(one, "all_steps"), measured(one, "loss_slope"), measured(one, "shrinkage"),
         measured(one, "changed"), measured(one, "eps"), one["may_be_idle"].boolean()});
    if (one.has("update_part")) update += measured(one, "update_part");
  }
  for (const JsonField& one : field["layers"].items()) {
    seen.layers.push_back({one["name"].text(), measured(one, "stream_rms"),
                           measured(one, "gradient_rms"), measured(one, "update_part") / update,
                           measured(one, "attention_logits"), measured(one, "token_similarity")});
  }
  return seen;
}

}  // namespace deepnorm
