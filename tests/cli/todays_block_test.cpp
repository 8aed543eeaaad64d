#include <cmath>

#include "support/catch.hpp"
#include "support/process.hpp"
#include "support/weights.hpp"

namespace deepnorm::test {
namespace {

/// The sizes of LLaMA 3 70B, with more keys.
std::string large(const Scratch& scratch, const std::string& keys) {
  return " --config " +
         scratch.write("config.json", R"({"num_hidden_layers": 80, "hidden_size": 8192,
      "num_attention_heads": 64, "num_key_value_heads": 8, "intermediate_size": 28672, )" +
                                          keys + '}');
}

constexpr const char* llama = R"("model_type": "llama")";

std::string block_in(const JsonField& json) {
  std::string words;
  for (const char* key : {"width", "ffn", "heads", "kv_heads", "head_size"})
    words += json[key].line() + ' ';
  for (const char* key : {"activation", "norm", "positions", "qk_norm"})
    words += json[key].text() + ' ';
  return words + json["biases"].text();
}

JsonField settings_for(const std::string& flags) {
  return sim("measure -M 1 --trials 1 --json" + flags).json()["settings"];
}

TEST_CASE("--config sets the whole block, and a flag wins") {
  const Scratch scratch;
  const std::string qwen = " --config " + scratch.write("a.json", R"({"model_type": "qwen3",
      "hidden_size": 40, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 10,
      "intermediate_size": 160})");
  CHECK(block_in(settings_for(qwen)) == "40 160 6 2 10 swiglu rmsnorm rotary head none");
  CHECK(settings_for(qwen)["caveats"].items().empty());
  const JsonField changed = settings_for(qwen + " --heads 2 --positions none --biases all");
  CHECK(block_in(changed) == "40 160 2 2 20 swiglu rmsnorm none head all");
  for (const char* part : {"rotary positions", "3 query heads to a key head", "without biases"})
    CHECK_CONTAINS(changed["caveats"].line(), part);
  // Flags that leave an odd head size cost the rotary positions, but not the run.
  CHECK_CONTAINS(settings_for(qwen + " --width 18")["caveats"].line(), "rotary positions");
  CHECK(block_in(sim("vector -M 1 --json -o " + scratch.path("v") + qwen).json()) ==
        "16 32 4 2 4 swiglu rmsnorm rotary head none");
}

TEST_CASE("what cannot be simulated is named, in one note") {
  const Scratch scratch;
  const std::string flags =
      " --narrow" + large(scratch, R"("model_type": "mixtral", "num_local_experts": 8,
                                      "partial_rotary_factor": 0.5, "kv_lora_rank": 512)");
  const std::string said = sim("measure -M 1 --trials 1" + flags).err;
  CHECK(said.rfind("note:") == said.find("note: not simulated: 8 experts; "));
  for (const char* part : {"8 experts", "a part of each head", "latent attention"})
    CHECK_CONTAINS(settings_for(flags)["caveats"].line(), part);
  const std::string plain = scratch.write("bert.json", R"({"model_type": "bert", "hidden_size": 8,
      "num_attention_heads": 2, "intermediate_size": 16, "hidden_act": "gelu"})");
  CHECK(settings_for(" --config " + plain)["caveats"].items().empty());
}

TEST_CASE("--narrow answers for the real block, and says so wherever the result goes", "[slow]") {
  const Scratch scratch;
  const std::string flags = " --narrow" + large(scratch, llama);
  const std::string run = "measure -M 1 --trials 2" + flags;
  const Outcome whole = sim(run + " --json");
  CHECK(block_in(whole.json()["settings"]) ==
        "8192 28672 64 8 128 swiglu rmsnorm rotary none none");
  const std::string shards = scratch.write("1.json", sim(run + " --shard 1/2").out) + ' ' +
                             scratch.write("2.json", sim(run + " --shard 2/2").out);
  CHECK(sim("merge --json " + shards).json()["results"].line() == whole.json()["results"].line());
  CHECK_CONTAINS(sim("merge " + shards).out, "estimates for the real width");
  CHECK_CONTAINS(sim("merge --csv " + shards).out, ",8192,true");
  const Outcome trained = sim("train -M 1 --steps 2 --json" + flags);
  CHECK(block_in(trained.json()["settings"]) == "64 224 8 1 8 swiglu rmsnorm rotary none none");
  CHECK_CONTAINS(sim("train -M 1 --steps 2" + flags).out, "Narrowed from width 8192");
}

