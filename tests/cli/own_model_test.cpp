#include "support/catch.hpp"
#include "support/process.hpp"
#include "support/text.hpp"
#include "support/weights.hpp"

namespace deepnorm::test {
namespace {

constexpr const char* mixtral_like = R"({"model_type": "mixtral", "num_hidden_layers": 32,
    "hidden_size": 40, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 5,
    "intermediate_size": 160, "hidden_act": "silu", "num_local_experts": 8, "rope_theta": 1e6,
    "tie_word_embeddings": true})";

TEST_CASE("--config says what it used, reads a pipe, and yields to flags") {
  const Scratch scratch;
  const std::string file = scratch.write("config.json", mixtral_like);
  Outcome piped = shell("cat " + file + " | deepnorm-calc --config /dev/stdin --json");
  CHECK(piped.json()["M"].number() == 32);
  CHECK(piped.json()["config"]["keys"]["num_hidden_layers"].number() == 32);
  CHECK_CONTAINS(piped.err, "num_hidden_layers=32");
  CHECK_CONTAINS(piped.err, "DeepNorm changes its residual connection");
  CHECK_CONTAINS(piped.out, "DeepNorm changes its residual connection");
  CHECK(piped.err.find("changes its") == piped.err.rfind("changes its"));

  const std::string unclear = scratch.write("a.json", R"({"n_layer": 2, "num_layers": 3})");
  check_bad_input(calc("--config " + unclear), "Give --arch");
  Outcome settled = calc("--config " + unclear + " --arch encoder -N 5 --pattern ffn --json");
  CHECK(settled.json()["encoder"]["sublayers"].number() == 5);
  CHECK(settled.json()["config"]["keys"].members().empty());
}

TEST_CASE("a config gets one note, and a key that is not needed stops nothing") {
  const std::string yaml =
      "model: {num_layers: 12, normalization: RMSNorm, bias: $b, pre_ln: '${p}'}";
  const Scratch scratch;
  const Outcome outcome = shell("cat " + scratch.write("a", yaml) +
                                " | deepnorm-calc --config /dev/stdin --arch decoder");
  CHECK_CONTAINS(outcome.out, "2.213364");
  CHECK_CONTAINS(outcome.out, "x = RMSNorm(");
  CHECK(outcome.err.rfind("note:") == 0);
  check_bad_input(calc("--config " + scratch.write("b.yaml", "decoder_layers: ${n}")),
                  "decoder_layers");
}

TEST_CASE("check reads a file's own constants, and where it puts them") {
  const Scratch scratch;
  const auto run = [&](const std::string& keys, const std::string& flags = "") {
    const std::string file = scratch.write("a.yaml", "{decoder_layers: 8, " + keys + '}');
    const Outcome outcome = calc("check --json --config " + file + ' ' + flags);
    if (outcome.code != 1) return "exit " + std::to_string(outcome.code);
    return outcome.json()["findings"].items().at(0)["mistake"].text();
  };
  // At 8 layers, alpha is 2 and beta is 0.35355.
  CHECK(run("deepnorm_alpha: 2, deepnorm_beta: 0.3536") == "exit 0");
  CHECK(run("deepnorm_alpha: 2, deepnorm_beta: 0.5946") == "beta_on_variance");
  CHECK(run("deepnorm_beta: 0.5946", "--alpha 2") == "beta_on_variance");
  CHECK(run("deepnorm_alpha: 3", "--alpha 2") == "exit 0");
  CHECK(run("deepnorm_alpha: '${a}'", "--beta 0.3536") == "exit 2");
  CHECK(run("deepnorm_alpha: 2, deepnorm: false") == "not_applied");
  const std::string minimax = "layernorm_full_attention_alpha: 2, layernorm_mlp_alpha: ";
  CHECK(run(minimax + "2, layernorm_mlp_beta: 1, postnorm: true") == "exit 0");
  CHECK(run(minimax + "1, postnorm: true") == "not_applied");
  CHECK(run(minimax + "2, layernorm_mlp_beta: 0.3536, postnorm: true") == "beta_on_branch");
  CHECK(run(minimax + "2, postnorm: false") == "alpha_in_preln");
  CHECK(run("deepnorm_alpha: 2, norm_position: Pre-Norm") == "alpha_in_preln");
  CHECK(run("model_type: granite, residual_multiplier: 0.5") == "alpha_in_preln");
  for (const char* flags : {"", "--beta 0.3536", "--alpha 2", "--branch 0.5"})
    CHECK(run("deepnorm: true, decoder_normalize_before: true", flags) == "alpha_in_preln");
  CHECK(run("deepnorm: true, encoder_normalize_before: true", "--alpha 2") == "exit 0");
  CHECK(run("model_type: llama", "--alpha 2") == "exit 0");
  CHECK(run("deepnorm: true") == "exit 2");
  CHECK(run("deepnorm_alpha: 2, layer_norm_type: pre") == "alpha_in_preln");
  CHECK(run("deepnorm_beta: 0.3536, sandwich_norm: true") == "output_norm");
  CHECK(run("sandwich_norm: true", "--beta 0.3536") == "exit 0");
  const std::string twice = scratch.write("b.yaml",
                                          "model: {encoder: {transformer_encoder: {depth: 8, "
                                          "deepnorm_alpha: 2, layer: {deepnorm_alpha: 9}}}}");
  CHECK(calc("check --arch encoder --config " + twice).code == 1);
}

