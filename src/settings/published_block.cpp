#include "settings/published_block.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "support/names.hpp"

namespace deepnorm {
namespace {

std::optional<std::int64_t> size_in(ModelConfig& config, std::string_view setting, Side side) {
  return if_readable([&] { return config.size(setting, side, ""); });
}

bool has_values_of_another_size(ModelConfig& config, Side side) {
  const std::optional<std::int64_t> width = size_in(config, "width", side);
  const std::optional<std::int64_t> heads = size_in(config, "heads", side);
  if (!width || !heads) return false;
  const std::int64_t head = size_in(config, "head_size", side).value_or(*width / *heads);
  return size_in(config, "value_width", side).value_or(head * *heads) != head * *heads ||
         size_in(config, "value_head_size", side).value_or(head) != head;
}

}  // namespace

std::int64_t heads_to_a_key(ModelConfig& config, Side side) {
  const std::int64_t heads = size_in(config, "heads", side).value_or(1);
  return std::max<std::int64_t>(1, heads / size_in(config, "kv_heads", side).value_or(heads));
}

QkNorm published_qk_norm(ModelConfig& config, Side side) {
  const std::optional<std::string> kind = if_readable([&] { return config.qk_norm(side); });
  return kind ? parse_name<QkNorm>(*kind, "qk_norm") : QkNorm::none;
}

const Scheme* published_scheme(ModelConfig& config, Side side) {
  const std::optional<NormSites> sites = if_readable([&] { return config.norm_sites(side); });
  for (const char* name : {"postln", "preln", "subln", "sandwich", "outnorm"}) {
    if (scheme_named(name).norm_sites == sites) return &scheme_named(name);
  }
  return nullptr;
}

std::vector<Difference> differences(Arguments& arguments, Side side, const Shape& simulated,
                                    Size size) {
  ModelConfig& config = *arguments.config();
  std::vector<Difference> all;
  const auto add_if = [&](bool is_so, const std::string& has, const std::string& instead) {
    if (is_so) all.push_back({has, instead});
  };
  const auto says = [&](const char* setting) { return arguments.config_says(setting, side); };

  const std::int64_t experts = size_in(config, "experts", side).value_or(0);
  add_if(experts > 1, fmt::format("{} experts", experts),
         fmt::format("one dense feed-forward branch of width {}", simulated.ffn));
  const bool rotates = simulated.positions == Positions::rotary;
  add_if(!rotates && says("rotary"), "rotary positions", "attention without positions");
  add_if(rotates && says("partial_rotary"), "rotary positions on a part of each head",
         "them on the whole head");
  add_if(rotates && says("rotary_skips_layers"), "rotary positions in only some layers",
         "them in all");
  // Random weights make the two pairings alike, and a vector's do not.
  add_if(rotates && size == Size::small && says("rotary_pairs_neighbours"),
         "rotary positions that pair neighbouring features", "pairs half a head apart");
  add_if(says("other_logits"), "a scale, cap or bias of its own on the attention logits",
         "plain q.k/sqrt(head size)");
  add_if(simulated.norm == Norm::layernorm && says("bare_norms"), "norms without a shift or a gain",
         "norms with both");
  add_if(says("state_space"), "state-space or linear-attention layers",
         "softmax attention for them");
  add_if(says("latent_attention"), "low-rank latent attention",
         "full query, key and value matrices");
  add_if(says("windowed"), "a sliding attention window", "attention over the whole sequence");
  add_if(has_values_of_another_size(config, side), "value heads of another size than its key heads",
         "one size for both");
  const std::int64_t group = heads_to_a_key(config, side);
  const std::int64_t simulated_group = simulated.heads / simulated.key_value_heads();
  add_if(group > 1 && (size == Size::real ? simulated_group != group : simulated_group == 1),
         fmt::format("{} query heads to a key head", group), std::to_string(simulated_group));
  const QkNorm qk_norm = published_qk_norm(config, side);
  add_if(qk_norm != QkNorm::none && qk_norm != simulated.qk_norm, "--qk-norm " + name_of(qk_norm),
         "--qk-norm " + name_of(simulated.qk_norm));
  if (!arguments.has("--activation")) {
    const auto branch = config.feed_forward(side);
    if (branch) add_if(!branch->differs.empty(), branch->differs, name_of(simulated.activation));
  }
  const bool has_biases = simulated.biases == Biases::all;
  const char* biases = has_biases ? "each with a bias" : "none with a bias";
  add_if(has_biases && says("no_biases"), "matrices without biases", biases);
  add_if(says("some_biases"), "biases on only some matrices", biases);
  return all;
}

}  // namespace deepnorm
