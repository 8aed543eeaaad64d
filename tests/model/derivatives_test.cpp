#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <numeric>
#include <random>
#include <set>

#include "backend/backend.hpp"
#include "backend/reference/reference.hpp"
#include "experiment/statistics.hpp"
#include "model/optimizer.hpp"
#include "support/catch.hpp"
#include "support/simulation.hpp"
#include "theory/optimizers.hpp"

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
  // Today's block. Two tokens also give Muon gradients of low rank.
  const auto add_block = [&](const char* scheme, QkNorm qk_norm, Norm norm, Biases biases,
                             Index batch) {
    const Shape shape{6, 7, 4, Activation::swiglu, norm, 2, 4, Positions::rotary, qk_norm, biases};
    networks.emplace_back(hybrid_model(), derive(hybrid_model(), {scheme_named(scheme)}),
                          Dimensions{shape, batch, 2});
  };
  add_block("keel", QkNorm::head, Norm::layernorm, Biases::all, 1);
  add_block("lns", QkNorm::whole, Norm::rmsnorm, Biases::none, 4);
  // Every norm site and multiplier, in runs that end inside a layer.
  const Scheme mixed{
      .name = "mixed",
      .norm_sites = {.input = true, .output = true},
      .alpha = {1.5},
      .branch = {0.7},
      .input = {0.8},
      .lower_runs = {{1, 0, {.input = true, .sum = true}, Rule{}}, {0, 0.5, {.output = true}}}};
  networks.emplace_back(hybrid_model(), derive(hybrid_model(), {mixed}),
                        Dimensions{{6, 7, 3, Activation::gelu}, 2, 2});
  return networks;
}

/// Twelve random operations on random earlier values, so that any value can fan out into any
/// operation, also twice into one. Whatever nothing reads is added to the result.
BlockKind random_block(std::mt19937_64& random, Side side, const Run& run, const Dimensions& d) {
  BlockKind block{side, {Branch::feed_forward}, run, Graph(d.shape.width)};
  Graph& graph = block.graph;
  std::vector<ValueId> made{graph.normalize(input_value, true, 0.1), input_value};
  if (side == Side::decoder) made.push_back(memory_value);
  std::set<ValueId> unread(made.begin(), made.end());
  const auto pick = [&] {
    const ValueId id = random() % 2 == 0 ? made.back() : made[random() % made.size()];
    unread.erase(id);
    return id;
  };
  const auto linear = [&](ValueId x) {
    return graph.linear({"w", Role::up, d.shape.width, true}, x);
  };
  const std::vector<std::function<ValueId(ValueId)>> operations{
      linear,
      [&](ValueId x) {
        return graph.add({0.9}, x, {-0.6, 0.5}, pick());
      },
      [&](ValueId x) { return graph.add({1.2}, x, {0.5}, linear(pick())); },
      [&](ValueId x) { return graph.scale({0.7}, x); },
      [&](ValueId x) { return graph.normalize(x, random() % 2 == 0, 0.1); },
      [&](ValueId x) { return graph.affine({.name = "n", .has_bias = true}, x); },
      [&](ValueId x) { return graph.activation(static_cast<Nonlinearity>(random() % 3), x); },
      [&](ValueId x) { return graph.activation(Nonlinearity::relu, linear(x)); },
      [&](ValueId x) {
        return graph.rotate(x, {2, d.sequence_length, 0.5});
      },
      [&](ValueId x) {
        return graph.affine({.name = "h", .has_bias = true, .heads = 2},
                            graph.normalize(x, false, 0.1, 2));
      },
      [&](ValueId x) { return graph.gate(x, pick()); },
      [&](ValueId x) {
        const ValueId key = pick();
        return graph.attention(x, key, pick(), {0, 2, d.sequence_length, side == Side::decoder});
      }};
  for (int i = 0; i < 12; ++i) {
    const ValueId x = pick();
    made.push_back(operations[random() % operations.size()](x));
    unread.insert(made.back());
  }
  ValueId result = linear(input_value);
  for (const ValueId id : unread) result = graph.add({}, id, {}, result);
  graph.finish(graph.normalize(result, false, 0.1));
  return block;
}

std::vector<Network> with_random_graphs(std::vector<Network> networks, int count) {
  std::mt19937_64 random(7);
  Model model = Model::encoder_decoder(2, 2);
  model.stacks[Side::encoder]->pattern = parse_pattern("ffn");
  model.stacks[Side::decoder]->pattern = parse_pattern("cross");
  for (int i = 0; i < count; ++i) {
    networks.emplace_back(model, derive(model), Dimensions{{4, 4, 2}, 1, 3},
                          [&](Side side, const Sublayer&, const Run& run, double,
                              const Dimensions& d) { return random_block(random, side, run, d); });
  }
  return networks;
}

/// Moves the biases and gains off 0 and 1, where mistakes could hide.
void draw_unevenly(Rig& rig, Backend& backend) {
  rig.draw(1);
  std::mt19937_64 random(2);
  rig.for_each_tensor([&](const Frame& frame, int module, Part part) {
    const Matrix tensor = part_of(frame.parameters(module), part);
    std::vector<double> values = values_of(backend, tensor);
    for (double& value : values) value += static_cast<double>(random() % 1000) / 2500 - 0.2;
    backend.upload(tensor, values.data());
  });
}