TEST_CASE("a model's own multipliers, output norms and value width are reported") {
  const Scratch scratch;
  const auto with = [&](const std::string& command, const std::string& keys) {
    const std::string sizes = "{num_layers: 36, hidden_size: 8, num_heads: 2, model_type: ";
    return calc(command + " --config " + scratch.write("a.yaml", sizes + keys + '}'));
  };
  CHECK_CONTAINS(with("", "minicpm, scale_depth: 1.4").err, "0.2333333 (1.4/sqrt(36)");
  CHECK_CONTAINS(with("", "chatglm, position_encoding_2d: true").err, "alpha is 8.485281");
  for (const char* command : {"", "plan", "check --beta 0.2427"}) {
    CHECK_CONTAINS(with(command, "gemma2").err, "cancels beta");
    CHECK(with(command, "gemma").err.find("cancels") == std::string::npos);
  }
  CHECK(with("--scheme preln", "olmo2").err.find("cancels") == std::string::npos);
  const auto tensors = with("plan --json", "retnet, value_embed_dim: 14").json()["tensors"].items();
  CHECK(tensors.at(2)["shape"].line() + tensors.at(3)["shape"].line() == "[14,8][8,14]");
  CHECK_CLOSE(tensors.at(2)["std"].number(), std::pow(288, -0.25) * std::sqrt(2.0 / 22), 1e-14);
}

TEST_CASE("plan scales the queries of an attention that does not scale its logits") {
  const Scratch scratch;
  scratch.write("config.json", R"({"model_type": "t5", "num_layers": 2, "d_model": 64, "d_ff": 96,
                                   "num_heads": 4, "d_kv": 16})");
  const auto tensors = calc("plan --json --config " + scratch.path()).json()["tensors"].items();
  CHECK_CLOSE(tensors.at(0)["std"].number(), 0.125 / 4, 1e-14);
  CHECK_CLOSE(tensors.at(1)["std"].number(), 0.125, 1e-14);
}

TEST_CASE("plan gives factors, fused slices and the warning about a tied head") {
  const Scratch scratch;
  scratch.write("config.json", mixtral_like);
  Outcome outcome = calc("plan --config " + scratch.path() + " --base-init normal:0.02 --json");
  const JsonField value = outcome.json()["tensors"].items().at(2);
  CHECK(value["role"].text() == "v");
  CHECK_CLOSE(value["std"].number(), 0.05, 1e-14);
  CHECK_CLOSE(value["factor"].number(), 2.5, 1e-14);
  CHECK(outcome.json()["decoder"]["fused_qkv"].items().at(2)["rows"].line() == "[40,50]");
  CHECK_CONTAINS(outcome.err, "ties the head");

  const Outcome text =
      calc("plan --arch encdec --layers 6 --width 64 --ffn 256 --heads 8 --kv-heads 2");
  CHECK(text.err.empty());
  for (const char* part : {"cross_v", "16 x 64", "[80:96]", "biases", "embeddings", "tied"}) {
    CHECK_CONTAINS(text.out, part);
  }
  CHECK_CONTAINS(calc("plan --arch encoder -N 6").err, "--width 64 --heads 2 --ffn 128");
  CHECK_CONTAINS(calc("plan --arch encoder -N 6 --width 8 --heads 1").err, "default --ffn 16.");
  CHECK_CONTAINS(calc("plan --arch encoder -N 4 --scheme completep").out, "branch 0.125");
  const std::string mamba = scratch.write(
      "mamba.json", R"({"model_type": "mamba", "num_hidden_layers": 4, "hidden_size": 8})");
  CHECK(calc("plan --json --config " + mamba).json()["tensors"].items().empty());
  check_bad_input(calc("plan --arch encoder -N 6 --heads 8 --kv-heads 3"), "--kv-heads");
}

