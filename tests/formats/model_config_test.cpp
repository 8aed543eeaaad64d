#include "formats/model_config.hpp"

#include <fmt/format.h>

#include <array>

#include "support/catch.hpp"
#include "support/process.hpp"
#include "support/text.hpp"
#include "support/weights.hpp"

namespace deepnorm::test {
namespace {

/// "arch", then for each stack "layers pattern width heads ffn", and "post" if it is post-norm.
std::string reading(const std::string& text, const std::string& name = "config.json") {
  const Scratch scratch;
  ModelConfig config(scratch.write(name, text));
  const Arch arch = config.arch();
  std::string words = name_of(arch);
  for (const Side side : both_sides) {
    if (arch != Arch::encdec && name_of(arch) != name_of(side)) continue;
    const std::int64_t layers = config.layers(arch, side);
    const std::string pattern = pattern_text(config.pattern(arch, side));
    const std::int64_t width = config.size("width", side, "--width").value_or(0);
    words += fmt::format(" | {} {} {} {} {}{}", layers, pattern, width,
                         config.size("heads", side, "--heads").value_or(0), config.ffn(side, width),
                         config.says("post_norm", side).value_or(false) ? " post" : "");
    const auto branch = config.feed_forward(side);
    if (branch && branch->activation == Activation::swiglu) words += " gated";
  }
  return words;
}

// The readings follow from each family's modeling code.
const std::vector<std::pair<std::string, std::string>> config_cases{
    {R"({"model_type": "distilbert", "n_layers": 3, "dim": 48, "hidden_dim": 100, "n_heads": 6})",
     "encoder | 3 attn,ffn 48 6 100 post"},
    {R"({"model_type": "moshi", "num_hidden_layers": 2, "hidden_size": 64, "ffn_dim": 96})",
     "decoder | 2 attn,ffn 64 0 48 gated"},
    {R"({"model_type": "gptj", "n_layer": 5, "n_embd": 64, "n_head": 4, "n_inner": null})",
     "decoder | 5 attn+ffn 64 4 256"},
    {R"({"model_type": "gpt_neox", "num_hidden_layers": 5, "hidden_size": 8})",
     "decoder | 5 attn+ffn 8 0 32"},
    {R"({"model_type": "gpt_neox", "num_hidden_layers": 5, "use_parallel_residual": false})",
     "decoder | 5 attn,ffn 0 0 0"},
    {R"({"model_type": "mistral", "is_decoder": false, "num_hidden_layers": 7, "hidden_size": 64,
         "num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 96})",
     "decoder | 7 attn,ffn 64 8 96 gated"},
    {R"({"model_type": "t5", "num_layers": 4, "d_model": 32, "d_ff": 50, "num_heads": 2,
         "architectures": ["T5WithLMHeadModel"], "feed_forward_proj": "gated-gelu"})",
     "encdec | 4 attn,ffn 32 2 50 gated | 4 attn,cross,ffn 32 2 50 gated"},
    {R"({"model_type": "t5", "num_layers": 4, "architectures": ["T5EncoderModel"]})",
     "encoder | 4 attn,ffn 0 0 0"},
    {R"({"model_type": "marian", "num_hidden_layers": 9, "encoder_layers": 9, "decoder_layers": 2,
         "d_model": 16, "encoder_ffn_dim": 40, "decoder_ffn_dim": 24, "activation_function": "swish",
         "encoder_attention_heads": 4, "decoder_attention_heads": 2})",
     "encdec | 9 attn,ffn 16 4 40 post | 2 attn,cross,ffn 16 2 24 post"},
    {R"({"model_type": "qwen3_vl", "hidden_size": 1, "vision_config": {"depth": 27},
         "text_config": {"model_type": "qwen3_vl_text", "num_hidden_layers": 3, "hidden_size": 8}})",
     "decoder | 3 attn,ffn 8 0 32 gated"},
    {R"({"model_type": "nemotron_h", "hybrid_override_pattern": "M-*-", "limit": [0, Infinity]})",
     "decoder | 4 attn/ffn/attn/ffn 0 0 0"},
    // torchscale, then a fairseq checkpoint's cfg.
    {R"({"decoder_layers": 24, "decoder_embed_dim": 64, "decoder_attention_heads": 4,
         "decoder_ffn_embed_dim": 80, "deepnorm": true, "activation_fn": "swish"})",
     "decoder | 24 attn,ffn 64 4 80 post"},
    {R"({"model": {"_name": "transformer", "activation_fn": "relu",
          "encoder": {"layers": 8, "embed_dim": 32, "attention_heads": 4, "normalize_before": true},
          "decoder": {"layers": 3, "embed_dim": 16, "ffn_embed_dim": 20, "normalize_before": false}}})",
     "encdec | 8 attn,ffn 32 4 128 | 3 attn,cross,ffn 16 0 20 post"},
    {R"({"architectures": ["NewForCausalLM"], "n_layer": "6", "num_hidden_layers": 6.0})",
     "decoder | 6 attn,ffn 0 0 0"},
    {R"({"model_type": "chatglm", "num_layers": 28, "hidden_size": 64, "inner_hidden_size": 200})",
     "decoder | 28 attn,ffn 64 0 200 post"},
    {R"({"encoder_layers": 12, "deep_norm": true, "layer_norm_first": false})",
     "encoder | 12 attn,ffn 0 0 0 post"},
    {R"({"model_type": "cohere2_moe", "num_hidden_layers": 40})",
     "decoder | 40 attn+ffn 0 0 0 gated"},
    {R"({"model_type": "nemotron_h", "layers_block_type": ["linear_attention", "moe", "full_attention"]})",
     "decoder | 3 attn/ffn/attn 0 0 0"},
    // Keys with one meaning count in an unknown family.
    {R"({"is_decoder": true, "n_layer": 2, "intermediate_size": 90, "moe_intermediate_size": [12, 12],
         "use_glu": true, "activation_fn": "gelu"})",
     "decoder | 2 attn,ffn 0 0 12 gated"},
    {R"({"model_type": "qwen2_moe", "n_layer": 2, "intermediate_size": 90, "moe_intermediate_size": 12,
         "num_experts": 0})",
     "decoder | 2 attn,ffn 0 0 90 gated"},
    // The keys around a tower are another model's.
    {R"({"num_heads": 3, "ffn_dim": 7, "postnorm": true, "parallel_attn": true,
         "text_config": {"model_type": "qwen2", "num_hidden_layers": 3, "hidden_size": 8}})",
     "decoder | 3 attn,ffn 8 0 32 gated"},
    // The published widths of Llama 3 8B, LLaMA 7B and Mistral 7B.
    {R"({"is_decoder": true, "dim": 4096, "n_layers": 32, "multiple_of": 1024, "ffn_dim_multiplier": 1.3})",
     "decoder | 32 attn,ffn 4096 0 14336 gated"},
    {R"({"is_decoder": true, "dim": 4096, "n_layers": 32, "multiple_of": 256})",
     "decoder | 32 attn,ffn 4096 0 11008 gated"},
    {R"({"is_decoder": true, "dim": 4096, "n_layers": 32, "hidden_dim": 14336, "n_kv_heads": 8,
         "norm_eps": 1e-5})",
     "decoder | 32 attn,ffn 4096 0 14336 gated"}};

