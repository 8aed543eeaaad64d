#include <fmt/format.h>

#include <algorithm>

#include "support/catch.hpp"
#include "support/process.hpp"

namespace deepnorm::test {
namespace {

const std::string small_shape = " --width 16 --batch 2 --seq 4 ";
const std::string small_ladder = "verify --arch decoder --depths 2,16 --trials 3" + small_shape;

TEST_CASE("verify's exit code is the verdict on --scheme", "[slow]") {
  const Outcome bounded = sim("verify --arch decoder -M 24");
  CHECK(bounded.code == 0);
  CHECK(bounded.err.empty());
  for (const char* part : {"bounded", "grows", "token similarity",
                           "only the first step of SGD on the weight matrices"}) {
    CHECK_CONTAINS(bounded.out, part);
  }
  CHECK(bounded.out.find('\x1b') == std::string::npos);
  CHECK(sim("verify --arch decoder -M 24 --scheme preln --compare none").code == 1);
  const Outcome narrow = sim("verify --arch decoder --depths 6,12");
  CHECK(narrow.code == 3);
  CHECK_CONTAINS(narrow.out, "less than 8x");
}

TEST_CASE("under Adam, verify says that the update grows and names the remedy", "[slow]") {
  const std::string command =
      "verify --arch decoder -M 100 --optimizer adam --train all --compare none";
  const Outcome plain = sim(command);
  CHECK(plain.code == 1);
  CHECK_CONTAINS(plain.out, "--base-layers");
  CHECK(sim(command + " --base-layers 6").code == 0);
  CHECK_CONTAINS(sim(command + " --scheme preln" + small_shape).out, "use --scheme completep");
}

TEST_CASE("a rate that overflows, or that stops growing in deep Post-LN, says why", "[slow]") {
  const Outcome overflow = sim(small_ladder + "--lr 1e30");
  CHECK_CONTAINS(overflow.out, "Lower --lr");
  CHECK(overflow.out.find("--base-layers") == std::string::npos);
  Outcome deep =
      sim("verify --arch decoder --depths 256,2048 --compare postln --json" + small_shape);
  CHECK(deep.json()["results"].items().at(0)["note"].is_null());
  CHECK_CONTAINS(deep.json()["results"].items().at(1)["note"].text(), "collapsed");
}

TEST_CASE("no two results share a name") {
  Outcome outcome =
      sim("measure --arch decoder -M 1 --alpha 2 --compare deepnorm,deepnorm --json" + small_shape);
  CHECK(outcome.json()["settings"]["compare"].line() == R"x(["deepnorm (derived)"])x");
}

TEST_CASE("threads give way to a tight --max-memory") {
  CHECK(sim("measure --arch decoder -M 1 --trials 1 --threads 64 --max-memory 25M").code == 0);
}

TEST_CASE("measure's JSON and CSV") {
  const std::string command =
      "measure --arch encdec -N 4 -M 2 --depths 4,2 --trials 2" + small_shape;
  Outcome outcome = sim(command + "--json");
  const JsonField result = outcome.json()["results"].items().at(0);
  CHECK(outcome.json()["settings"]["ffn"].number() == 32);
  CHECK_FALSE(result.optional("verdict"));
  const JsonField point = result["points"].items().at(0);
  CHECK(point["N"].number() == 2);
  CHECK(point["M"].number() == 1);
  const std::vector<JsonField> trials = point["trials"].items();
  CHECK_CLOSE(point["rate"].number(), std::sqrt(trials.at(0).number() * trials.at(1).number()),
              1e-14);
  const std::string csv = sim(command + "--csv").out;
  CHECK(std::count(csv.begin(), csv.end(), '\n') == 3);
  CHECK_CONTAINS(csv, fmt::format("deepnorm,2,1,7,2,{},", point["rate"].number()));
}

TEST_CASE("a seed gives the same bits on 1 and 2 threads, and another seed does not") {
  const auto results = [](const char* flags) {
    return sim(small_ladder + "--json " + flags).json()["results"].line();
  };
  CHECK(results("--threads 1") == results("--threads 2"));
  CHECK_FALSE(results("--seed 1") == results("--seed 0"));
}

TEST_CASE("the simulator refuses bad input, with the remedy") {
  const auto refused = [](const std::string& flags, const char* part) {
    check_bad_input(sim("verify --arch encoder -N 6 " + flags), part);
  };
  check_bad_input(sim(""), "Choose from: measure, verify");
  check_bad_input(sim("measure --arch encoder"), "Give -N");
  refused("--width 64 --heads 5", "Use --heads 4");
  for (const char* rate : {"0", "-1", "inf", "nan", "1e999", "x"}) {
    refused(std::string("--lr ") + rate, "positive, finite");
  }
  refused("--trials 1", "at least 2");
  refused("--optimizer lion", "sgd, adam, lamb");
  refused("--depths 6,,12", "--depths");
  refused("--alpha 2", "Use measure");
  refused("--backend simd --precision float64", "--backend reference");
  refused("--shard 0/2", "i from 1");
  refused("--max-memory 2", "with its unit");
  refused("--max-memory 500K", "--max-memory is 500 kB");
  refused("--compare none,postln", "none alone");
  refused("--svg -", "names no file");
  refused("--html /none/page.html", "cannot write");
  refused("--json --csv", "Keep one");
  check_bad_input(sim("measure --arch encdec --layers 1000000000"), "greatest depth that fits");
  check_bad_input(sim("train --arch encdec --layers 500 --max-memory 100M"), "greatest depth");
}

TEST_CASE("backends and --backend cuda agree on what is missing") {
  Outcome listing = sim("backends --json");
  const std::vector<JsonField> backends = listing.json()["backends"].items();
  CHECK(listing.json()["auto"].text() == "simd");
  CHECK(backends.at(1)["available"].boolean());
  const Outcome run = sim("measure --arch encoder -N 1 --backend cuda");
  if (backends.at(2)["available"].boolean()) {
    CHECK(run.code == 0);
  } else {
    check_bad_input(run, backends.at(2)["reason"].text());
  }
}

TEST_CASE("selftest passes on simd", "[slow]") {
  CHECK(sim("selftest --layers 2 --json").json()["verdict"].text() == "pass");
}

TEST_CASE("merged shards are exactly the whole run") {
  const Scratch scratch;
  const std::string command = small_ladder + "--scheme postln --compare deepnorm --base-layers 2";
  for (const int shard : {1, 2, 3, 4, 5}) {
    const Outcome part = sim(fmt::format("{} --shard {}/5", command, shard));
    CHECK(part.code == 0);
    scratch.write(fmt::format("{}.json", shard), part.out);
  }
  for (const char* format : {"", " --json", " --csv"}) {
    const Outcome whole = sim(command + format);
    const Outcome merged = sim("merge " + scratch.path("{3,1,5,2,4}.json") + format);
    CHECK(merged.out == whole.out);
    CHECK(merged.code == whole.code);
  }
}

TEST_CASE("merge names a shard that is missing, repeated, foreign or cut short") {
  const Scratch scratch;
  const auto save = [&](const char* name, const std::string& flags) {
    return scratch.write(name, sim(small_ladder + "--compare none " + flags).out);
  };
  const std::string first = save("first", "--shard 1/2");
  const auto merged_with = [&](const std::string& other) {
    return sim("merge " + first + " " + other);
  };
  check_bad_input(merged_with(""), "missing: 2/2");
  check_bad_input(merged_with(first), "shard 1/2 is repeated");
  check_bad_input(merged_with(save("seed", "--shard 2/2 --seed 7")), "its seed is 7, not 0");
  check_bad_input(merged_with(save("third", "--shard 2/3")), "number of shards");
  check_bad_input(merged_with(save("whole", "--json")), "not a shard");
  check_bad_input(merged_with(scratch.write("cut", scratch.read("first").substr(0, 900))),
                  "cut short");
  check_bad_input(merged_with(scratch.write("empty", "")), "run that shard again");
}

TEST_CASE("merge takes shards from different instruction sets, and records them") {
  const Scratch scratch;
  Outcome listing = sim("backends --json");
  const std::vector<JsonField> targets =
      listing.json()["backends"].items().at(1)["targets"].items();
  for (std::size_t i = 0; i < targets.size(); ++i) {
    shell(fmt::format("DEEPNORM_SIMD_TARGET={} deepnorm-sim {} --shard {}/{} > {}{}.json",
                      targets[i].text(), small_ladder, i + 1, targets.size(), scratch.path(), i));
  }
  Outcome merged = sim("merge --json " + scratch.path("*.json"));
  CHECK(merged.json()["backend"]["targets"].items().size() == targets.size());
}

TEST_CASE("Ctrl-C prints what is complete, marked as partial", "[slow]") {
  const std::string interrupt = "timeout --preserve-status -s INT 1 deepnorm-sim ";
  const std::string ladder = "verify --arch decoder --depths 1,20000 --max-memory 2G --json";
  Outcome probe = shell(interrupt + ladder);
  CHECK(probe.code == 130);
  CHECK(probe.json()["partial"].boolean());
  const JsonField result = probe.json()["results"].items().at(0);
  CHECK(result["points"].items().size() == 1);
  CHECK(result["verdict"].is_null());

  const Scratch scratch;
  const std::string shard = scratch.write("shard", shell(interrupt + ladder + " --shard 1/1").out);
  check_bad_input(sim("merge " + shard), "was cut short. Run it again, with --shard 1/1");

  Outcome training = shell(interrupt + "train --arch encoder -N 2 --steps 1000000 --json");
  CHECK(training.code == 130);
  CHECK_FALSE(training.json()["results"].items().at(0)["loss"].items().empty());
  CHECK(training.json()["results"].items().at(0)["diagnosis"].is_null());
}

TEST_CASE("a wide layer's matrices are never whole", "[slow]") {
  // One of them would take 67 MB.
  CHECK(shell("ulimit -s 512 -d 58000; deepnorm-sim measure --arch decoder -M 1 --width 4096 --ffn "
              "4096 "
              "--batch 1 --seq 8 --trials 1 --threads 2 --optimizer adam --train all")
            .code == 0);
}

TEST_CASE("a run really stays within --max-memory", "[slow]") {
  // Its tape would take 130 MB. ulimit -d counts all private memory, threads' stacks too.
  const Outcome outcome = shell(
      "ulimit -s 512 -d 58000; deepnorm-sim measure --arch encdec --layers 18 --width 512 --ffn "
      "2048 --heads 8 --trials 1 --optimizer adam --threads 2 --max-memory 60M");
  INFO(outcome.err);
  CHECK(outcome.code == 0);
}

TEST_CASE("train's JSON and CSV hold the series") {
  const std::string command =
      "train --arch encdec --layers 2 --steps 12 --compare preln" + small_shape;
  Outcome outcome = sim(command + "--json");
  const JsonField run = outcome.json()["results"].items().at(0);
  const std::vector<JsonField> losses = run["loss"].items();
  REQUIRE(losses.size() == 12);
  double last_ten = 0;
  for (std::size_t step = 2; step < 12; ++step) last_ten += losses[step].number() / 10;
  CHECK_CLOSE(run["final_loss"].number(), last_ten, 1e-14);
  CHECK(run["recorded_steps"].line() == "[1,2,5,10,12]");
  CHECK(run["gradient_norm"].items().at(4).items().size() == 10);
  const std::string csv = sim(command + "--csv").out;
  CHECK(std::count(csv.begin(), csv.end(), '\n') == 25);
  CHECK_CONTAINS(csv, fmt::format(",1,{},{},", losses[0].number(), run["first_update"].number()));
  CHECK_CONTAINS(sim(command + "--lr 1e30").out, "diverged: the loss was not finite at step 2");
}

TEST_CASE("with --config, the simulator says what it runs instead") {
  const Scratch scratch;
  const std::string config =
      scratch.write("config.json", R"({"model_type": "mixtral", "num_local_experts": 8,
      "num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24})");
  Outcome outcome =
      sim("measure --json --trials 1 --config " + config + " --html " + scratch.path("page"));
  CHECK_CONTAINS(outcome.out, "8 experts");
  CHECK_CONTAINS(scratch.read("page"), "8 experts");
  CHECK(outcome.json()["settings"]["activation"].text() == "swiglu");
  CHECK_CONTAINS(outcome.err, "8 experts");
}

TEST_CASE("vector's tolerance is well below the error of one missing alpha") {
  const Scratch scratch;
  Outcome outcome = sim("vector --arch encdec -N 6 -M 3 --json -o " + scratch.path("v"));
  CHECK(outcome.json()["missing_alpha_error"].number() >
        100 * outcome.json()["tolerance"].number());
  const std::string file = scratch.read("v");
  for (const char* name :
       {"\"encoder_input\"", "\"decoder_input\"", "\"output\"", "\"tolerance\"",
        "\"decoder.layers.2.encoder_attn.v_proj.bias\"", "\"encoder.layers.5.output\""}) {
    CHECK(file.find(name) != std::string::npos);
  }
  check_bad_input(sim("vector --arch encoder -N 1000000 -o " + scratch.path("v")), "the limit is");
  CHECK(scratch.read("v") == file);
}

TEST_CASE("a page's own command gives the same page, and so does report") {
  const Scratch scratch;
  scratch.write("mine.json", R"json({"name": "<b>it's $(mine)", "norm": "post", "alpha": 2})json");
  for (const std::string& command :
       {small_ladder + "--exact --base-layers 3 --lr 0.01 --seed 18446744073709551615",
        "train --arch encdec -N 2 -M 1 --steps 3 --encoder-pattern attn+ffn --encoder-beta 0.3" +
            small_shape}) {
    const Outcome outcome = shell(fmt::format(
        R"(cd {}; deepnorm-sim {} --compare mine.json --html first.html --json > saved.json
           deepnorm-sim report saved.json -o second.html
           sed -n '/<pre>/,/<\/pre>/p' first.html |
             sed "s/<.\?pre>//; s/&#39;/'/g; s/&#34;/\"/g; s/&#60;/</g; s/&#62;/>/g" | bash)",
        scratch.path(), command));
    INFO(outcome.err);
    CHECK_CONTAINS(scratch.read("first.html"), "&#60;b&#62;it&#39;s");
    CHECK(scratch.read("first.html").find("<b>") == std::string::npos);
    CHECK(scratch.read("second.html") == scratch.read("first.html"));
    CHECK(scratch.read("report.html") == scratch.read("first.html"));
  }
  check_bad_input(sim("report " + scratch.path("saved.json") + " -o " + scratch.path("saved.json")),
                  "overwritten");
  check_bad_input(sim("report " + scratch.path("mine.json") + " -o " + scratch.path("x")),
                  "no saved result");
}

TEST_CASE("no output overwrites a file that the run reads") {
  const Scratch scratch;
  const std::string scheme_text = R"({"norm": "post"})";
  const std::string config_text = R"({"model_type": "gpt2", "n_layer": 1, "n_embd": 8})";
  const std::string scheme = scratch.write("mine.json", scheme_text);
  const std::string config = scratch.write("config.json", config_text);
  for (const std::string& flags : {fmt::format("--scheme {0} --html {0}", scheme),
                                   fmt::format("--compare preln,{0} --svg {0}", scheme),
                                   fmt::format("--config {0} --html {0}", config),
                                   fmt::format("--config {} --html {}", scratch.path(), config)}) {
    check_bad_input(sim("measure --arch decoder -M 1 " + flags), "overwritten");
  }
  CHECK(scratch.read("mine.json") == scheme_text);
  CHECK(scratch.read("config.json") == config_text);
}

TEST_CASE("a result opens again when its scheme's name has grown past a file's limit") {
  const Scratch scratch;
  const auto named = [&](std::size_t length) {
    return scratch.write("mine.json",
                         fmt::format(R"({{"norm": "post", "name": "\t{:x<{}}"}})", "", length - 1));
  };
  const std::string measure = "measure --arch decoder -M 1 --json" + small_shape + "--scheme ";
  const std::string saved = scratch.write("saved.json", sim(measure + named(200)).out);
  CHECK(sim("report " + saved + " -o " + scratch.path("page.html")).code == 0);
  CHECK_CONTAINS(scratch.read("page.html"), "\\x09" + std::string(199, 'x'));
  check_bad_input(sim(measure + named(201)), "200 bytes");
}

}  // namespace
}  // namespace deepnorm::test