TEST_CASE("audit passes no spare output norm, and no vector that may be a dead norm") {
  const Scratch scratch;
  const auto with = [&](const std::vector<std::string>& vectors, double value,
                        const std::string& flags = "") {
    FreshWeights weights = torch_encoder(2, {1, 0.5, 0.5});
    for (const std::string& name : vectors) {
      for (const char* layer : {"layers.0.", "layers.1."})
        weights.add_vector(layer + name, 32, value);
    }
    return calc("audit " + scratch.write("w", weights.bytes()) + flags);
  };
  CHECK_CONTAINS(with({"post_mlp_layernorm.weight"}, 1).out, "cancels beta");
  CHECK(with({"post_mlp_layernorm.weight"}, 1, " --strict").code == 1);
  CHECK(with({"n3.weight"}, 1).code == 0);
  CHECK(with({"n3.weight"}, 0).code == 3);
  const std::string olmo = scratch.write("c.json", R"({"model_type": "olmo2", "n_layers": 2})");
  CHECK_CONTAINS(with({}, 1, " --config " + olmo).err, "cancels beta");

  FreshWeights weights = torch_encoder(2, {1, 0.5, 0.5});
  weights.add("embed_tokens.weight", 64, 32, {{1, 1000}});
  CHECK(calc("audit " + scratch.write("w", weights.bytes())).code == 3);
  weights.tensors.pop_back();
  weights["layers.0.norm2.weight"].name = "layers.0.pre_ffn.gamma";
  weights["layers.1.norm2.weight"].name = "layers.1.pre_ffn.gamma";
  const Outcome unsure = calc("audit --json " + scratch.write("w", weights.bytes()));
  CHECK(unsure.code == 3);
  CHECK(unsure.json()["findings"].items().empty());
}

TEST_CASE("verify passes no stack whose branches are muted") {
  const Scratch scratch;
  const auto with = [&](const std::string& scheme) {
    return sim("verify --arch encoder -N 48 --width 16 --compare none --scheme " +
               scratch.write("s.json", scheme));
  };
  for (const char* scheme : {R"({"norm": "post", "alpha": {"coefficient": 1000, "power": 1}})",
                             R"({"norm": "pre", "branch": {"coefficient": 0.001, "power": -1}})"}) {
    CHECK(with(scheme).code == 3);
    CHECK_CONTAINS(with(scheme).out, "can add only 0.001");
  }
  CHECK(with(R"({"norm": "post", "alpha": {"power": 1}})").code == 0);
}

TEST_CASE("audit's exit code is its verdict, and flags override the names") {
  const Scratch scratch;
  FreshWeights weights = torch_encoder(2, {1, 0.5, 0.5});
  weights.add_xavier("\x1b[2Jodd", 2, 2, 1);
  const std::string file = scratch.write("w", weights.bytes());
  const Outcome right = calc("audit " + file);
  CHECK(right.code == 0);
  CHECK_CONTAINS(right.out, "Not checked: the forward pass");
  CHECK_CONTAINS(right.out, "'\\x1b[2Jodd'");
  CHECK(calc("audit " + file + " --arch decoder --json").json()["M"].number() == 2);

  const std::string config = scratch.write("c.json", R"({"model_type": "bert", "n_layers": 50})");
  Outcome deeper = calc("audit " + file + " --config " + config + " --json");
  CHECK(deeper.code == 1);
  CHECK(deeper.json()["verdict"].text() == "fail");
  CHECK(deeper.json()["findings"].items().at(0)["tensors"].items().size() == 8);
  CHECK_CONTAINS(deeper.out, "right for the file's own 2 layers");
  CHECK(calc("audit " + file + " --sublayers 4").code == 0);
  CHECK(calc("audit " + file + " --beta 0.25").code == 1);
  CHECK_CONTAINS(calc("audit " + file + " --base-layers 2").err, "no effect here");
  CHECK(calc("audit " + scratch.write("none", FreshWeights().bytes()) + " --json").code == 3);
  check_bad_input(calc("audit " + scratch.write("m.pt", "PK\x03\x04 and so on")), "python -c");
}

}  // namespace
}  // namespace deepnorm::test
