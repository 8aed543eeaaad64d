#include "deepnorm/training.hpp"

#include <algorithm>
#include <numeric>
#include <thread>

#include "backend/backend.hpp"
#include "backend/denormals.hpp"
#include "backend/reference/reference.hpp"
#include "backend/simd/simd.hpp"
#include "experiment/simulation.hpp"
#include "experiment/trainer.hpp"
#include "experiment/training_run.hpp"
#include "formats/depths.hpp"
#include "model/optimizer.hpp"
#include "support/catch.hpp"
#include "support/simulation.hpp"
#include "theory/optimizers.hpp"

namespace deepnorm {
namespace {

void no_pause(Index /*begin*/, Index /*end*/) {}

Batch reversal_batch(Arch arch, std::int64_t step) {
  const Model model = arch == Arch::encdec ? Model::encoder_decoder(1, 1) : Model::decoder_only(1);
  Simulation simulation{model};
  simulation.batch = 1;
  simulation.sequence_length = 3;
  return reversal_task(simulation)->batch(6, step);
}

/// A tiny trainer in float64, with each tensor and its learning-rate multiplier.
struct TinyTrainer {
  TinyTrainer(const Model& model, const Recipe& recipe, Optimizer optimizer)
      : arch(model.arch()),
        network(model, derive(model, recipe),
                {{4, 3, 2, Activation::gelu}, 1, arch == Arch::decoder ? 6 : 3}),
        memory(backend->allocate(buffer)),
        arena(memory.get(), buffer, 1),
        trainer(arena, network, optimizer, Trained::all, task_symbols, {}) {
    REQUIRE(arena.size() <= buffer);
    trainer.initialize(*backend, {.key = 5}, no_pause);
    for (Index number = 0; number < network.blocks(); ++number) {
      const Block block = network.block(number);
      for (int module = 0; module < std::ssize(block.graph().modules); ++module) {
        for (const Part part : {Part::weight, Part::bias}) {
          const Group group = block.graph().modules[module].group[part];
          tensors.emplace_back(
              part_of(trainer.weights().get(*backend, block, module), part),
              block.layer < 0 ? 1 : block.constants->lr_multiplier[optimizer][group]);
        }
      }
    }
    for (const Matrix& table : trainer.tables()) tensors.emplace_back(table, 1);
  }

  [[nodiscard]] Batch batch(std::int64_t step) const { return reversal_batch(arch, step); }
  std::vector<double> output(const Batch& of) {
    return values_of(*backend, trainer.evaluate(
                                   *backend, {of}, [](const Frame&, Index) {}, no_pause));
  }
  double loss(std::int64_t step) {
    output(batch(step));
    return trainer.score(*backend, {batch(step)}).front();
  }

  std::vector<double> numerical_gradient(const Matrix& tensor, std::int64_t step) {
    std::vector<double> values = values_of(*backend, tensor);
    std::vector<double> gradient;
    for (double& value : values) {
      const double before = value;
      const auto loss_at = [&](double distance) {
        value = before + distance;
        backend->upload(tensor, values.data());
        return loss(step);
      };
      const double slope = (loss_at(1e-5) - loss_at(-1e-5)) / 2e-5;
      // Adam would magnify the rounding in a gradient that is really 0, such as a key bias's.
      gradient.push_back(std::abs(slope) < 1e-10 ? 0 : slope);
      value = before;
    }
    backend->upload(tensor, values.data());
    return gradient;
  }

  static constexpr Index buffer = 20'000;
  Arch arch;
  std::unique_ptr<Backend> backend = make_reference_backend(Precision::float64);
  Network network;
  Memory memory;
  Arena arena;
  Trainer trainer;
  std::vector<std::pair<Matrix, double>> tensors;
};

double length_of(const std::vector<double>& v) {
  return std::sqrt(std::inner_product(v.begin(), v.end(), v.begin(), 0.0));
}

/// The optimizers as their papers state them, on plain numbers.
struct TextbookOptimizer {
  std::vector<double> m;
  std::vector<double> v;

