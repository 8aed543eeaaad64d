#include <algorithm>

#include "support/catch.hpp"
#include "support/process.hpp"

namespace deepnorm::test {
namespace {

TEST_CASE("the calculator's default text is short, and enough to implement DeepNorm") {
  const Outcome outcome = calc("--arch encdec -N 100 -M 100");
  CHECK(outcome.code == 0);
  CHECK(outcome.err.empty());
  CHECK(std::count(outcome.out.begin(), outcome.out.end(), '\n') <= 12);
  for (const char* part : {"3.4157", "0.2063", "4.1617", "0.1699", "LayerNorm(alpha * x + f(x))",
                           "value, attention output, feed-forward", "query and key", "assumes SGD",
                           "--optimizer adam"}) {
    CHECK_CONTAINS(outcome.out, part);
  }
}

TEST_CASE("the calculator's JSON") {
  Outcome outcome = calc("--arch T5 --layers 100 --json");
  CHECK(outcome.out.starts_with("{\n  \"schema\": 1,"));
  const JsonField json = outcome.json();
  CHECK(json["arch"].text() == "encdec");
  CHECK(json["decoder"]["sublayers"].number() == 300);
  CHECK_CLOSE(json["encoder"]["alpha"].number(), 0.81 * std::pow(1e10, 1.0 / 16), 1e-14);
  CHECK(json["init_gain"]["decoder"]["v"].number() == json["decoder"]["beta"].number());
  CHECK(json["init_gain"]["decoder"]["q"].number() == 1);

  Outcome single = calc("--arch gpt -N 010 --scheme Pre-LN --json");
  CHECK(single.json()["M"].number() == 10);
  CHECK(single.json()["N"].is_null());
  CHECK(single.json()["encoder"].is_null());
  CHECK(single.json()["decoder"]["bound"].is_null());
  CHECK(single.json()["growth"].is_null());
}

TEST_CASE("the calculator's optimizer, multipliers and muP form") {
  Outcome outcome = calc("--arch decoder -M 96 --optimizer adamw --base-layers 6 --json");
  const JsonField stack = outcome.json()["decoder"];
  CHECK_CLOSE(stack["alpha"].number(), std::pow(192, 0.25), 1e-15);
  CHECK_CLOSE(stack["lr_multiplier"]["fused_qkv"].number(), 0.25, 1e-14);
  CHECK_CLOSE(stack["weight_decay_multiplier"]["norm"].number(), 16, 1e-14);
  CHECK(outcome.json()["growth"]["all"].number() == 0);
  Outcome mup = calc("--arch encoder --sublayers 16 --mup --json");
  CHECK_CLOSE(mup.json()["encoder"]["mup"]["branch_multiplier"].number(), 1.0 / 16, 1e-14);
  CHECK_CLOSE(mup.json()["encoder"]["mup"]["lr_multiplier"]["matrices"].number(), 8, 1e-14);
}

TEST_CASE("multipliers always name their optimizer") {
  for (const std::string command : {"", "plan "}) {
    CHECK_CONTAINS(calc(command + "--arch decoder -M 96 --base-layers 6").out, "assume SGD");
  }
}

TEST_CASE("calc and plan say the same about Adam") {
  for (const std::string command : {"", "plan "}) {
    const std::string adam = command + "--arch decoder -M 50 --optimizer adam";
    CHECK_CONTAINS(calc(adam).out, "To keep it level, add --base-layers");
    CHECK_CONTAINS(calc(adam + " --scheme completep").out, "epsilon of 1e-8 becomes 1e-10");
  }
  CHECK_CONTAINS(calc("plan --arch decoder -M 6 --norm rmsnorm").out, "x = RMSNorm(alpha");
  CHECK_CONTAINS(calc("plan --help").out, "--norm");
}

TEST_CASE("a scheme whose output norm cancels its gains gets a warning") {
  const Scratch scratch;
  const auto said = [&](const std::string& more) {
    const std::string file =
        scratch.write("s.json", R"({"norm": ["input", "output"])" + more + '}');
    return calc("--arch decoder -M 6 --scheme " + file).err;
  };
  CHECK_CONTAINS(said(R"(, "beta": 0.5)"), "cancels beta");
  CHECK(said("").empty());
}

TEST_CASE("--explain uses the model's numbers") {
  CHECK_CONTAINS(calc("--arch encdec -N 100 -M 100 --explain").out, "300^(1/4) = 4.161791");
  CHECK_CONTAINS(calc("--arch encoder -N 27 --pattern ffn,attn,ffn --explain").out, "K = 81");
}

TEST_CASE("a Conformer gets a warning, with the alpha that restores the bound") {
  const Outcome outcome = calc("--arch encoder -N 16 --pattern ffn,attn,conv,ffn");
  CHECK(outcome.code == 0);
  CHECK_CONTAINS(outcome.err, "alpha = 8 ");
  const std::string check = "check --arch encoder -N 16 --pattern ffn,attn,conv,ffn --alpha ";
  CHECK(calc(check + "8").code == 0);
  CHECK_CONTAINS(calc(check + "2.828").err, "the update grows with depth");
}

TEST_CASE("check's exit code is its verdict") {
  CHECK(calc("check --arch encoder -N 12 --alpha 2.213 --beta 0.3195").code == 0);
  CHECK(calc("check --arch decoder -M 8 --alpha 1 --branch 0.5").code == 0);
  CHECK(calc("check --arch encdec -N 6 -M 27 --decoder-branch 0.3333").code == 0);
  CHECK(calc("check --arch encdec -N 6 -M 27 --encoder-branch 0.3333").code == 1);
  CHECK(calc("check --arch decoder -M 8 --scheme completep --base-layers 2 --branch 0.25").code ==
        0);
  const Outcome flipped = calc("check --arch decoder -M 24 --beta 3.722");
  CHECK(flipped.code == 1);
  CHECK_CONTAINS(flipped.out, "sign is flipped");
  CHECK(calc("check --arch decoder -M 24 --beta 3.722 --json").json()["verdict"].text() == "fail");
}

TEST_CASE("the calculator refuses bad input, with the remedy") {
  for (const char* depth : {"0", "-3", "2.5", "1e3x", "1000000001", "99999999999999999999999"}) {
    const Outcome outcome = calc(std::string("--arch encoder -N ") + depth);
    check_bad_input(outcome, "from 1 to 1000000000");
    CHECK_CONTAINS(outcome.err, depth);
  }
  check_bad_input(calc(""), "--arch is missing");
  check_bad_input(calc("--arch encdec -N 6"), "Give -M");
  check_bad_input(calc("--arch encoder -N"), "needs a value");
  check_bad_input(calc("--arch encoder -N 6 --json=false"), "--json takes no value");
  check_bad_input(calc("--arch encoder -N 6 -M 6"), "Keep one");
  check_bad_input(calc("--arch encoder -N 6 -N 7"), "more than once");
  check_bad_input(calc("--arch rnn -N 6"), "encoder, decoder, encdec");
  check_bad_input(calc("--arch encoder -N 6 --scheme rezero"), "deepnorm, postln, preln");
  check_bad_input(calc("--arch encoder -N 6 --depth 3"), "'--depth' is not a flag");
  check_bad_input(calc("--arch encdec --layers 6 --alpha 2"), "--encoder-alpha");
  check_bad_input(calc("--arch encoder -N 6 --scheme preln --mup"), "post-norm");
  check_bad_input(calc("check --arch encoder -N 6"), "nothing to check");
}

TEST_CASE("a closed pipe is quiet, and a failed write is an error") {
  const Outcome piped = shell("(sleep 0.2; deepnorm-calc --arch encoder -N 6) | true");
  CHECK(piped.err.empty());
  check_bad_input(calc("--arch encoder -N 6 > /dev/full"), "No space left");
}

TEST_CASE("the muP form says that LAMB's bias multipliers hold for one step") {
  const std::string command = "--arch decoder -M 48 --mup --optimizer ";
  CHECK_CONTAINS(calc(command + "lamb").out, "multipliers for LAMB's first step");
  CHECK_CONTAINS(calc(command + "lamb --json").json()["warnings"].line(),
                 "only for the first step");
  CHECK(calc(command + "adam --json").json()["warnings"].items().empty());
}

}  // namespace
}  // namespace deepnorm::test