TEST_CASE("configs of many families are read") {
  for (const auto& [text, expected] : config_cases) CHECK(reading(text) == expected);
}

TEST_CASE("a config reads the same however it was saved") {
  const std::string text =
      "// mine\r\n{\"model_type\": \"BERT\", \"num_hidden_layers\": \"12\", /* wide */\r\n"
      "\"hidden_size\": 64.0, \"is_decoder\": \"False\",}\r\n";
  std::string utf16 = "\xFF\xFE";
  for (const char letter : text) (utf16 += letter) += '\0';
  CHECK(reading(utf16) == "encoder | 12 attn,ffn 64 0 256 post");
  CHECK(reading("\xEF\xBB\xBF" + text) == reading(utf16));
  CHECK_REFUSED(reading(utf16.substr(2)), "no byte-order mark");
  std::string utf32("\0\0\xFE\xFF", 4);
  for (const char letter : text) utf32.append(3, '\0') += letter;
  CHECK(reading(utf32) == reading(utf16));
  CHECK(reading("{\"name\": \"caf\xE9\", " + text.substr(text.find('{') + 1)) == reading(utf16));
}

TEST_CASE("a config that brings in another file is refused") {
  const auto with = [](const std::string& key) {
    return reading(
        R"({"decoder_block": "llama2", "base_num_decoder_layers": 4, "base_emb_dim": 64, )" + key +
        '}');
  };
  for (const char* key :
       {R"("model_name": "llama2-70b")", R"("base_config": "big.yml")",
        R"("defaults": ["_self_", {"model": "parallel"}])", R"("defaults": ["base"])",
        R"("defaults": [{"override /experiment": ["a", "b"]}])", R"("_base_": ["../a.py"])",
        R"("extends": "a.yaml")"})
    CHECK_REFUSED(with(key), "names another file");
  for (
      const char* key :
      {R"("model_name": "default")", R"("base_config": "configs/base.yml")",
       R"("defaults": ["_self_", {"optional model": null}, {"data": "c4"}, {"override hydra/launcher": "slurm"}])",
       R"("defaults": {"precision": "bf16"})", R"("extends": null)"})
    CHECK(with(key) == with(R"("seed": 1)"));
  CHECK(reading(R"({"model_type": "gpt2", "n_layer": 2, "model_name": "mine"})") ==
        reading(R"({"model_type": "gpt2", "n_layer": 2})"));

  const std::string yaml = "model_type: gpt2\nn_layer: 2\n";
  for (const char* line : {"block: !include b.yaml", "block: {mlp: !inc [a.yaml, b.yaml]}",
                           "block: !include:b.yaml {width: 8}", "block: [!import b.yaml]",
                           "model: {init_args: {block: {init_args: !include b.yaml}}}"})
    CHECK_REFUSED(reading(yaml + line, "c.yaml"), "from another file");
  CHECK(reading(yaml + "train: {datasets: !include c4.yaml}", "c.yaml") == reading(yaml, "c.yaml"));
}