  /// Nesterov momentum, then Newton-Schulz on the matrix itself.
  std::vector<double> muon(std::vector<double> weights, std::vector<double> x, std::size_t rows,
                           double rate) {
    const std::size_t columns = x.size() / rows;
    m.resize(x.size());
    for (std::size_t i = 0; i < x.size(); ++i) x[i] += 0.95 * (m[i] = 0.95 * m[i] + x[i]);
    const double length = length_of(x);
    for (double& value : x) value /= length;
    const auto gram_times = [&](const std::vector<double>& y) {
      std::vector<double> product(y.size());
      for (std::size_t i = 0; i < y.size(); ++i) {
        for (std::size_t k = 0; k < rows; ++k) {
          const double* row = &x[i / columns * columns];
          product[i] += std::inner_product(row, row + columns, &x[k * columns], 0.0) *
                        y[k * columns + i % columns];
        }
      }
      return product;
    };
    for (int step = 0; step < 5; ++step) {
      const std::vector<double> once = gram_times(x);
      const std::vector<double> twice = gram_times(once);
      for (std::size_t i = 0; i < x.size(); ++i)
        x[i] = 3.4445 * x[i] - 4.7750 * once[i] + 2.0315 * twice[i];
    }
    for (std::size_t i = 0; i < x.size(); ++i)
      weights[i] -= rate * 0.2 * std::sqrt(std::max(rows, columns)) * x[i];
    return weights;
  }

