#include <fmt/format.h>

#include <cmath>

#include "support/catch.hpp"
#include "support/process.hpp"
#include "support/weights.hpp"

namespace deepnorm::test {
namespace {

/// The indented lines that follow `lead`.
std::string script_after(const std::string& text, const std::string& lead) {
  const std::size_t at = text.find(lead);
  REQUIRE(at != std::string::npos);
  const std::size_t begin = text.find(":\n", at) + 2;
  std::size_t end = begin;
  while (text.compare(end, 2, "  ") == 0) end = text.find('\n', end) + 1;
  return text.substr(begin, end - begin - 1);
}

TEST_CASE("the command under a growing update gives the multipliers of that run's scheme") {
  const Scratch scratch;
  const std::string own = scratch.write(
      "own.json",
      R"({"norm": "post", "alpha": {"power": 0.25}, "beta": {"coefficient": 0.5, "power": -0.25}})");
  for (const std::string& flags :
       {std::string("--arch decoder -M 24 --scheme deepnorm-lamb"),
        std::string("--arch encdec -N 24 -M 12 --encoder-pattern attn+ffn --exact"),
        "--arch encoder -N 24 --scheme " + own}) {
    CAPTURE(flags);
    const Outcome grown =
        sim("verify --depths 2,24 --trials 4 --width 16 --optimizer adam --train all " + flags +
            " --compare none");
    REQUIRE(grown.code == 1);
    const Outcome printed = shell(script_after(grown.out, "multipliers from") + " --json");
    const bool has_two = flags.find("encdec") != std::string::npos;
    const Outcome wanted =
        calc(flags + " --optimizer adam --json --base-layers " + (has_two ? "2,1" : "2"));
    REQUIRE(wanted.code == 0);
    for (const char* side : {"encoder", "decoder"}) {
      const auto stack = wanted.json().optional(side);
      if (stack) CHECK(printed.json()[side].line() == stack->line());
    }
  }
}

TEST_CASE("the audit that plan prints passes weights of that plan, and no others") {
  const Scratch scratch;
  for (const auto& [flags, beta] :
       {std::pair{"", std::pow(32, -0.25)}, std::pair{" --scheme deepnorm-adam", std::pow(8, -0.5)},
        std::pair{" --beta 0.6", 0.6}}) {
    CAPTURE(flags);
    const std::string script = script_after(
        calc(fmt::format("plan --arch encoder -N 4{}", flags)).out, "Then check the saved");
    for (const double factor : {1, 2}) {
      const double gain = beta * factor;
      scratch.write("model.safetensors", torch_encoder(4, {.value = gain, .rest = gain}).bytes());
      CHECK(shell("cd " + scratch.path() + ";" + script).code == (factor == 1 ? 0 : 1));
    }
  }
}

}  // namespace
}  // namespace deepnorm::test
