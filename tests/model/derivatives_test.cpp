#include <numeric>
#include <random>

#include "backend/reference/reference.hpp"
#include "backend/transfer.hpp"
#include "model/gradient.hpp"
#include "support/catch.hpp"
#include "support/simulation.hpp"
#include "theory/names.hpp"

namespace deepnorm::test {
namespace {

/// Every kind of branch, alone and in parallel.
Model hybrid_model() {
  Model model = Model::encoder_decoder(1, 3);
  model.stacks[Side::encoder]->pattern = parse_pattern("ffn,attn,conv");
  model.stacks[Side::decoder]->pattern = parse_pattern("attn+ffn,cross/cross+attn+ffn");
  return model;
}

std::vector<Network> varied_networks() {
  std::vector<Network> networks;
  const auto add = [&](const char* scheme, Activation activation, Norm norm, Index length) {
    const Model model = hybrid_model();
    networks.emplace_back(model, derive(model, {.scheme = scheme_named(scheme)}),
                          Dimensions{{6, 7, 3, activation, norm}, 2, length});
  };
  // Four tokens use the Gram matrix under SGD, and ten form the gradient.
  add("deepnorm", Activation::gelu, Norm::layernorm, 2);
  add("deepnorm", Activation::swiglu, Norm::rmsnorm, 5);
  add("completep", Activation::relu, Norm::rmsnorm, 2);
  add("subln", Activation::swiglu, Norm::layernorm, 5);
  return networks;
}

/// Moves the biases and gains off 0 and 1, where mistakes could hide.
void draw_unevenly(Rig& rig, Backend& backend) {
  rig.draw(1);
  std::mt19937_64 random(2);
  rig.for_each_tensor([&](const Frame& frame, int unit, Part part) {
    const Matrix tensor = part_of(frame.parameters(unit), part);
    std::vector<double> values = values_of(backend, tensor);
    for (double& value : values) value += static_cast<double>(random() % 1000) / 2500 - 0.2;
    backend.upload(tensor, values.data());
  });
}

TEST_CASE("each tensor's gradient matches a finite difference") {
  const auto backend = make_reference_backend(Precision::float64);
  for (const Network& network : varied_networks()) {
    Rig rig(*backend, network, {});
    draw_unevenly(rig, *backend);
    rig.run();
    std::vector<std::vector<double>> gradients;
    rig.for_each_tensor([&](const Frame& frame, int unit, Part part) {
      gradients.push_back(rig.gradient(frame, unit, part));
    });
    std::mt19937_64 random(3);
    auto gradient = gradients.begin();
    rig.for_each_tensor([&](const Frame& frame, int unit, Part part) {
      const Matrix tensor = part_of(frame.parameters(unit), part);
      const std::vector<double> before = values_of(*backend, tensor);
      std::vector<double> direction(before.size());
      for (double& value : direction) value = static_cast<double>(random() % 1000) / 500 - 1;
      const auto loss_at = [&](double distance) {
        std::vector<double> moved = before;
        for (std::size_t i = 0; i < moved.size(); ++i) moved[i] += distance * direction[i];
        backend->upload(tensor, moved.data());
        return rig.loss();
      };
      constexpr double step = 1e-6;
      const double difference = (loss_at(step) - loss_at(-step)) / (2 * step);
      backend->upload(tensor, before.data());
      CAPTURE(network.tensor_name(frame.block, frame.unit(unit), part));
      CHECK(std::abs(difference - std::inner_product(direction.begin(), direction.end(),
                                                     (gradient++)->begin(), 0.0)) < 1e-7);
    });
  }
}

TEST_CASE("the tangent matches a small real step, for every optimizer") {
  const auto backend = make_reference_backend(Precision::float64);
  for (const Network& network : varied_networks()) {
    for (const Optimizer optimizer : every<Optimizer>()) {
      for (const Trained trained : every<Trained>()) {
        CAPTURE(name_of(optimizer), name_of(trained));
        const auto change = [&](std::optional<double> learning_rate) {
          Rig rig(*backend, network, {optimizer, trained, learning_rate},
                  learning_rate ? Tape::slots : Tape::everything);
          draw_unevenly(rig, *backend);
          rig.run();
          std::vector<double> values = values_of(*backend, rig.probe().change());
          for (double& value : values) value /= learning_rate.value_or(1);
          return values;
        };
        CHECK(relative_error(change(1e-9), change({})) < 1e-4);
      }
    }
  }
}

TEST_CASE("the muP form gives the same output and takes the same step") {
  const auto backend = make_reference_backend(Precision::float64);
  const Model model = Model::encoder_decoder(5, 3);
  const Constants usual = derive(model, {.base = Model::encoder_decoder(2, 2)});
  Constants mup;
  for (const Side side : both_sides) mup.stacks[side] = mup_form(model.stack(side), usual[side]);
  CHECK(mup.decoder().alpha == 1);
  for (const Optimizer optimizer : every<Optimizer>()) {
    CAPTURE(name_of(optimizer));
    const auto run = [&](const Constants& constants) {
      const Network network(model, constants, {{.width = 8, .ffn = 12}, 2, 3});
      Rig rig(*backend, network, {optimizer, Trained::all, 1e-3});
      rig.draw(4);
      rig.run();
      return std::pair(values_of(*backend, rig.probe().passes().values().output()),
                       values_of(*backend, rig.probe().change()));
    };
    const auto first = run(usual);
    const auto second = run(mup);
    CHECK(relative_error(second.first, first.first) < 1e-12);
    CHECK(relative_error(second.second, first.second) < 1e-8);
  }
}

TEST_CASE("a module that a layer has twice gets two names") {
  Model model = Model::encoder_only(2);
  model.stacks[Side::encoder]->pattern = parse_pattern("ffn,attn,ffn");
  const Network network(model, derive(model), {});
  const auto first_name = [&](Index number) {
    const Block block = network.block(number);
    return network.tensor_name(block, block.graph->units.front(), Part::weight);
  };
  CHECK(first_name(2) == "encoder.layers.0.ffn.fc1_2.weight");
  CHECK(first_name(3) == "encoder.layers.1.ffn.fc1.weight");
}

}  // namespace
}  // namespace deepnorm::test
