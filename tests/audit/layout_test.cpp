#include "audit/file/weights.hpp"
#include "checkpoints.hpp"

namespace deepnorm::test {
namespace {

/// Four layers with kernels as Flax and Keras store them. `modules` is as for add_layers.
template <class Prefix>
FreshWeights kernels(Prefix prefix, const char* modules, const char* suffix, double value_gain) {
  FreshWeights weights;
  const std::vector<std::string_view> names = split(modules, ' ');
  const std::vector<std::vector<std::int64_t>> shapes{{32, 4, 8}, {32, 2, 8}, {32, 2, 8},
                                                      {4, 8, 32}, {32, 80},   {80, 32}};
  const std::array<std::int64_t, 6> other_side{32, 16, 16, 32, 80, 80};
  for (int layer = 0; layer < 4; ++layer) {
    for (std::size_t i = 0; i < names.size(); ++i) {
      weights.add_xavier(fmt::format("{}/{}/{}", prefix(layer), names[i], suffix), 32,
                         other_side.at(i),
                         i < 2    ? 1
                         : i == 2 ? value_gain
                                  : single_beta(4));
      weights.tensors.back().shape = shapes[i];
    }
  }
  return weights;
}

TEST_CASE("Flax and Keras kernels are [inputs][outputs], with an axis of heads") {
  const auto flax = [](double value_gain) {
    return kernels([](int layer) { return fmt::format("params/Encoder_0/encoderblock_{}", layer); },
                   "SelfAttention_0/query SelfAttention_0/key SelfAttention_0/value "
                   "SelfAttention_0/out MlpBlock_0/Dense_0 MlpBlock_0/Dense_1",
                   "kernel", value_gain);
  };
  const auto keras = [](double value_gain) {
    return kernels(
        [](int layer) {
          return layer == 0 ? "transformer_encoder" : fmt::format("transformer_encoder_{}", layer);
        },
        "self_attention_layer/query self_attention_layer/key self_attention_layer/value "
        "self_attention_layer/attention_output feedforward_intermediate_dense "
        "feedforward_output_dense",
        "kernel:0", value_gain);
  };
  for (const FreshWeights& weights : {flax(single_beta(4)), keras(single_beta(4))}) {
    const WeightAudit audit = audited(weights, {.strict = true});
    CHECK(summary(audit) == "pass");
    CHECK(audit.checked == 24);
    CHECK(audit.roles.at(2).matrix.rows == 16);
    CHECK(audit.roles.at(4).matrix.rows == 80);
  }
  CHECK(summary(audited(flax(1))) == "fail not_scaled(v)");
  CHECK(summary(audited(keras(1))) == "fail not_scaled(v)");
}

TEST_CASE("stacked experts are judged one by one, whichever way they are stored") {
  const auto with = [](bool transposed, double last_gain) {
    FreshWeights weights;
    add_layers(weights, "layers", 2, "attn.q attn.k attn.v attn.o", xavier_with(0.5));
    const double deviation = 0.5 * std::sqrt(2.0 / (48 + 32));
    for (const std::string at : {"layers.0.mlp.", "layers.1.mlp."}) {
      weights.add_xavier(at + "gate.weight", 4, 32, 1);
      weights.add(at + "experts.gate_up_proj", 4, 96 * 32, {{32, deviation}});
      weights.tensors.back().shape = {4, transposed ? 32 : 96, transposed ? 96 : 32};
      weights.add(at + "experts.down_proj", 4, 48 * 32,
                  {{3 * 48 * 32, deviation}, {48 * 32, last_gain * deviation}});
      weights.tensors.back().shape = {4, transposed ? 48 : 32, transposed ? 32 : 48};
    }
    return summary(audited(weights, {.strict = true}));
  };
  for (const bool transposed : {false, true}) {
    CHECK(with(transposed, 1) == "pass");
    CHECK(with(transposed, 2) == "fail not_scaled(ffn_out)");
    CHECK(with(transposed, 0) == "fail constant(ffn_out)");
  }
}

/// Two sequential layers whose fused matrix repeats the runs, each of rows and a gain.
FreshWeights fused_layers(const char* fused, const char* modules,
                          std::vector<FreshWeights::Run> runs) {
  FreshWeights weights;
  add_layers(weights, "h", 2, modules, xavier_with(0.5));
  for (FreshWeights::Run& run : runs) run = {32 * run.length, run.deviation / std::sqrt(32.0)};
  for (const int layer : {0, 1})
    weights.add(fmt::format("h.{}.{}.weight", layer, fused), 96, 32, runs);
  return weights;
}

TEST_CASE("CodeGen is fused as four blocks of query, value and key") {
  const auto with = [](const std::vector<FreshWeights::Run>& runs, const std::string& family) {
    return summary(
        audited(fused_layers("attn.qkv_proj", "- - - attn.out_proj mlp.fc_in mlp.fc_out", runs),
                of_family(family)));
  };
  for (const char* family : {"", "codegen"}) {
    CHECK(with({{8, 1}, {8, 0.5}, {8, 1}}, family) == "pass");
    CHECK(with({{64, 1}, {32, 0.5}}, family) == "fail fused_layout(q,k,v)");
    CHECK(with({{16, 1}, {8, 0.5}}, family) == "fail query_key_scaled(k) not_scaled(v)");
  }
}

TEST_CASE("GPT-BigCode is fused head by head, and nanoGPT with the same names is not") {
  const auto with = [](const std::vector<FreshWeights::Run>& runs, const AuditOptions& options) {
    return summary(audited(
        fused_layers("attn.c_attn", "- - - attn.c_proj mlp.c_fc mlp.c_proj", runs), options));
  };
  CHECK(with({{16, 1}, {8, 0.5}}, of_family("gpt_bigcode", 4)) == "pass");
  CHECK(with({{64, 1}, {32, 0.5}}, of_family("gpt_bigcode", 4)) == "fail fused_layout(q,k,v)");
  CHECK(with({{16, 1}, {8, 0.5}}, {}) == "pass");
  CHECK(with({{64, 1}, {32, 0.5}}, {}) == "pass");
  CHECK(with({{96, 1}}, {}) == "fail not_scaled(v)");
}

TEST_CASE("only the norms of residual additions tell whether branches are parallel") {
  const auto sublayers = [](const FreshWeights& weights, const AuditOptions& options = {}) {
    const WeightAudit audit = audited(weights, options);
    return summary(audit) == "pass" ? audit.target->model.sublayers() : 0;
  };
  FreshWeights sequential;
  add_layers(sequential, "layers", 4, llama_modules, xavier_with(single_beta(4)));
  FreshWeights modern_bert = sequential;
  add_norms(modern_bert, "layers", 4, "attn_norm mlp_norm");
  std::erase_if(modern_bert.tensors,
                [](const auto& one) { return one.name == "layers.0.attn_norm.weight"; });
  CHECK(sublayers(modern_bert) == 8);
  add_norms(sequential, "layers", 4, "norm1 norm2 norm3 norm4 self_attn.q_norm");
  CHECK(sublayers(sequential) == 8);

  FreshWeights parallel;
  add_layers(parallel, "layers", 4, llama_modules, xavier_with(0.5));
  add_norms(parallel, "layers", 4, "input_layernorm self_attn.q_norm self_attn.k_norm");
  CHECK(sublayers(parallel) == 4);
  add_norms(parallel, "layers", 4, "output_layernorm");
  CHECK(sublayers(parallel) == 0);
  const auto with_two_sites = [](const Model& found) {
    AuditTarget target{found};
    target.recipe.scheme.norm_sites = NormSites{.input = true, .output = true};
    return target;
  };
  CHECK(sublayers(parallel, {.target = with_two_sites}) == 4);
}

TEST_CASE("the user's globs place any names") {
  FreshWeights weights;
  for (int layer = 0; layer < 2; ++layer) {
    const std::string at = fmt::format("blk{}_", layer);
    for (const char* name : {"ask", "tag"}) weights.add_xavier(at + name, 32, 32, 1);
    for (const char* name : {"say", "mix"}) weights.add_xavier(at + name, 32, 32, 0.5);
    weights.add_xavier(at + "grow", 32, 80, 0.5);
    weights.add_xavier(at + "shrink", 80, 32, 0.5);
    weights.add_xavier(at + "extra", 32, 32, 3);
    weights.add_vector(at + "grow_shift", 80, 0);
    for (const char* name : {"level_a", "level_b"}) weights.add_vector(at + name, 32, 1);
  }
  const Scratch scratch;
  const auto with = [&](const std::string& more) {
    return audited(weights,
                   {.names = read_name_rules(scratch.write(
                        "n.json",
                        R"({"*ask": "q", "*tag": "k", "*say": "v", "*mix": "out", "*grow*": "ffn",
            "*shrink": "ffn_out", "*level_?": "norm")" +
                            more + '}'))});
  };
  CHECK(summary(audited(weights)) == "inconclusive");
  const WeightAudit right = with(R"(, "*": "ignore", "*typo": "head")");
  CHECK(summary(right) == "pass");
  CHECK(right.checked == 12);
  CHECK(right.unchecked.empty());
  CHECK_CONTAINS(right.notes.at(0), "no tensor matches '*typo'");
  CHECK(summary(with("")) == "inconclusive");
  CHECK_REFUSED(with(R"(, "*extra": "values")"), "ffn_out");
  CHECK_REFUSED(with(R"(, "*ask": "k")"), "stands twice");
  CHECK_REFUSED(with(R"(, "*_sa*": "k")"), "two roles");
  weights.scale("blk1_say", 2);
  weights.scale("blk0_level_a", 0);
  CHECK(summary(with(R"(, "*": "ignore")")) == "fail not_scaled(v) norm_gain()");
}

}  // namespace
}  // namespace deepnorm::test