TEST_CASE("an ambiguous config names the flag that settles it") {
  CHECK_REFUSED(reading(R"({"model_type": "new", "num_layers": 6})"), "Give --arch");
  CHECK_REFUSED(reading(R"({"bos_token_id": 1})"), "holds no depth");
  CHECK_REFUSED(reading(R"({"model_type": "gpt2", "n_layer": 6, "num_hidden_layers": 8})"),
                "num_hidden_layers and n_layer disagree. Correct the file, or give -M");
  CHECK_REFUSED(reading(R"({"model_type": "bart", "num_hidden_layers": 6})"), "Give -M");
  CHECK_REFUSED(reading(R"({"model_type": "bert", "num_hidden_layers": 2.5})"), "or give -N");
  CHECK_REFUSED(reading(R"({"model_type": "mobilebert", "num_hidden_layers": 2})"), "--pattern");
  CHECK_REFUSED(reading(R"({"model_type": "gpt2", "n_layer": 2, "add_cross_attention": true})"),
                "--arch encdec");
  CHECK_REFUSED(reading(R"({"model_type": "nemotron_h", "hybrid_override_pattern": "M?"})"),
                "unknown kind '?'");
  CHECK_REFUSED(reading("[1]"), "must be an object");
}

TEST_CASE("the rules for the families hold no misspelled setting") {
  const std::vector<JsonField> rules = parse_json(model_families_text(), "")["rules"].items();
  std::vector<std::string> known;
  for (const std::string_view name : split(
           "about types section if hint arch post_norm input_norm inner_norm output_norm deepnorm "
           "alpha alpha_is_root_sublayers beta branch branch_times_root_layers pattern "
           "pattern_doubt norm gated layer_kinds irregular shared_depth rotary rotary_share "
           "other_logits unscaled_logits rotary_skips_layers rotary_pairs_neighbours bare_norms "
           "windowed state_space fused_by_head biases qk_norm latent_attention ffn_doubt "
           "ffn_counts_gate attention_doubt layers_in_a_block "
           "gated_ffn_factor gated_ffn_rounds_up_to gated_ffn_rounds_down_to",
           ' ')) {
    known.emplace_back(name);
  }
  for (const JsonField& rule : {rules.back(), rules[rules.size() - 2]}) {
    for (const auto& member : rule.members()) known.push_back(member.first);
  }
  for (const JsonField& rule : rules) CHECK_NOTHROW(rule.allow_only(known));
  for (const JsonField& row : parse_json(model_families_text(), "")["stops"].items()) {
    CHECK_NOTHROW(row.allow_only({"about", "for", "types", "if", "why", "always", "key", "unless",
                                  "above", "value", "plain", "only", "off"}));
  }
}