TEST_CASE("each tensor's gradient matches a finite difference, in random graphs too") {
  const auto backend = make_reference_backend(Precision::float64);
  for (const Network& network : with_random_graphs(varied_networks(), 40)) {
    Rig rig(*backend, network, {});
    draw_unevenly(rig, *backend);
    rig.run();
    std::vector<std::vector<double>> gradients;
    rig.for_each_tensor([&](const Frame& frame, int module, Part part) {
      gradients.push_back(rig.gradient(frame, module, part));
    });
    std::mt19937_64 random(3);
    auto gradient = gradients.begin();
    rig.for_each_tensor([&](const Frame& frame, int module, Part part) {
      const Matrix tensor = part_of(frame.parameters(module), part);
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
      CAPTURE(network.tensor_name(frame.block, frame.module(module), part));
      CHECK(std::abs(difference - std::inner_product(direction.begin(), direction.end(),
                                                     (gradient++)->begin(), 0.0)) < 1e-7);
    });
  }
}

TEST_CASE("the tangent matches a small real step, for every optimizer") {
  const auto backend = make_reference_backend(Precision::float64);
  for (const Network& network : with_random_graphs(varied_networks(), 6)) {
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

TEST_CASE("token similarity is the mean cosine over pairs in a sequence, or else in the batch") {
  const auto backend = make_reference_backend(Precision::float64);
  const Model model = Model::decoder_only(2);
  for (const Index length : {3, 1}) {
    const Network network(model, derive(model, {scheme_named("preln")}), {{6, 7, 2}, 4, length});
    Rig rig(*backend, network, {});
    draw_unevenly(rig, *backend);
    const double measured = rig.run().token_similarity[Side::decoder];
    const std::vector<double> y =
        transposed(values_of(*backend, rig.probe().passes().values().output()), 6);
    const auto dot = [&](Index a, Index b) {
      return std::inner_product(&y[6 * a], &y[6 * a] + 6, &y[6 * b], 0.0);
    };
    std::vector<double> cosines;
    for (Index a = 0; a < 4 * length; ++a) {
      for (Index b = 0; b < a; ++b) {
        if (length == 1 || a / length == b / length)
          cosines.push_back(dot(a, b) / std::sqrt(dot(a, a) * dot(b, b)));
      }
    }
    CHECK_CLOSE(measured, mean(cosines), 1e-12);
  }
}

TEST_CASE("the residual addition is fused into the product, unless a norm stands between") {
  const auto additions = [](const NormSites& sites) {
    const BlockKind block =
        build_block(Side::encoder, {Branch::attention, Branch::feed_forward}, {1, sites}, 1e-5, {});
    const auto is_addition = [](const Node& node) {
      return std::holds_alternative<AddOp>(node.op);
    };
    return std::count_if(block.graph.nodes.begin(), block.graph.nodes.end(), is_addition);
  };
  CHECK(additions({.sum = true}) == 0);
  CHECK(additions({.input = true}) == 0);
  CHECK(additions({.output = true}) == 2);
}

TEST_CASE("a billion layers are a few runs, and each block gets its own run's sites") {
  const Scheme scheme{.name = "x",
                      .norm_sites = {.input = true},
                      .lower_runs = {{1, 0, {.output = true}}, {0, 0.25, {.sum = true}}}};
  const Model model = Model::decoder_only(max_layers);
  const Network network(model, derive(model, {scheme}), {});
  CHECK(network.kinds().size() == 6);
  CHECK(network.blocks() == 2 * max_layers + 1);
  CHECK(network.block(0).kind->run.norm_sites.output);
  CHECK(network.block(max_layers / 2).kind->run.norm_sites.sum);
  const Block above = network.block(max_layers / 2 + 1);
  CHECK(above.kind->run.norm_sites == NormSites{.input = true});
  CHECK(above.kind->branches == Sublayer{Branch::feed_forward});
  CHECK(above.layer == max_layers / 4);
}

#ifndef NDEBUG
TEST_CASE("a debug build stops at a wrong shape") {
  const pid_t child = fork();
  if (child == 0) {
    std::signal(SIGABRT, SIG_DFL);
    close(STDERR_FILENO);
    static_cast<void>(Matrix{.rows = 2, .columns = 2}.block(1, 0, 2, 2));
    _exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  CHECK(WIFSIGNALED(status));
}
#endif

TEST_CASE("a module that a layer has twice gets two names") {
  Model model = Model::encoder_only(2);
  model.stacks[Side::encoder]->pattern = parse_pattern("ffn,attn,ffn");
  const Network network(model, derive(model), {});
  const auto first_name = [&](Index number) {
    const Block block = network.block(number);
    return network.tensor_name(block, block.graph().modules.front(), Part::weight);
  };
  CHECK(first_name(2) == "encoder.layers.0.ffn.fc1_2.weight");
  CHECK(first_name(3) == "encoder.layers.1.ffn.fc1.weight");
}

}  // namespace
}  // namespace deepnorm::test
