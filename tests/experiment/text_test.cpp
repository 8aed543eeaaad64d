#include <algorithm>
#include <filesystem>
#include <random>

#include "deepnorm/training.hpp"
#include "experiment/training_run.hpp"
#include "support/catch.hpp"
#include "support/process.hpp"

namespace deepnorm {
namespace {

/// Each byte is the one before it plus 1 or 2, out of 64. So the byte frequencies lose ln 64, and
/// nothing can lose less than ln 2.
std::string random_walk(std::size_t length) {
  std::mt19937 random(1);
  std::string text(length, '\0');
  for (std::size_t i = 1; i < length; ++i)
    text[i] = static_cast<char>((text[i - 1] + 1 + random() % 2) % 64);
  return text;
}

TrainingSettings on_text(const Model& model, const std::string& path) {
  TrainingSettings settings(model);
  settings.text = path;
  settings.simulation.shape = {.width = 32, .ffn = 32};
  settings.learning_rate = 5e-3;
  return settings;
}

TEST_CASE("chance is the entropy of the file's bytes, and pairs give that of its steps") {
  const test::Scratch scratch;
  const TextFacts facts =
      task_of(on_text(Model::decoder_only(1), scratch.write("walk", random_walk(200'000))))
          ->text.value();
  CHECK_CLOSE(facts.frequency_loss, std::log(64), 0.005);
  CHECK_CLOSE(facts.pair_loss, std::log(2), 0.02);
  CHECK(facts.training_bytes == 180'000);
}

TEST_CASE("each architecture is scored on bytes that it is not shown") {
  const test::Scratch scratch;
  std::string counting(30'000, '\0');
  for (std::size_t i = 0; i < counting.size(); ++i) counting[i] = static_cast<char>(i % 256);
  const std::string path = scratch.write("counting", counting);
  const auto batch_of = [&](const Model& model) {
    return task_of(on_text(model, path))->batch(3, 1);
  };
  const Batch next = batch_of(Model::decoder_only(1));
  const Batch continued = batch_of(Model::encoder_decoder(1, 1));
  const Batch masked = batch_of(Model::encoder_only(1));
  int masks = 0;
  for (std::size_t i = 0; i < 64; ++i) {
    CHECK(next.answers[i] == (next.inputs[Side::decoder][i] + 1) % 256);
    CHECK(continued.answers[i] == (continued.inputs[Side::encoder][i] + 8) % 256);
    CHECK(continued.inputs[Side::decoder][i] == (i % 8 == 0 ? 256 : continued.answers[i - 1]));
    masks += masked.inputs[Side::encoder][i] == 256 && masked.answers[i] != Batch::unscored;
  }
  CHECK(std::count(masked.answers.begin(), masked.answers.end(), Batch::unscored) == 48);
  CHECK(masks > 8);
}

TEST_CASE("held-out text is never trained on") {
  const test::Scratch scratch;
  const auto task =
      task_of(on_text(Model::decoder_only(1),
                      scratch.write("f", std::string(27'000, 'a') + std::string(3'000, 'b'))));
  CHECK(task->held_out.back().answers == std::vector<int>(64, 'b'));
  for (int step = 0; step < 200; ++step)
    REQUIRE(task->batch(1, step).answers == std::vector<int>(64, 'a'));
}

TEST_CASE("a file whose end is unlike the rest never makes an untrained model look learned") {
  const test::Scratch scratch;
  for (const std::size_t length : {27'000, 480'000}) {
    TrainingSettings settings = on_text(
        Model::decoder_only(1), scratch.write("f", random_walk(length) + std::string(20'000, 'z')));
    settings.steps = 1;
    CHECK(train(settings).histories[0].diagnosis == Diagnosis::learning);
  }
  CHECK(diagnose(5.6, TrainingSettings(Model{}), yardstick_of(TextFacts{1, 1, "", 7.6, 6, 3})) ==
        Diagnosis::learning);
}

TEST_CASE("a short file is refused, and a huge one is sampled") {
  const test::Scratch scratch;
  const TrainingSettings settings =
      on_text(Model::decoder_only(1), scratch.write("f", std::string(19'999, 'a')));
  CHECK_REFUSED(train(settings), "at least 20000");
  std::filesystem::resize_file(settings.text.value(), 100'000'000'000);
  CHECK(task_of(settings)->text.value().training_bytes < 20'000'000);
  CHECK_REFUSED(train(on_text(Model::decoder_only(1), scratch.path("none"))), "cannot read");
}

TEST_CASE("a decoder narrows 64 bytes down to under 3, and never beats the entropy", "[slow]") {
  const test::Scratch scratch;
  TrainingSettings settings =
      on_text(Model::decoder_only(2), scratch.write("walk", random_walk(100'000)));
  const TrainingHistory run = train(settings).histories[0];
  CHECK(run.diagnosis == Diagnosis::learned);
  CHECK(run.final_loss() > 0.99 * std::log(2));
  CHECK(run.final_loss() < std::log(3));
  settings.learning_rate = 0.3;
  CHECK(train(settings).histories[0].diagnosis == Diagnosis::stalled);
}

TEST_CASE("random bytes are neither learned nor called a stall", "[slow]") {
  const test::Scratch scratch;
  std::mt19937 random(2);
  std::string noise(100'000, '\0');
  for (char& byte : noise) byte = static_cast<char>(random());
  CHECK(train(on_text(Model::decoder_only(1), scratch.write("noise", noise)))
            .histories[0]
            .diagnosis == Diagnosis::learning);
}

}  // namespace
}  // namespace deepnorm
