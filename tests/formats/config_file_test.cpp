#include "formats/config_file.hpp"

#include <fmt/format.h>

#include "support/catch.hpp"
#include "support/process.hpp"
#include "support/weights.hpp"

namespace deepnorm::test {
namespace {

std::string times(std::string_view piece, std::size_t count) {
  std::string text;
  while (count-- > 0) text += piece;
  return text;
}

TEST_CASE("YAML's scalars, aliases and merge keys read as in PyYAML") {
  const JsonField yaml = parse_yaml(
      "a: &a {x: 1, y: on}\nb: &b {x: 2, z: 'no'}\nc: {w: ~, <<: [*a, *b], y: 0.5}\n1: *b", "f");
  CHECK(yaml["a"].line() == R"({"x":1,"y":true})");
  CHECK(yaml["c"].line() == R"({"w":null,"x":1,"y":0.5,"z":"no"})");
  CHECK(yaml["1"]["x"].number() == 2);
  CHECK(yaml.repeated_keys().empty());
  CHECK_REFUSED(parse_yaml("a: 1\n b: 2", "f"), "not valid YAML at line 2");
  CHECK_REFUSED(parse_yaml("a: 1\n---\na: 2", "f"), "several YAML documents");
  CHECK_REFUSED(parse_yaml("{a: 1},", "f"), "not valid YAML");
  CHECK_REFUSED(parse_yaml("# nothing", "f"), "holds no settings");
}

TEST_CASE("YAML's numbers read as in PyYAML") {
  // The values are PyYAML 6.0.3's, except that a text such as 1e-5 is also a number here.
  CHECK(parse_yaml("[1_000, 012, -0_17, 0x1F, 0b101, 1:30, +7, 0, 1_0.5, .5, 1.e+3, 012.5, 1e-5, "
                   "!!int '012']",
                   "f")
            .line() == "[1000,10,-15,31,5,90,7,0,10.5,0.5,1000,12.5,1e-05,10]");
  CHECK(parse_yaml("['012', _1, 0o12, 1:60, 0x, 1.2.3, y, n]", "f").line() ==
        R"(["012","_1","0o12","1:60","0x","1.2.3","y","n"])");
}

TEST_CASE("a quote that is never closed is refused, with its line") {
  for (const std::string ending : {"", "\n", "\n\n", "\n# end\n", "\\\n"}) {
    for (const std::string start : {"b: \"my run", "b: 'my run", "b:\n  - 'it''s", "b: [x, \"y]"}) {
      const bool is_lower = start.find('\n') != std::string::npos;
      CHECK_REFUSED(parse_yaml(fmt::format("a: 1\n{}\nc: 2{}", start, ending), "f"),
                    fmt::format("at line {}: a quote is never closed", is_lower ? 3 : 2));
    }
  }
  CHECK(parse_yaml("a: it's\nb: \"two\n  lines\"\nc: |\n  \"x\n", "f")["b"].text() == "two lines");
}

TEST_CASE("dots in TOML's strings and comments are no levels") {
  const std::string paths = times(R"("./data/a.train.bin", './b\', )", 500);
  CHECK(parse_toml("a = [" + paths + "] # " + times(". ", 500), "f")["a"].items().size() == 1000);
  // No kind of string hides the key that follows it.
  for (const char* text : {R"("\"")", R"('\')", R"("""a"b"""")", "'''a'''''", "''", "1 # it's"})
    CHECK_REFUSED(parse_toml(fmt::format("a = {}\n{}b = 1", text, times("b.", 70'000)), "f"),
                  "nested");
}

TEST_CASE("each format has limits of its own") {
  const Scratch scratch;
  const auto read = [&](const char* name, const std::string& text) {
    return read_config_file(scratch.write(name, text));
  };
  const std::string labels = times(R"("a label, of some length, as ImageNet has", )", 44'000);
  CHECK(read("a.json", '[' + labels + ']').items().size() == 44'000);
  CHECK_REFUSED(read("a.json", '[' + times("0,", 150'000) + ']'), "150000 commas");
  CHECK(read("a.yaml", "a: 1\n" + times("# 456789\n", 55'000))["a"].number() == 1);
  CHECK_REFUSED(read("a.yaml", times("# 456789\n", 56'000)), "500 kB for a config in YAML");
  CHECK_REFUSED(read("a.yaml", "a: [" + times("0,", 50'000) + ']'), "50000 commas");
  CHECK_REFUSED(read("a.toml", times("# 456789\n", 17'000)), "150 kB for a config in TOML");
}

TEST_CASE("aliases do not get round the limits") {
  std::string wide = "k0: &k0 {a: 1}\n";
  std::string merged = wide;
  std::string deep = wide;
  for (int level = 1; level < 80; ++level) {
    if (level < 40) wide += fmt::format("k{0}: &k{0} [*k{1}, *k{1}]\n", level, level - 1);
    merged += fmt::format("k{0}: &k{0} {{<<: [*k{1}, *k{1}]}}\n", level, level - 1);
    deep += fmt::format("k{0}: &k{0} [*k{1}]\n", level, level - 1);
  }
  CHECK_REFUSED(parse_yaml(wide, "f"), "once its aliases are written out");
  CHECK_REFUSED(parse_yaml(merged, "f"), "once its aliases are written out");
  CHECK_REFUSED(parse_yaml(deep, "f"), "more than 64 levels");
  CHECK_REFUSED(parse_yaml("a: &a [*a]", "f"), "holds itself");
}

TEST_CASE("YAML and TOML may be nested as deep as JSON, and no deeper") {
  CHECK(parse_yaml(times("[", 64) + times("]", 64), "f").is_array());
  CHECK(parse_toml(times("a.", 63) + "a = 1", "f").is_object());
  for (const std::size_t levels : {65U, 24'000U}) {
    CHECK_REFUSED(parse_yaml(times("[", levels) + times("]", levels), "f"), "nested");
    CHECK_REFUSED(parse_yaml(times("- ", levels) + "1", "f"), "nested");
    CHECK_REFUSED(parse_toml(times("a.", levels - 1) + "a = 1", "f"), "nested");
    CHECK_REFUSED(parse_toml('[' + times("',' . ", levels) + "a]", "f"), "nested");
    CHECK_REFUSED(parse_toml("a = " + times("[", levels) + times("]", levels), "f"), "nested");
  }
  CHECK(parse_toml("a = [" + times("0.5, ", 1000) + ']', "f")["a"].items().size() == 1000);
  CHECK_REFUSED(parse_toml("a = 1\na = 2", "f"), "not valid TOML at line 2");
}

TEST_CASE("a config file is found in its folder, and refused with the cause") {
  const Scratch scratch;
  const std::string file = scratch.write("config.toml", "a = 1");
  CHECK(read_config_file(config_in(scratch.path()))["a"].number() == 1);
  CHECK_REFUSED(read_config_file(file + ".yaml"), "No such file");
  CHECK_REFUSED(read_config_file(scratch.write("e.yaml", "\n")), "is empty");
  CHECK_REFUSED(read_config_file(scratch.write("cut", "{\"a\": 1")), "cut short");
  CHECK_REFUSED(read_config_file(scratch.write("big.yaml", times("# 45678\n", 1'300'000))),
                "over the limit");
}

TEST_CASE("mutated YAML is read or refused, and nothing else", "[fuzz]") {
  const std::string seed =
      "a: &a {x: 1, y: [on, 'b']}\nc:\n  <<: *a\n  d: |\n    text\n  e:\n  - 1\n";
  std::mt19937_64 random(11);
  int refused = 0;
  for (int run = 0, runs = fuzz_runs(300); run < runs; ++run) {
    try {
      parse_yaml(mutated(seed, seed.size(), random), "f");
    } catch (const InputError& error) {
      ++refused;
      REQUIRE(std::string_view(error.what()).find_first_of("\n\x1b") == std::string_view::npos);
    }
  }
  CHECK(refused > 0);
}

}  // namespace
}  // namespace deepnorm::test
