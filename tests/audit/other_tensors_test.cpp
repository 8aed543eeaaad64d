#include "checkpoints.hpp"

namespace deepnorm::test {
namespace {

using Names = std::vector<std::string>;

TEST_CASE("NaN and infinity fail in any tensor") {
  for (const char* name : {"lm_head.weight", "layers.0.norm3.weight", "layers.0.linear1.bias",
                           "layers.0.gate.weight", "odd"}) {
    for (const double value : {std::nan(""), HUGE_VAL, -HUGE_VAL}) {
      for (FreshWeights weights : {right_encoder(2), FreshWeights()}) {
        weights.add_vector(name, 32, 1);
        weights[name].values[31] = value;
        const WeightAudit audit = audited(weights, {}, Dtype::bf16);
        REQUIRE(summary(audit) == "fail not_finite()");
        CHECK(audit.findings[0].tensors == Names{name});
      }
    }
  }
}

TEST_CASE("a mask may hold minus infinity, and nothing else that is not finite") {
  FreshWeights weights = right_encoder();
  weights.add_vector("causal_mask", 4, -HUGE_VAL);
  CHECK(summary(audited(weights)) == "pass");
  CHECK(audited(weights).unchecked == Names{"causal_mask"});
  weights["causal_mask"].values[0] = std::nan("");
  CHECK(summary(audited(weights)) == "fail not_finite()");
}

TEST_CASE("repeated shards, a dead half and outliers fail at the right scale") {
  const auto with = [](const std::function<void(std::vector<double>&)>& spoil) {
    FreshWeights weights = right_encoder();
    for (int layer = 0; layer < 4; ++layer)
      spoil(weights[fmt::format("layers.{}.linear1.weight", layer)].values);
    return summary(audited(weights));
  };
  CHECK(with([](auto& all) {
          std::copy_n(all.begin(), all.size() / 2, all.end() - std::ssize(all) / 2);
        }) == "fail repeated_shards(ffn)");
  CHECK_CONTAINS(with([](auto& all) {
                   for (std::size_t i = 0; i < all.size(); ++i) all[i] = all[i - i % 32 + i % 16];
                 }),
                 "repeated_shards(ffn)");
  CHECK(with([](auto& all) {
          for (auto& value : all) value *= std::sqrt(2.0);
          std::fill_n(all.begin(), all.size() / 2, 0);
        }) == "fail dead_part(ffn)");
  CHECK_CONTAINS(with([](auto& all) { all[7] = -2; }), "fail outliers(ffn)");
}

TEST_CASE("a norm gain must be 1") {
  for (const double gain : {0.0, -1.0, single_beta(4), 10.0}) {
    FreshWeights weights = right_encoder();
    weights.scale("layers.2.norm1.weight", gain);
    weights.add_vector("norm.weight", 32, gain);
    const WeightAudit audit = audited(weights);
    REQUIRE(summary(audit) == "fail norm_gain()");
    CHECK(audit.findings[0].tensors == Names{"layers.2.norm1.weight", "norm.weight"});
  }
  FreshWeights zeroed = right_encoder();
  FreshWeights drawn = zeroed;
  for (NamedTensor& tensor : drawn.tensors) {
    if (tensor.shape.size() > 1) continue;
    zeroed.scale(tensor.name, 0);
    std::copy_n(drawn.tensors[0].values.begin(), 32, tensor.values.begin());
  }
  CHECK(summary(audited(zeroed)) == "fail norm_gain()");
  CHECK(summary(audited(drawn)) == "fail norm_gain()");
}

TEST_CASE("Gemma stores a gain of 1 as 0") {
  const auto with = [](double stored, const std::string& family, const char* more = nullptr) {
    FreshWeights weights;
    add_layers(weights, "model.layers", 2, llama_modules, xavier_with(0.5));
    add_norms(weights, "model.layers", 2, "input_layernorm post_attention_layernorm", stored);
    if (more != nullptr) add_norms(weights, "model.layers", 2, more, stored);
    return summary(audited(weights, of_family(family)));
  };
  CHECK(with(0, "gemma") == "pass");
  CHECK(with(1, "gemma") == "fail norm_gain()");
  CHECK(with(-1, "gemma") == "fail norm_gain()");
  CHECK(with(0, "llama") == "fail norm_gain()");
  CHECK(with(0, "") == "inconclusive");
  CHECK(with(1, "") == "pass");
  CHECK(with(0, "", "pre_feedforward_layernorm") == "pass");
  CHECK(with(0, "", "pre_feedforward_layernorm post_feedforward_layernorm") ==
        "fail output_norm()");
}

TEST_CASE("a large bias fails, and a framework's own does not") {
  const auto with = [](const char* name, double value) {
    FreshWeights weights = right_encoder();
    weights.add_vector(name, 32, value);
    return audited(weights, {.strict = true});
  };
  for (const char* name :
       {"layers.1.linear2.bias", "layers.1.self_attn.in_proj_bias", "layers.1.norm1.bias"}) {
    CHECK(summary(with(name, 1)) == "fail large_bias()");
    // The most that nn.Linear draws is 1/sqrt(32).
    CHECK(summary(with(name, 0.17)) == "pass");
    CHECK(with(name, 0.17).unchecked.empty());
  }
  const WeightAudit prior = with("head.bias", -4.6);
  CHECK(summary(prior) == "pass");
  CHECK(prior.unchecked == Names{"head.bias"});
}

TEST_CASE("beta on the embedding or the head is named") {
  const auto with = [](double gain, bool strict) {
    FreshWeights weights = right_encoder(6);
    weights.add("embed_tokens.weight", 500, 32, {{32, gain}});
    weights.add_xavier("lm_head.weight", 500, 32, gain);
    return audited(weights, {.strict = strict});
  };
  CHECK(summary(with(1, true)) == "pass");
  CHECK(with(1, true).unchecked.empty());
  const WeightAudit strict = with(single_beta(6), true);
  REQUIRE(summary(strict) == "fail outer_scaled()");
  CHECK(strict.findings[0].tensors == Names{"embed_tokens.weight", "lm_head.weight"});
  CHECK(summary(with(single_beta(6), false)) == "fail outer_scaled()");
  CHECK(with(7, true).unchecked == Names{"embed_tokens.weight", "lm_head.weight"});
  const WeightAudit zero = with(0, false);
  REQUIRE(summary(zero) == "fail constant()");
  CHECK(zero.findings[0].tensors == Names{"embed_tokens.weight"});
}

}  // namespace
}  // namespace deepnorm::test