TEST_CASE("training frameworks' files are read, under their own name or none") {
  const std::vector<std::array<std::string, 3>> files{
      {"nemo.yaml",
       "trainer: {devices: 1}\nmodel:\n  name: ${name}\n  encoder: &stack\n    num_layers: 12\n"
       "    hidden_size: 64\n    activation: fast-swiglu\n    transformer_block_type: post_ln\n"
       "  decoder:\n    num_layers: 3\n    <<: *stack\n",
       "encdec | 12 attn,ffn 64 0 256 post gated | 3 attn,cross,ffn 64 0 256 post gated"},
      {"neox.yml",
       "# NeoX\n{\n  'is-decoder': True,\n  'num-layers': 12,\n  'gpt-j-residual': yes,\n}\n",
       "decoder | 12 attn+ffn 0 0 0"},
      // Megatron's default for SwiGLU is int(4 * width * 2 / 3 / 64) * 64.
      {"megatron.yaml",
       "MODEL_ARGS:\n  --decoder-num-layers: 4\n  --hidden-size: 4096\n  --swiglu: true\n",
       "decoder | 4 attn,ffn 4096 0 10880 gated"},
      {"asr.yaml", "model:\n  encoder:\n    _target_: nemo.ConformerEncoder\n    n_layers: 17\n",
       "encoder | 17 ffn,attn,conv,ffn 0 0 0"},
      {"bonito.toml",
       "[model.encoder.upsample]\nd_model = 1\n[model.encoder.transformer_encoder]\ndepth = 18\n"
       "[model.encoder.transformer_encoder.layer]\nd_model = 512\nnhead = 8\n"
       "type = 'transformerencoderlayer'\ndim_feedforward = 2_048\n",
       "encoder | 18 attn,ffn 512 8 2048 post gated"}};
  for (const auto& [name, text, expected] : files) {
    CHECK(reading(text, name) == expected);
    CHECK(reading(text, "pipe") == expected);
    CHECK(reading("\xEF\xBB\xBF" + text, name) == expected);
  }
  CHECK_REFUSED(reading("decoder_layers: ${depth}", "a.yaml"),
                "decoder_layers is the unresolved reference '${depth}'");
  CHECK_REFUSED(reading("decoder_layers: 2\ngpt_j_residual: ${p}", "a.yaml"), "gpt_j_residual");
  CHECK_REFUSED(reading("decoder_layers: 2\ndecoder-layers: 3", "a.yaml"), "disagree");
}

/// What `plan` reads of a decoder: "pattern width ffn heads/key heads/head size", and its traits.
std::string planned(const std::string& yaml) {
  const Scratch scratch;
  ModelConfig config(scratch.write("a.yaml", yaml));
  const Side side = Side::decoder;
  const auto size = [&](const char* setting, const char* flag) {
    return config.size(setting, side, flag).value_or(0);
  };
  const std::int64_t layers = config.layers(Arch::decoder, side);
  const std::string pattern = pattern_text(config.pattern(Arch::decoder, side));
  const std::int64_t width = size("width", "--width");
  const auto branch = config.feed_forward(side);
  return fmt::format("{} {} {} {} {}/{}/{}{}{}", layers, pattern, width, config.ffn(side, width),
                     size("heads", "--heads"), size("kv_heads", "--kv-heads"),
                     size("head_size", "--head-size"),
                     branch && branch->activation == Activation::swiglu ? " gated" : "",
                     config.says("output_norm", side).value_or(false) ? " output norm" : "");
}

