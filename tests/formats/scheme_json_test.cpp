#include "formats/scheme_json.hpp"

#include "formats/json.hpp"
#include "support/catch.hpp"
#include "support/process.hpp"

namespace deepnorm {
namespace {

Scheme scheme_from(std::string_view text) {
  const test::Scratch scratch;
  return load_scheme(scratch.write("mine.json", text));
}

TEST_CASE("the example scheme file equals the built-in DeepNorm") {
  CHECK(load_scheme(test::source_path("data/schemes/deepnorm.json")) == scheme_named("deepnorm"));
}

TEST_CASE("every built-in scheme can be written as a scheme file") {
  for (const Scheme& scheme : built_in_schemes()) {
    CAPTURE(scheme.name);
    CHECK(scheme_from(scheme_json(scheme).dump()) == scheme);
  }
}

TEST_CASE("a scheme file's short forms") {
  const Scheme scheme = scheme_from(R"({"norm": "pre", "beta": 0.5, "gain": {"out": {"power": -1}},
                                        "lr": {"adam": {"all": 2, "matrices": 3}}})");
  CHECK(scheme.name == "mine");
  CHECK(scheme.gain[Role::query] == Rule{});
  CHECK(scheme.gain[Role::down] == Rule{.coefficient = 0.5});
  CHECK(scheme.gain[Role::cross_output] == Rule{.power = -1});
  CHECK(scheme.learning_rate[Optimizer::adam][Group::norm].coefficient == 2);
  CHECK(scheme.learning_rate[Optimizer::adam][Group::inner_bias].coefficient == 3);
}

TEST_CASE("a scheme file can list norm sites, and runs that differ") {
  const Scheme scheme = scheme_from(R"({"norm": ["input", "sum"], "input": 0.5, "lower_runs": [
      {"sublayers": 1, "norm": "pre", "alpha": 1}, {"share_of_layers": 0.25, "norm": ["output"]}]})");
  CHECK(scheme.norm_sites == NormSites{.input = true, .sum = true});
  CHECK(scheme.lower_runs ==
        std::vector<RunRule>{{1, 0, {.input = true}, Rule{}}, {0, 0.25, {.output = true}}});
  CHECK(scheme_from(scheme_json(scheme).dump()) == scheme);
  CHECK(scheme_from(R"({"norm": ["input"]})") == scheme_from(R"({"norm": "pre"})"));
  CHECK_REFUSED(scheme_from(R"({"norm": ["middle"]})"), "input, inner, output, sum");
}

TEST_CASE("inner_norm adds its site to every run, and a listed site to one alone") {
  const Scheme all = scheme_from(
      R"({"norm": "pre", "inner_norm": true, "lower_runs": [{"sublayers": 1, "norm": "post"}]})");
  const Scheme top = scheme_from(
      R"({"norm": ["input", "inner"], "lower_runs": [{"sublayers": 1, "norm": "post"}]})");
  for (const Scheme& scheme : {all, top}) {
    const StackConstants stack = derive(Model::decoder_only(2), {scheme}).decoder();
    CHECK(stack.top().norm_sites == NormSites{.input = true, .inner = true});
    CHECK(stack.runs.front().norm_sites == NormSites{.inner = scheme == all, .sum = true});
    CHECK(scheme_from(scheme_json(scheme).dump()) == scheme);
  }
  CHECK(all != top);
}

TEST_CASE("a mistake in a scheme file is named") {
  CHECK_REFUSED(scheme_from(R"({"alpha": 2})"), "lacks the key \"norm\"");
  CHECK_REFUSED(scheme_from(R"({"norm": "post", "alfa": 2})"), "unknown key 'alfa'");
  CHECK_REFUSED(scheme_from(R"({"norm": "post", "norm": "pre"})"), "twice");
  CHECK_REFUSED(scheme_from(R"({"norm": "post", "beta": {"power": "x"}})"), "beta.power is 'x'");
  CHECK_REFUSED(scheme_from(R"({"norm": "post", "alpha": -1})"), "must be positive");
  CHECK_REFUSED(scheme_from(R"({"norm": "post", "alpha": {"power": null}})"), "is null");
  CHECK_REFUSED(scheme_from(R"({"schema": 2, "norm": "post"})"), "later deepnorm");
}

}  // namespace
}  // namespace deepnorm
