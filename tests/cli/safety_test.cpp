// No false pass, and nothing lost.

#include <filesystem>

#include "formats/json.hpp"
#include "support/catch.hpp"
#include "support/process.hpp"
#include "support/weights.hpp"

namespace deepnorm::test {
namespace {

const std::string tiny_probe = "measure --arch decoder -M 1 --trials 1 --width 8 ";
const std::string flat_ladder =
    " --depths 3,24 --base-layers 3 --optimizer adam --train all --compare none --width 32 ";

TEST_CASE("a stack whose tokens collapse never passes, whichever stack it is", "[slow]") {
  const Scratch scratch;
  const auto verdict = [&](const std::string& arch, const std::string& scheme,
                           const std::string& more = "") {
    return sim("verify --arch " + arch + flat_ladder + more + " --scheme " +
               scratch.write("s.json", scheme));
  };
  const std::string flipped =
      R"({"norm": "post", "alpha": {"power": -0.25}, "beta": {"coefficient": 1.414, "power": 0.25}})";
  for (const std::string arch : {"encoder", "decoder", "encdec"}) {
    for (const std::string& scheme : {flipped, std::string(R"({"norm": "post", "alpha": 0.001})"),
                                      std::string(R"({"norm": "post"})")}) {
      const Outcome outcome = verdict(arch, scheme);
      CAPTURE(arch, scheme, outcome.out);
      CHECK((outcome.code == 1 || outcome.code == 3));
      CHECK_CONTAINS(outcome.err, "multipliers");
    }
    const std::string command = "verify --arch " + arch;
    const Outcome right = sim(command + flat_ladder);
    CHECK(right.code == 0);
    CHECK(right.err.empty());
  }
  // The decoder has DeepNorm's constants, and only the encoder's α is tiny.
  const Outcome hidden =
      verdict("encdec", R"({"norm": "post", "alpha": {"power": 0.25, "coupling_power": 30},
      "beta": {"coefficient": 0.5, "power": -0.25}})",
              "--json");
  const JsonField top = hidden.json()["results"].items()[0]["points"].items().back();
  CHECK(top["token_similarity"].number() < 0.5);
  CHECK(top["encoder_token_similarity"].number() > 0.95);
  CHECK(hidden.code != 0);
  CHECK(verdict("encoder", flipped, "--batch 1 --seq 1").code != 0);
  CHECK(verdict("encoder", flipped, "--batch 8 --seq 1 --json")
            .json()["results"]
            .items()[0]["points"]
            .items()[0]["token_similarity"]
            .number() > -1);
}

TEST_CASE("shards without token similarity merge, and pass only what the theory covers", "[slow]") {
  const Scratch scratch;
  const auto merged = [&](const std::string& flags) {
    Json shard = Json::parse(sim("verify --arch encoder --shard 1/1" + flat_ladder + flags).out);
    for (Json& point : shard["results"][0]["points"]) point.erase("trial_token_similarities");
    return sim("merge " + scratch.write("shard.json", shard.dump())).code;
  };
  CHECK(merged("") == 0);
  const int collapsed =
      merged("--scheme " + scratch.write("s.json", R"({"norm": "post", "alpha": 0.001})"));
  CHECK((collapsed == 1 || collapsed == 3));
}

TEST_CASE("train --strict gives its diagnosis as the exit code, and a short run is no stall",
          "[slow]") {
  const std::string command = "train --arch encoder -N 1 --width 32 --strict ";
  CHECK(sim(command + "--lr 3e-3").code == 0);
  CHECK(sim(command + "--lr 1e30").code == 1);
  CHECK(sim(command + "--lr 1e-9").code == 1);
  CHECK(sim(command + "--lr 1e-9 --warmup 3000").code == 3);
  const Outcome brief = sim(command + "--steps 5");
  CHECK(brief.code == 3);
  CHECK_CONTAINS(brief.out, "raise --steps");
  CHECK(sim("train --arch encoder -N 1 --steps 3 --lr 1e30").code == 0);
}

TEST_CASE("a plot and a page say which schemes had multipliers") {
  const Scratch scratch;
  for (const std::string& command :
       {tiny_probe, std::string("train --arch decoder -M 1 --steps 1 ")}) {
    sim(command + "--base-layers 2 --compare preln --svg " + scratch.path("plot"));
    CHECK_CONTAINS(scratch.read("plot"), "deepnorm with multipliers from 2");
    CHECK(scratch.read("plot").find("preln with") == std::string::npos);
  }
}