TEST_CASE("the spellings of NeMo, litgpt, levanter, MaxText and Lightning are read") {
  const std::string nemo = "model: {num_layers: 3, hidden_size: 8";
  const std::string litgpt = "{n_layer: 3, n_embd: 8, n_head: 4, mlp_class_name: ";
  const std::string maxtext = "{base_num_decoder_layers: 3, base_emb_dim: 8, base_mlp_dim: 20, ";
  const std::vector<std::pair<std::string, std::string>> files{
      {nemo + ", mcore_customization_config: {parallel_attention: true}}", "3 attn+ffn 8 32 0/0/0"},
      {nemo + "}\nmcore_customization_config: {parallel_attention: true}", "3 attn+ffn 8 32 0/0/0"},
      {nemo + ", mcore_customization_config: {parallel_attention: false}}",
       "3 attn,ffn 8 32 0/0/0"},
      {litgpt + "GemmaMLP, head_size: 6, n_query_groups: 2, intermediate_size: 20, "
                "parallel_residual: false, post_mlp_norm: true}",
       "3 attn,ffn 8 20 4/2/6 gated output norm"},
      {litgpt + "GptNeoxMLP}", "3 attn+ffn 8 32 4/0/0"},
      {"model: {type: llama, num_layers: 3, hidden_dim: 8, intermediate_dim: 20, hybrid_norm: "
       "true}",
       "3 attn,ffn 8 20 0/0/0 gated output norm"},
      {"model: {type: gpt2, num_layers: 3, hidden_dim: 8, mlp_scale: 3}", "3 attn,ffn 8 24 0/0/0"},
      {maxtext + "decoder_block: llama2, base_num_query_heads: 4, base_num_kv_heads: 2}",
       "3 attn,ffn 8 20 4/2/128 gated"},
      {maxtext + "decoder_block: gpt3, mlp_activations: [gelu], head_dim: 2}",
       "3 attn,ffn 8 20 0/0/2"},
      {maxtext + "mlp_activations: [gelu, linear], num_experts: 4, base_moe_mlp_dim: 6}",
       "3 attn,ffn 8 6 0/0/128 gated"},
      {"model: {class_path: my.GPT, init_args: {n_layer: 3, n_embd: 8}}", "3 attn,ffn 8 32 0/0/0"},
      {"model: {init_args: {lr: 1, config: {n_layer: 3, n_embd: 8}}}", "3 attn,ffn 8 32 0/0/0"},
      // OLMo's trainer and the first Qwen count gate and up together.
      {"model: {n_layers: 3, d_model: 8, mlp_ratio: 8, activation_type: swiglu}",
       "3 attn,ffn 8 32 0/0/0 gated"},
      {"{model_type: qwen, num_hidden_layers: 3, hidden_size: 8, intermediate_size: 40}",
       "3 attn,ffn 8 20 0/0/0 gated"}};
  for (const auto& [text, expected] : files) CHECK(planned(text) == expected);
  CHECK_REFUSED(planned(maxtext + "global_parameter_scale: 8}"), "or give -M");
}

TEST_CASE("in an unknown family, a key that bears on the answer is read or stops it") {
  const auto with = [](const std::string& keys) {
    return planned("model: {num_layers: 3, hidden_size: 8, " + keys + '}');
  };
  const std::vector<std::pair<std::string, std::string>> stops{
      {"block: {parallelAttnMlp: true}", "--pattern"},
      {"parallel_layers: '${p}'", "--pattern"},
      {"transformer_block_type: novel", "--pattern"},
      {"layer_types: [full_attention, mamba]", "--pattern"},
      {"attention_config: [[[global, rwkv], 3]]", "--pattern"},
      {"ssm_cfg: {}", "--pattern"},
      {"model_type: my_rwkv", "--pattern"},
      {"attn_only: true", "--pattern"},
      {"macaron_style: true", "--pattern"},
      {"num_loops: 4", "-M"},
      {"ff_mult: 3", "--ffn"},
      {"hidden_dim: 20", "--ffn"},
      {"intermediate_size: 40, intermediate_includes_gate: true", "--ffn"},
      {"intermediate_size: 40, activation_type: swiglu", "--ffn"},
      {"intermediate_size: 40, mlp_type: llama", "--ffn"},
      {"query_heads: 4", "--heads"},
      {"kv_groups: 2", "--kv-heads"},
      {"size_per_head: 6", "--head-size"},
      {"hidden_act: gelu, ff_glu: true", "--activation"},
      {"mlp_class_name: NovelMLP", "--activation"}};
  for (const auto& [given, flag] : stops) {
    const auto& keys = given;  // clang 14 cannot capture a structured binding.
    CAPTURE(keys);
    CHECK_REFUSED(with(keys), "or give " + flag + '.');
  }
  for (const char* keys :
       {"tensor_model_parallel_size: 8, sequence_parallel: true", "parallel_layers: false",
        "layer_types: [sliding_attention, full_attention]", "num_loops: 1", "ffn_dropout: 0.1",
        "vision: {mlp_dim: 5}", "label2id: {green mamba: 64}", "tokenizer: {type: mamba}",
        "encoder_ff_mult: 3", "is_hybrid_model: false, mamba_state_dim: 128",
        "model_type: gpt2, ff_mult: 3"}) {
    CAPTURE(keys);
    CHECK(with(keys) == "3 attn,ffn 8 32 0/0/0");
  }
  std::string many;
  for (int key = 0; key < 5000; ++key) many += fmt::format("k{}: 1, ", key);
  CHECK_REFUSED(with(many), "over 5000 keys");
  CHECK(with("id2label: {" + many + '}') == "3 attn,ffn 8 32 0/0/0");
  CHECK(with("ffn_dim: 24, ff_mult: 3") == "3 attn,ffn 8 24 0/0/0");
}

