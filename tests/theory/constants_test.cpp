#include "deepnorm/constants.hpp"

#include <random>

#include "support/catch.hpp"

namespace deepnorm {
namespace {

/// Spread evenly over the orders of magnitude from 1 to 10⁹.
std::int64_t any_depth(std::mt19937_64& random) {
  return std::llround(std::pow(10.0, static_cast<double>(random() % 9001) / 1000));
}

Model patterned(const char* pattern, std::int64_t layers) {
  Model model = Model::encoder_only(layers);
  model.stacks[Side::encoder]->pattern = parse_pattern(pattern);
  return model;
}

TEST_CASE("the constants are those of the paper's table") {
  std::mt19937_64 random(1);
  for (int round = 0; round < 200; ++round) {
    const std::int64_t layers_n = round == 0 ? max_layers : any_depth(random);
    const std::int64_t layers_m = round == 0 ? max_layers : any_depth(random);
    const auto n = static_cast<double>(layers_n);
    const auto m = static_cast<double>(layers_m);
    CAPTURE(n, m);
    const StackConstants encoder = derive(Model::encoder_only(layers_n)).encoder();
    CHECK_CLOSE(encoder.alpha, std::pow(2 * n, 0.25), 1e-14);
    CHECK_CLOSE(encoder.beta(), std::pow(8 * n, -0.25), 1e-14);
    const StackConstants decoder = derive(Model::decoder_only(layers_m)).decoder();
    CHECK_CLOSE(decoder.alpha, std::pow(2 * m, 0.25), 1e-14);
    CHECK_CLOSE(decoder.beta(), std::pow(8 * m, -0.25), 1e-14);
    const Constants both = derive(Model::encoder_decoder(layers_n, layers_m));
    const double root = std::pow(n * n * n * n * m, 1.0 / 16);
    CHECK_CLOSE(both.encoder().alpha, 0.81 * root, 1e-14);
    CHECK_CLOSE(both.encoder().beta(), 0.87 / root, 1e-14);
    CHECK_CLOSE(both.decoder().alpha, std::pow(3 * m, 0.25), 1e-14);
    CHECK_CLOSE(both.decoder().beta(), std::pow(12 * m, -0.25), 1e-14);
    CHECK(both.encoder().gain[Role::query] == 1);
    CHECK(both.decoder().gain[Role::key] == 1);
  }
}

TEST_CASE("published models' constants") {
  const StackConstants beats = derive(Model::encoder_only(12)).encoder();
  CHECK_CLOSE(beats.alpha, 2.213364, 1e-6);
  CHECK_CLOSE(beats.beta(), 0.319472, 2e-6);
  const StackConstants bonito = derive(Model::encoder_only(18)).encoder();
  CHECK_CLOSE(bonito.alpha, 2.4494897, 1e-7);
  CHECK_CLOSE(bonito.beta(), 0.2886751, 2e-7);
  const double minimax_m1 = derive(Model::decoder_only(80)).decoder().alpha;
  CHECK_CLOSE(minimax_m1, 3.5565588200778455, 1e-15);
  const Constants glm = derive(Model::decoder_only(70), {.scheme = scheme_named("deepnorm-adam")});
  CHECK_CLOSE(glm.decoder().alpha, std::sqrt(140.0), 1e-15);
}

TEST_CASE("the bound is 1 at any depth, and the rounded encoder's is 1.012") {
  std::mt19937_64 random(2);
  for (int round = 0; round < 200; ++round) {
    const Model model = Model::encoder_decoder(any_depth(random), any_depth(random));
    const Constants exact = derive(model, {.exact = true});
    CHECK_CLOSE(*exact.encoder().bound, 1, 1e-13);
    CHECK_CLOSE(*exact.decoder().bound, 1, 1e-13);
    CHECK_CLOSE(*derive(model).encoder().bound, 1.012, 5e-4);
    CHECK_CLOSE(*derive(Model::encoder_only(any_depth(random))).encoder().bound, 1, 1e-13);
  }
}

TEST_CASE("Post-LN's bound grows, and Pre-LN has none") {
  const Model model = Model::encoder_decoder(10, 7);
  const Constants postln = derive(model, {.scheme = scheme_named("Post-LN")});
  CHECK(*postln.decoder().bound == 2 * 21);
  CHECK(*postln.encoder().bound == 2 * 20 * 7);
  CHECK_FALSE(derive(model, {.scheme = scheme_named("pre_ln")}).encoder().bound);
}

TEST_CASE("only K counts in a single stack") {
  CHECK_CLOSE(derive(patterned("ffn,attn,ffn", 27)).encoder().alpha, 3, 1e-15);
  CHECK_CLOSE(derive(patterned("attn+ffn", 16)).encoder().alpha, 2, 1e-15);
  CHECK(derive(patterned("attn/attn,ffn,ffn", 5)).encoder().sublayers == 9);
  CHECK_FALSE(derive(patterned("ffn,attn,conv,ffn", 4)).encoder().bound);
}

TEST_CASE("an encoder under sparse cross-attention is derived without rounding") {
  Model model = Model::encoder_decoder(8, 32);
  model.stacks[Side::decoder]->pattern = parse_pattern("attn,ffn/attn,cross,ffn");
  const double coupling = 16 * std::pow(320.0, -0.5) / std::pow(80.0, 0.25);
  const StackConstants encoder = derive(model).encoder();
  CHECK_CLOSE(encoder.alpha, std::pow(16 * coupling, 0.25), 1e-14);
  CHECK_CLOSE(encoder.beta(), 1 / (std::sqrt(2.0) * encoder.alpha), 1e-14);
}

TEST_CASE("the other schemes follow their definitions") {
  const auto of = [](const char* name) {
    return derive(Model::encoder_decoder(5, 12), {.scheme = scheme_named(name)});
  };
  CHECK_CLOSE(of("subln").encoder().beta(), std::sqrt(std::log(36) * std::log(10) / 3), 1e-14);
  CHECK_CLOSE(of("subln").decoder().gain[Role::down], std::sqrt(std::log(36)), 1e-14);
  CHECK(of("subln").decoder().gain[Role::cross_value] == 1);
  CHECK_CLOSE(of("gpt2").decoder().gain[Role::output], 1.0 / 6, 1e-14);
  CHECK(of("gpt2").decoder().gain[Role::up] == 1);
  CHECK_CLOSE(of("postln-init").encoder().gain_at(Role::query, 0), 0.2, 1e-14);
  CHECK(of("postln-init").encoder().gain_at(Role::down, 4) == 1);
  CHECK(of("deepnorm-lamb").decoder().alpha == 1);
  CHECK_CLOSE(of("deepnorm-lamb").encoder().beta(), std::pow(10, -0.5), 1e-14);
  const StackConstants depth_mup = of("depth-mup").decoder();
  CHECK_CLOSE(depth_mup.top().branch_multiplier, 1.0 / 6, 1e-14);
  CHECK_CLOSE(depth_mup.lr_multiplier[Optimizer::adam][Group::norm], 1.0 / 6, 1e-14);
  const StackConstants completep = of("completep").decoder();
  CHECK_CLOSE(completep.lr_multiplier[Optimizer::sgd][Group::matrices], 36, 1e-14);
  CHECK_CLOSE(completep.adam_epsilon[Group::matrices], 1e-8 / 36, 1e-14);
}

TEST_CASE("multipliers under Adam are powers of the ratio of depths") {
  const Constants constants = derive(Model::decoder_only(96), {.base = Model::decoder_only(6)});
  const PerGroup<double> rate = constants.decoder().lr_multiplier[Optimizer::adam];
  CHECK_CLOSE(rate[Group::matrices], 1.0 / 4, 1e-14);
  CHECK_CLOSE(rate[Group::query_key], 1.0 / 2, 1e-14);
  CHECK_CLOSE(rate[Group::last_bias], 1.0 / 8, 1e-14);
  CHECK_CLOSE(rate[Group::norm], 1.0 / 16, 1e-14);
  // With N = M, the coupling grows as M^(1/4).
  const Constants both =
      derive(Model::encoder_decoder(96, 96), {.base = Model::encoder_decoder(6, 6)});
  CHECK_CLOSE(both.encoder().lr_multiplier[Optimizer::adam][Group::norm], 1.0 / 32, 1e-14);
}

TEST_CASE("the other stack keeps its ratio, in whole cycles") {
  CHECK(Model::encoder_decoder(100, 30).at_depth(12) == Model::encoder_decoder(12, 4));
  CHECK(Model::encoder_decoder(1, 1000).at_depth(6) == Model::encoder_decoder(1, 6));
  Model model = Model::encoder_decoder(100, 30);
  model.stacks[Side::decoder]->pattern = parse_pattern("attn/attn/cross");
  CHECK(model.at_depth(50).stack(Side::decoder).layers == 15);
  CHECK(model.at_depth(2).stack(Side::decoder).layers == 3);
}

TEST_CASE("models and recipes that make no sense are refused") {
  CHECK_REFUSED(Model::encoder_only(0), "from 1 to 1000000000");
  CHECK_REFUSED(derive(Model{}), "no stack");
  CHECK_REFUSED(derive(patterned("attn,cross", 3)), "no encoder below it");
  CHECK_REFUSED(parse_pattern("attn,,ffn"), "empty sublayer");
  CHECK_REFUSED(parse_pattern("attn,lstm"), "Choose from: attn, cross, ffn, conv");
  const Model model = Model::encoder_only(12);
  CHECK_REFUSED(derive(model, {.scheme = scheme_named("sandwich"), .base = model}), "post-norm");
  CHECK_REFUSED(derive(model, {.scheme = {.name = "x", .alpha = {.power = 400}}}), "finite");
}

TEST_CASE("a lower run's alpha takes every factor of its rule") {
  Scheme scheme{.name = "mine", .alpha = {.power = 0.25, .coupling_power = 0.25}};
  scheme.lower_runs = {
      {.sublayers = 1, .norm_sites = {.input = true, .sum = true}, .alpha = scheme.alpha}};
  const StackConstants encoder = derive(Model::encoder_decoder(4, 100), {scheme})[Side::encoder];
  REQUIRE(encoder.runs.size() == 2);
  CHECK(encoder.runs[0].alpha == encoder.top().alpha);
  CHECK_CLOSE(encoder.runs[0].alpha, std::pow(8 * encoder.coupling, 0.25), 1e-12);
  CHECK(encoder.coupling != 1);
}

}  // namespace
}  // namespace deepnorm