TEST_CASE("no output replaces a saved result, or the file that is printed to") {
  const Scratch scratch;
  const auto here = [&](const std::string& line) {
    return shell("cd " + scratch.path() + "; deepnorm-sim " + line);
  };
  const std::string result = sim(tiny_probe + "--json").out;
  for (const char* name : {"a1.json", "a2.json"}) scratch.write(name, "\xEF\xBB\xBF" + result);
  for (const char* line : {"report -o a*.json", "report --svg a*.json", "merge --html a*.json"})
    check_bad_input(here(line), "would be overwritten");
  CHECK(scratch.read("a1.json").ends_with(result));
  for (const char* flags :
       {"--json --html o > o", "--csv --svg ./o >> o", "--svg /dev/stdout > o"}) {
    check_bad_input(here(tiny_probe + flags), "also gets what is printed");
  }
  check_bad_input(here("vector --arch bert -N 1 -o o > o"), "also gets what is printed");
  CHECK(here("report a1.json -o /dev/stdout > page").code == 0);
  CHECK(here("report a1.json -o page").code == 0);
  CHECK_CONTAINS(scratch.read("page"), "</html>");
  CHECK_CONTAINS(here(tiny_probe + "--svg /dev/stdout | cat").out, "</svg>");
}

TEST_CASE("an output replaces only a file of its own kind") {
  const Scratch scratch;
  const std::vector<std::string> commands{tiny_probe + "--html ", tiny_probe + "--svg ",
                                          "vector --arch bert -N 1 -o "};
  std::vector<std::string> files;
  for (const std::string& command : commands) {
    const std::string name = std::to_string(files.size());
    REQUIRE(sim(command + scratch.path(name)).code == 0);
    files.push_back(scratch.read(name));
  }
  files.insert(files.end(), {FreshWeights().bytes(), "layers: 4\n", "# Put <html> or <svg> here"});
  for (std::size_t own = 0; own < commands.size(); ++own) {
    for (std::size_t other = 0; other < files.size(); ++other) {
      CAPTURE(own, other);
      CHECK(sim(commands[own] + scratch.write("out", files[other])).code == (own == other ? 0 : 2));
      CHECK(scratch.read("out") == files[other]);
    }
  }
}

TEST_CASE("a write that ulimit -f stops is an error, and leaves the old file and no other") {
  const Scratch scratch;
  const std::string page = scratch.write("page", "<html>old");
  const Outcome outcome = shell("ulimit -f 2; deepnorm-sim " + tiny_probe + "--html " + page);
  CHECK(outcome.code == 2);
  CHECK_CONTAINS(outcome.err, "File too large");
  CHECK_CONTAINS(outcome.out, "The update");
  CHECK(scratch.read("page") == "<html>old");
  CHECK(std::distance(std::filesystem::directory_iterator(scratch.path()), {}) == 1);
}

TEST_CASE("threads give way to ulimit -v", "[slow]") {
  for (const std::string command : {"measure --trials 64", "train --steps 2"}) {
    const Outcome outcome = shell("ulimit -v 600000; deepnorm-sim " + command +
                                  " --arch decoder -M 4 --threads 64 --json");
    CHECK(outcome.code == 0);
    CHECK(outcome.json()["backend"]["threads"].number() < 8);
  }
}

TEST_CASE("a refusal for memory names the flag that caused it, and no other") {
  const auto blamed = [](const std::string& flags) {
    const Outcome outcome = sim(flags + " --arch decoder --max-memory 30M");
    check_bad_input(outcome, "of memory");
    std::string named;
    for (const char* flag : {"--trials", "--steps", "--width", "--ffn", "--batch", "--seq"}) {
      if (outcome.err.find(flag) != std::string::npos) named += flag;
    }
    return named;
  };
  CHECK(blamed("measure -M 1 --trials 100000") == "--trials");
  CHECK(blamed("train -M 1 --steps 1000000") == "--steps");
  CHECK(blamed("measure -M 1 --width 4096") == "--width");
  CHECK(blamed("measure -M 1 --ffn 100000") == "--ffn");
  CHECK(blamed("measure -M 1 --batch 4000") == "--batch");
  CHECK(blamed("measure -M 1 --seq 4000") == "--seq");
  CHECK(blamed("measure -M 100000").empty());
}

}  // namespace
}  // namespace deepnorm::test