TEST_CASE("contradictions and repeated keys are reported, and nothing else is") {
  const auto remarks = [](const std::string& text) {
    const Scratch scratch;
    ModelConfig config(scratch.write("config.yaml", text));
    config.layers(Arch::decoder, Side::decoder);
    config.pattern(Arch::decoder, Side::decoder);
    config.norm_sites(Side::decoder);
    config.norm(Side::decoder);
    return join(config.assumptions(), " ");
  };
  CHECK_CONTAINS(remarks("{decoder_layers: 2, deepnorm: true, subln: true}"),
                 "subln=true and deepnorm=true contradict");
  CHECK_CONTAINS(remarks("{model_type: bert, n_layer: 2, norm_first: true}"),
                 "norm_first=true and the family bert contradict");
  CHECK_CONTAINS(remarks("{model_type: gptj, n_layer: 2, parallel_attn: false}"), "are parallel");
  CHECK_CONTAINS(remarks("{model_type: nemotron_h, n_layer: 9, hybrid_override_pattern: M-}"),
                 "9 contradicts the list of 2");
  CHECK_CONTAINS(remarks("{model_type: gpt2, n_layer: 2, n_layer: 3}"), "n_layer is repeated");
  CHECK(remarks("{model_type: opt, n_layer: 2, do_layer_norm_before: false}").empty());
  CHECK(remarks("{model_type: mamba, n_layer: 2, rms_norm: true}").empty());
  CHECK(remarks("{decoder_layers: 2, deepnorm: true, encoder_normalize_before: true}").empty());
}

TEST_CASE("a family's block is the one that transformers builds") {
  const auto block = [](const std::string& keys) {
    const Scratch scratch;
    ModelConfig config(scratch.write("config.yaml", "{model_type: " + keys + '}'));
    const NormSites sites = config.norm_sites(Side::decoder).value();
    std::string words =
        fmt::format("{}{}{}{}", sites.input ? "input " : "", sites.output ? "output " : "",
                    sites.sum ? "sum " : "", config.qk_norm(Side::decoder).value());
    for (const char* setting : {"rotary", "partial_rotary", "no_biases", "some_biases"}) {
      if (config.says(setting, Side::decoder).value_or(false)) (words += ' ') += setting;
    }
    return words;
  };
  CHECK(block("bert") == "sum none");
  CHECK(block("llama") == "input none rotary no_biases");
  CHECK(block("llama, attention_bias: true") == "input none rotary some_biases");
  CHECK(block("llama, attention_bias: true, mlp_bias: true") == "input none rotary");
  CHECK(block("qwen2") == "input none rotary some_biases");
  CHECK(block("qwen3") == "input head rotary no_biases");
  CHECK(block("gemma2") == "input output none rotary no_biases");
  CHECK(block("gemma3_text") == "input output head rotary no_biases");
  CHECK(block("olmo2") == "output whole rotary no_biases");
  CHECK(block("exaone4") == "output head rotary no_biases");
  CHECK(block("glm4") == "input output none rotary partial_rotary some_biases");
  CHECK(block("phi") == "input none rotary partial_rotary");
  CHECK(block("gpt_neox, rotary_pct: 1.0") == "input none rotary");
  CHECK(block("gptj, rotary_dim: 8, n_embd: 32, n_head: 4") == "input none rotary some_biases");
  CHECK(block("falcon, alibi: true") == "input none no_biases");
}

TEST_CASE("a mutated config is read or refused, and nothing else", "[fuzz]") {
  std::mt19937_64 random(7);
  const int runs = fuzz_runs(100);
  int refused = 0;
  for (int run = 0; run < runs; ++run) {
    const std::string& seed = config_cases[run % config_cases.size()].first;
    try {
      reading(mutated(seed, seed.size(), random));
    } catch (const InputError& error) {
      ++refused;
      REQUIRE(std::string_view(error.what()).find_first_of("\n\x1b") == std::string_view::npos);
    }
  }
  CHECK(refused > runs / 10);
  CHECK(refused < runs - runs / 10);
}

}  // namespace
}  // namespace deepnorm::test
