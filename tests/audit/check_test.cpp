#include "deepnorm/check.hpp"

#include "audit/mistakes.hpp"
#include "support/catch.hpp"

namespace deepnorm {
namespace {

std::string mistakes_in(const Model& model, Side side, std::optional<double> alpha,
                        std::optional<double> beta, const char* scheme = "deepnorm") {
  Recipe recipe{.scheme = scheme_named(scheme)};
  recipe.alpha[side] = alpha;
  recipe.beta[side] = beta;
  std::string names;
  for (const ConstantFinding& finding : check_constants(model, recipe, {})) {
    names += (names.empty() ? "" : " ") + finding.mistake;
  }
  return names;
}

TEST_CASE("check passes constants within 1%, and names the mistakes in a single stack") {
  const auto found = [](std::optional<double> alpha, std::optional<double> beta) {
    return mistakes_in(Model::decoder_only(24), Side::decoder, alpha, beta);
  };
  const double alpha = std::pow(48, 0.25);
  const double beta = std::pow(192, -0.25);
  CHECK(found(alpha * 1.009, beta * 0.991).empty());
  CHECK(found(alpha * 1.011, beta) == "other_depth");
  CHECK(found({}, 3.722) == "sign_flipped");
  CHECK(found(beta, alpha) == "swapped swapped");
  CHECK(found(1 / alpha, beta) == "inverse_alpha");
  CHECK(found(std::pow(24, 0.25), {}) == "layers_for_sublayers");
  CHECK(found(std::pow(96, 0.25), {}) == "sublayers_for_layers");
  CHECK(found(alpha, 1) == "not_applied");
  CHECK(found(std::sqrt(48), {}) == "other_scheme");
  CHECK(found(alpha, std::sqrt(beta)) == "beta_on_variance");
  CHECK(found(std::pow(2 * 497'664, 0.25), {}) == "unknown");
  CHECK(found(1e6, {}) == "unknown");
  CHECK(mistakes_in(Model::decoder_only(24), Side::decoder, alpha, {}, "preln") ==
        "alpha_in_preln");
}

TEST_CASE("check names the mistakes in an encoder-decoder") {
  const Model model = Model::encoder_decoder(60, 18);
  const double root = std::pow(std::pow(60, 4) * 18, 1.0 / 16);
  CHECK(mistakes_in(model, Side::encoder, 0.81 * root, 0.87 / root).empty());
  CHECK(mistakes_in(model, Side::encoder, {}, 0.87 * root) == "sign_flipped");
  CHECK(mistakes_in(model, Side::encoder, {}, 1.15 / root) == "torchscale_gain");
  CHECK(mistakes_in(model, Side::encoder, 0.81 * std::pow(60, 0.25), {}) == "m_dropped");
  CHECK(mistakes_in(model, Side::encoder, std::pow(120, 0.25), {}) == "single_stack_row");
  CHECK(mistakes_in(model, Side::decoder, std::pow(36, 0.25), {}) == "single_stack_row");
}

TEST_CASE("check judges alpha and a branch multiplier by their ratio") {
  const auto found = [](std::optional<double> alpha, double multiplier,
                        const char* scheme = "deepnorm") {
    Recipe recipe{.scheme = scheme_named(scheme)};
    PerSide<std::optional<double>> branch;
    recipe.alpha[Side::decoder] = alpha;
    branch[Side::decoder] = multiplier;
    const auto findings = check_constants(Model::decoder_only(8), recipe, branch);
    return findings.empty() ? "" : findings.front().mistake;
  };
  // At 8 layers, alpha is 16^(1/4) = 2 and beta is 64^(-1/4).
  CHECK(found(1, 0.5).empty());
  CHECK(found({}, 0.5).empty());
  CHECK(found(4, 2).empty());
  CHECK(found(2, 1).empty());
  CHECK(found({}, 1) == "not_applied");
  CHECK(found(2, 0.5) == "alpha_twice");
  CHECK(found(1, 2) == "alpha_on_branch");
  CHECK(found(2, std::pow(64, -0.25)) == "beta_on_branch");
  CHECK(found(1, 0.25) == "other_scheme");
  CHECK(found(1, 0.25, "depth-mup").empty());
  CHECK(found(2, 0.5, "depth-mup") == "unknown");
}

TEST_CASE("a measured gain is never put down to an implausible depth") {
  const auto guess = [](double layers) {
    return depth_that_gives(Model::decoder_only(6), {}, Side::decoder, std::pow(8 * layers, -0.25));
  };
  CHECK_CONTAINS(guess(1000), "about 1000 layers");
  CHECK(guess(497'664).empty());
}

TEST_CASE("check finds the depth for which a constant would be right") {
  Recipe recipe;
  recipe.alpha[Side::decoder] = 3.5565588;
  const auto findings = check_constants(Model::decoder_only(24), recipe, {});
  REQUIRE(findings.size() == 1);
  CHECK_CONTAINS(findings.front().message, "right for 80 layers");
}

}  // namespace
}  // namespace deepnorm