TEST_CASE("verify also compares the scheme that the model was published with") {
  const Scratch scratch;
  const auto compared = [&](const std::string& family, const std::string& flags = "") {
    return sim("verify -M 4 --depths 2 --trials 2 --width 16 --heads 8 --ffn 16 --json" + flags +
               large(scratch, R"("model_type": ")" + family + '"'))
        .json()["settings"]["compare"]
        .line();
  };
  CHECK(compared("llama") == R"(["postln","preln"])");
  CHECK(compared("gemma2") == R"(["postln","preln","sandwich"])");
  CHECK(compared("olmo2") == R"(["postln","preln","outnorm"])");
  CHECK(compared("olmo2", " --compare keel") == R"(["keel"])");
}

TEST_CASE("a bad shape is refused with its remedy") {
  const Scratch scratch;
  for (const std::string& command :
       {std::string("measure"), std::string("train"), "vector -o " + scratch.path("v")}) {
    const std::string start = command + " --arch decoder -M 2 --width 24 --heads 8 ";
    check_bad_input(sim(start + "--kv-heads 3"), "Use --kv-heads 2.");
    check_bad_input(sim(start + "--positions rotary"), "Use --head-size 4, or --positions none.");
  }
}

TEST_CASE("CompleteP and Depth-muP take their depth over the base's") {
  // 96 layers over 12 is 8.
  const std::string flags = " --arch decoder -M 96 --base-layers 12 --optimizer adam --scheme ";
  const JsonField complete = calc("--json" + flags + "completep").json()["decoder"];
  CHECK_CLOSE(complete["branch_multiplier"].number(), 0.125, 1e-14);
  CHECK_CLOSE(complete["adam_epsilon"].number(), 0.125e-8, 1e-14);
  CHECK(complete["lr_multiplier"]["matrices"].number() == 1);
  const JsonField root = calc("plan --json" + flags + "depth-mup").json()["decoder"];
  CHECK_CLOSE(root["lr_multiplier"]["norm"].number(), std::sqrt(0.125), 1e-14);
  const std::string text = calc("--explain" + flags + "completep").out;
  for (const char* part : {"K0 = 24", "(K/K0)^(-1) = 0.125", "the final norm and the head keep 1"})
    CHECK_CONTAINS(text, part);
  CHECK(text.find("its reach") == std::string::npos);
  check_bad_input(calc(flags + "sandwich"), "--scheme own, completep or depth-mup");
  const std::string check = "check --arch decoder -M 96 --scheme completep --branch 0.125";
  CHECK(calc(check + " --base-layers 12").code == 0);
  CHECK(calc(check + " --base-layers 12 --alpha 1 --beta 1").code == 0);
  CHECK(calc(check + " --base-layers 12 --beta 0.5").code == 1);
  CHECK(calc(check).code == 1);
}

TEST_CASE("a fit that starts below the base says so") {
  const std::string run =
      "verify --arch decoder -M 48 --scheme completep --base-layers 48 --compare none "
      "--width 16 --trials 4 --depths ";
  CHECK_CONTAINS(sim(run + "2,6 --json").out, "--depths 48,96,192,384");
  CHECK(sim(run + "64 --json").out.find("below the base") == std::string::npos);
}

TEST_CASE("a vector names what keeps a family's own layers from matching it") {
  const Scratch scratch;
  const auto caveats = [&](const std::string& keys) {
    return sim("vector -M 1 --json -o " + scratch.path("v") +
               large(scratch, R"("model_type": )" + keys))
        .json()["caveats"]
        .line();
  };
  CHECK(caveats(R"("llama", "attention_chunk_size": null)") == "[]");
  CHECK_CONTAINS(caveats(R"("gemma2", "attn_logit_softcapping": 50)"), "attention logits");
  CHECK_CONTAINS(caveats(R"("qwen2")"), "only some matrices");
  CHECK_CONTAINS(caveats(R"("qwen2", "use_sliding_window": true)"), "window");
  CHECK_CONTAINS(caveats(R"("smollm3")"), "only some layers");
  CHECK_CONTAINS(caveats(R"("cohere")"), "neighbouring");
  CHECK_CONTAINS(caveats(R"("olmo")"), "without a shift");
}

TEST_CASE("the calculator prints each new scheme's sublayers") {
  const auto text = [](const std::string& flags) { return calc("--arch decoder " + flags).out; };
  CHECK_CONTAINS(text("-M 8 --scheme sandwich"), "x = x + LayerNorm(f(LayerNorm(x)))");
  CHECK_CONTAINS(text("-M 8 --scheme outnorm"), "x = x + LayerNorm(f(x))");
  CHECK_CONTAINS(text("-M 8 --scheme lns"), "x = x + f(l^(-0.5) * LayerNorm(x))");
  CHECK_CONTAINS(text("-M 8 --scheme mixln"), "sublayers 1 to 4:  x = LayerNorm(x + f(x))");
  CHECK_CONTAINS(text("-M 8 --scheme keel"), "x = LayerNorm(alpha * x + f(LayerNorm(x)))");
  CHECK_CONTAINS(text("-M 8 --scheme keel --optimizer muon"), "The theory has no prediction");
  const auto runs =
      calc("--arch decoder -M 8 --scheme keel --json").json()["decoder"]["runs"].items();
  REQUIRE(runs.size() == 3);
  CHECK(runs[0]["norm_sites"].line() == R"(["input"])");
  CHECK(runs[1]["alpha"].number() == 1);
  CHECK(runs[2]["alpha"].number() == 16);
  CHECK(runs[2]["sublayers"].number() == 14);
}

TEST_CASE("plan and audit follow a gain that is a power of the layer's number") {
  const Scratch scratch;
  const std::string scheme = " --scheme " + scratch.write("titan.json", R"({"norm": "pre", "gain": {
      "out": {"coefficient": 0.5, "layer_number_power": -0.5},
      "ffn_out": {"coefficient": 0.5, "layer_number_power": -0.5}}})");
  CHECK_CONTAINS(calc("plan --arch encoder -N 4" + scheme).out, "l^(-0.5) for: out, ffn_out");
  CHECK_CONTAINS(calc("check --json --arch encoder -N 4 --beta 1" + scheme).out, "Only its top");
  FreshWeights weights = torch_encoder(4, {});
  const auto scale_by_layer = [&](const std::string& matrix) {
    for (int layer = 0; layer < 4; ++layer)
      weights.scale("layers." + std::to_string(layer) + matrix, 0.5 / std::sqrt(layer + 1));
    return calc("audit " + scratch.write("w", weights.bytes()) + scheme).code;
  };
  CHECK(scale_by_layer(".self_attn.out_proj.weight") == 1);
  CHECK(scale_by_layer(".linear2.weight") == 0);
  CHECK(scale_by_layer(".linear1.weight") == 1);
}

}  // namespace
}  // namespace deepnorm::test