  std::vector<double> stepped(Optimizer kind, std::vector<double> weights, std::vector<double> g,
                              double t, double rate) {
    m.resize(g.size());
    v.resize(g.size());
    for (std::size_t i = 0; i < g.size() && kind != Optimizer::sgd; ++i) {
      m[i] = 0.9 * m[i] + 0.1 * g[i];
      v[i] = 0.98 * v[i] + 0.02 * g[i] * g[i];
      g[i] = m[i] / (1 - std::pow(0.9, t)) / (std::sqrt(v[i] / (1 - std::pow(0.98, t))) + 1e-8);
    }
    if (kind == Optimizer::lamb && length_of(weights) > 0 && length_of(g) > 0) {
      rate *= length_of(weights) / length_of(g);
    }
    for (std::size_t i = 0; i < g.size(); ++i) weights[i] -= rate * g[i];
    return weights;
  }
};

TEST_CASE("Adam's first step from a base moves each tensor by its multiplier") {
  // Twice the base's width, and four times its depth.
  const Simulation s{.model = Model::decoder_only(4),
                     .shape = {4, 8, 2, Activation::gelu},
                     .batch = 1,
                     .sequence_length = 6,
                     .trained = Trained::all};
  const Network network = network_of(
      s, s.model, {.scheme = scheme_named("own"), .base = Model::decoder_only(1), .base_width = 2});
  for (const bool has_rate_for_each : {false, true}) {
    const std::unique_ptr<Backend> backend = make_reference_backend(Precision::float64);
    const Memory memory = backend->allocate(TinyTrainer::buffer);
    Arena arena(memory.get(), TinyTrainer::buffer, 1);
    Trainer trainer(arena, network, Optimizer::adam, Trained::all, task_symbols,
                    {.has_rate_for_each = has_rate_for_each});
    REQUIRE(arena.size() <= TinyTrainer::buffer);
    trainer.initialize(*backend, {.key = 5}, no_pause);
    // The feed-forward sublayer's modules are its norm, up and down.
    const auto ffn = [&](int module) {
      return trainer.weights().get(*backend, network.block(1), module);
    };
    const std::vector<std::pair<Matrix, double>> expected{
        {trainer.tables()[0], 0.5}, {trainer.tables()[1], 1}, {ffn(0).weight, 1},
        {ffn(1).weight, 0.5},       {ffn(1).bias, 1},         {ffn(2).weight, 0.125},
        {ffn(2).bias, 0.25}};
    std::vector<std::vector<double>> before(expected.size());
    for (std::size_t i = 0; i < before.size(); ++i)
      before[i] = values_of(*backend, expected[i].first);
    const std::vector<Batch> batches{reversal_batch(Arch::decoder, 1)};
    trainer.evaluate(
        *backend, batches, [](const Frame&, Index) {}, no_pause);
    trainer.score(*backend, batches);
    trainer.descend(
        *backend, 1, {0.01}, [](const Block&) { return Matrix{}; }, no_pause);
    for (std::size_t i = 0; i < before.size(); ++i) {
      double most = 0;
      auto old = before[i].begin();
      for (const double value : values_of(*backend, expected[i].first))
        most = std::max(most, std::abs(value - *old++));
      CAPTURE(has_rate_for_each, i);
      CHECK_CLOSE(most, 0.01 * expected[i].second, 1e-4);
    }
  }
}

TEST_CASE("several steps match textbook optimizers on numerical gradients", "[slow]") {
  constexpr double rate = 0.01;
  const Model model = Model::encoder_decoder(1, 1);
  const Recipe recipe{.base = Model::encoder_decoder(2, 3)};
  for (const Optimizer optimizer : every<Optimizer>()) {
    CAPTURE(name_of(optimizer));
    TinyTrainer real(model, recipe, optimizer);
    TinyTrainer twin(model, recipe, optimizer);
    std::vector<TextbookOptimizer> states(twin.tensors.size());
    for (std::int64_t step = 1; step <= 4; ++step) {
      real.loss(step);
      real.trainer.descend(
          *real.backend, step, {rate}, [](const Block&) { return Matrix{}; }, no_pause);
      std::vector<std::vector<double>> next;
      for (const auto& [tensor, multiplier] : twin.tensors) {
        if (optimizer == Optimizer::muon && tensor.rows > 1 &&
            next.size() + twin.trainer.tables().size() < twin.tensors.size()) {
          next.push_back(states[next.size()].muon(values_of(*twin.backend, tensor),
                                                  twin.numerical_gradient(tensor, step),
                                                  tensor.rows, rate * multiplier));
          continue;
        }
        next.push_back(states[next.size()].stepped(optimizer, values_of(*twin.backend, tensor),
                                                   twin.numerical_gradient(tensor, step),
                                                   static_cast<double>(step), rate * multiplier));
      }
      for (std::size_t i = 0; i < next.size(); ++i) {
        twin.backend->upload(twin.tensors[i].first, next[i].data());
        std::vector<double> error = values_of(*real.backend, real.tensors[i].first);
        for (std::size_t j = 0; j < error.size(); ++j) error[j] -= next[i][j];
        CHECK(length_of(error) < rate / 1000);
      }
    }
  }
}

TEST_CASE("the task is to reverse, and a decoder is fed the answers so far") {
  const Batch both = reversal_batch(Arch::encdec, 1);
  const std::vector<int>& s = both.inputs[Side::encoder];
  CHECK(both.answers == std::vector{s[2], s[1], s[0]});
  CHECK(both.inputs[Side::decoder] == std::vector{16, s[2], s[1]});
  const Batch single = reversal_batch(Arch::decoder, 1);
  CHECK(single.inputs[Side::decoder] == std::vector{s[0], s[1], s[2], 16, s[2], s[1]});
  CHECK(single.answers == std::vector{-1, -1, -1, s[2], s[1], s[0]});
  CHECK(reversal_batch(Arch::encdec, 2).answers != both.answers);
}

TEST_CASE("the decoder cannot see the answers ahead") {
  for (const Model& model : {Model::decoder_only(2), Model::encoder_decoder(2, 2)}) {
    TinyTrainer tiny(model, {}, Optimizer::sgd);
    Batch batch = tiny.batch(1);
    const std::vector<double> before = tiny.output(batch);
    std::vector<int>& fed = batch.inputs[Side::decoder];
    fed.back() = (fed.back() + 1) % int{task_symbols};
    const std::vector<double> after = tiny.output(batch);
    for (std::size_t i = 0; i < after.size(); ++i) {
      CHECK((after[i] == before[i]) == (i % fed.size() + 1 < fed.size()));
    }
  }
}

TEST_CASE("a loss that is not finite ends that scheme's run, and the others go on") {
  TrainingSettings settings(Model::encoder_only(6));
  const Scheme exploding{.name = "x", .norm_sites = {.input = true}, .alpha = {.coefficient = 1e4}};
  settings.simulation.recipes = {{.scheme = exploding}, {}};
  settings.steps = 2;
  const TrainingResult result = train(settings);
  CHECK(result.histories[0].diagnosis == Diagnosis::diverged);
  CHECK(result.histories[0].diverged_at == 1);
  CHECK(result.histories[1].losses.size() == 2);
}

TEST_CASE("warm-up scales the first step") {
  TrainingSettings settings(Model::encoder_only(1));
  settings.steps = 1;
  settings.warmup = 4;
  const double warmed = train(settings).histories[0].first_update();
  settings.warmup = 0;
  settings.learning_rate /= 4;
  CHECK(train(settings).histories[0].first_update() == warmed);
}

TEST_CASE("no cut of the batch, and no length of the pipeline, changes a bit") {
  const auto train_with = [](Index length, const TrainerLayout& layout) {
    // Enough blocks for three threads to reuse their memory, and an odd number of sequences.
    const Simulation s{.model = Model::encoder_decoder(20, 20),
                       .shape = {8, 12, 2, Activation::gelu},
                       .batch = 7,
                       .sequence_length = length,
                       .trained = Trained::all};
    const Network network = network_of(s, s.model, {});
    ThreadPool pool(layout.threads - 1);
    const FlushDenormals flush;
    const std::unique_ptr<Backend> backend = simd_targets().front().make(pool);
    constexpr Index buffer = 4'000'000;
    const Memory memory = backend->allocate(buffer);
    Arena arena(memory.get(), buffer, 1);
    Trainer trainer(arena, network, Optimizer::adam, Trained::all, task_symbols, layout);
    REQUIRE(arena.size() <= buffer);
    std::vector<std::jthread> helpers(layout.threads - 1);
    for (std::jthread& helper : helpers) helper = std::jthread([&] { pool.help(); });
    Batch batch;
    for (int token = 0; token < 7 * length; ++token) batch.answers.push_back(token * token % 11);
    batch.inputs.values.fill(batch.answers);
    const auto output = [&] {
      return values_of(*backend, trainer.evaluate(
                                     *backend, {batch}, [](const Frame&, Index) {}, no_pause));
    };
    trainer.initialize(*backend, {.key = 5}, no_pause);
    output();
    trainer.score(*backend, {batch});
    trainer.descend(
        *backend, 2, {0.01}, [](const Block&) { return Matrix{}; }, no_pause);
    std::vector<double> values = output();
    pool.close();
    return values;
  };
  for (const Index length : {8, 20}) {
    const std::vector<double> plain = train_with(length, {});
    for (const TrainerLayout& layout : {TrainerLayout{Tape::values, 3},
                                        {Tape::recent, 1, 2},
                                        {Tape::recent, 4, 2},
                                        {Tape::recent, 3, 3},
                                        {Tape::recent, 4, 7}}) {
      CAPTURE(length, layout.slices, layout.threads);
      const bool is_same = train_with(length, layout) == plain;
      CHECK(is_same);
    }
  }
}

TEST_CASE("threads and memory change no bit of training", "[slow]") {
  TrainingSettings settings(Model::encoder_decoder(20, 20));
  settings.steps = 3;
  // The weights and moments take 22 MB, and the tape would take 10 more.
  const TrainingHistory plain = train(settings, {.threads = 1}).histories[0];
  for (const Execution& execution :
       {Execution{.threads = 2}, Execution{.threads = 2, .max_memory = 45e6}}) {
    const TrainingHistory other = train(settings, execution).histories[0];
    CHECK(other.losses == plain.losses);
    CHECK(other.snapshots.back().gradient_norms == plain.snapshots.back().gradient_norms);
    CHECK(other.snapshots.back().norm_inputs == plain.snapshots.back().norm_inputs);
  }
}

TEST_CASE("a shallow Post-LN stack learns in every architecture, so the task is fair", "[slow]") {
  for (const Model& model :
       {Model::encoder_decoder(2, 2), Model::encoder_only(2), Model::decoder_only(2)}) {
    TrainingSettings settings(model);
    settings.simulation.recipes = {{.scheme = scheme_named("postln")}};
    CAPTURE(title_of(model));
    CHECK(train(settings).histories[0].diagnosis == Diagnosis::learned);
  }
}

TEST_CASE("at 18 + 18 layers, Post-LN stalls and DeepNorm learns", "[slow]") {
  TrainingSettings settings(Model::encoder_decoder(18, 18));
  settings.simulation.recipes = {{.scheme = scheme_named("postln")}, {}};
  const TrainingResult result = train(settings);
  const TrainingHistory& postln = result.histories[0];
  const TrainingHistory& deepnorm = result.histories[1];
  CHECK(postln.diagnosis == Diagnosis::stalled);
  CHECK(deepnorm.diagnosis == Diagnosis::learned);
  CHECK(postln.first_update() > 4 * deepnorm.first_update());
  const std::vector<double>& gradients = postln.snapshots.back().gradient_norms;
  // The encoder's gradients do not vanish: the top cross-attentions reach it directly.
  const auto lowest_of_decoder =
      std::find_if(postln.stations.begin(), postln.stations.end(),
                   [](const Station& s) { return s.side == Side::decoder; });
  CHECK(gradients.at(lowest_of_decoder - postln.stations.begin()) < gradients.back() / 1000);
  // At first a branch adds little, so the norm's input is α times a stream of size 1.
  CHECK_CLOSE(deepnorm.snapshots.front().norm_inputs.back(), std::pow(54, 0.25), 0.02);
}

}  // namespace
}  // namespace deepnorm
