#include "experiment/known_answer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "backend/backend.hpp"
#include "backend/philox.hpp"
#include "backend/reference/reference.hpp"
#include "deepnorm/error.hpp"
#include "experiment/simulation.hpp"
#include "model/frame.hpp"
#include "support/numbers.hpp"

namespace deepnorm {
namespace {

constexpr double max_known_answer_values = 5e7;

/// A network with stored weights, for forward passes alone.
class ForwardModel {
 public:
  ForwardModel(const Network& network, Precision precision)
      : backend_(make_reference_backend(precision)), network_(network) {
    Arena counter;
    lay_out(counter);
    const Dimensions& d = network.dimensions();
    double numbers = counter.size();
    for (const Side side : network.sides())
      numbers += static_cast<double>(network.constants(side).layers) *
                 static_cast<double>(d.tokens() * d.shape.width);
    if (numbers > max_known_answer_values) {
      throw InputError(fmt::format(
          "the vector would take {:.3g} numbers, and the limit is {:g}. Lower --width, --ffn, "
          "--batch or --seq, or test fewer layers with the real depth's --alpha.",
          numbers, max_known_answer_values));
    }
    memory_ = backend_->allocate(static_cast<Index>(counter.size()));
    Arena arena(memory_.get(), static_cast<Index>(counter.size()), 1);
    lay_out(arena);
  }

  /// Biases and norms are moved off 0 and 1, so that a layer that ignores one fails. They move
  /// little enough that the input, and each sublayer's trace, reach the output.
  void draw(std::uint64_t seed) {
    const RandomStream root{philox::subkey(seed, 0)};
    RandomStream noise{philox::subkey(seed, 1)};
    for_each_tensor([&](const Frame& frame, int module, Part part, const Matrix& tensor) {
      const Module& own = frame.module(module);
      const StackConstants& c = *frame.block.constants;
      ++noise.first_trial;
      if (own.is_matrix(part)) {
        initialize(*backend_, frame.parameters(module), frame.block, module, root);
        return set(tensor, values_of(*backend_, tensor));
      }
      backend_->draw_normal(tensor, noise,
                            own.is_norm() ? 0.2 / std::sqrt(static_cast<double>(c.sublayers))
                                          : 0.1 * c.gain_at(*own.role, frame.block.layer));
      std::vector<double> values = values_of(*backend_, tensor);
      for (double& value : values) value += part == Part::weight ? 1 : 0;
      set(tensor, values);
    });
    for (const Side side : network_.sides()) {
      ++noise.first_trial;
      backend_->draw_normal(values_->input(side), noise, 1);
      set(values_->input(side), values_of(*backend_, values_->input(side)));
    }
  }

  void copy_from(ForwardModel& other) {
    for_each_tensor([&](const Frame& frame, int module, Part part, const Matrix& tensor) {
      set(tensor, values_of(*other.backend_,
                            part_of(other.frame_at(frame.block.number).parameters(module), part)));
    });
    for (const Side side : network_.sides()) {
      set(values_->input(side), values_of(*other.backend_, other.values_->input(side)));
    }
  }

  struct Outputs {
    /// Each end to end, as [token][feature].
    std::vector<double> of_stacks;
    std::vector<double> of_layers;
  };

  /// `change` may alter a copy of each block's graph, as someone else's code might differ from
  /// ours.
  Outputs outputs(const std::function<void(const Block&, Graph&)>& change = {}) {
    Outputs all;
    const auto append = [&](std::vector<double>& to, const Matrix& matrix) {
      const std::vector<double> values = transposed(values_of(*backend_, matrix), matrix.rows);
      to.insert(to.end(), values.begin(), values.end());
    };
    for (Index number = 0; number < network_.blocks(); ++number) {
      Frame frame = frame_at(number);
      Block& block = frame.block;
      BlockKind kind = *block.kind;
      block.kind = &kind;
      if (change) change(block, kind.graph);
      forward(frame);
      const Matrix output = frame.value(kind.graph.output);
      if (block.is_last) append(all.of_stacks, output);
      if (block.layer >= 0 && (block.is_last || network_.block(number + 1).layer != block.layer))
        append(all.of_layers, output);
    }
    return all;
  }

  /// After outputs().
  std::vector<NamedTensor> tensors(const Outputs& outputs) {
    std::vector<NamedTensor> all;
    const Dimensions& d = network_.dimensions();
    const std::vector<std::int64_t> shape{d.batch, d.sequence_length, d.shape.width};
    const Index size = d.tokens() * d.shape.width;
    const auto add_activation = [&](const std::string& name, const Matrix& matrix) {
      all.push_back({name, shape, transposed(values_of(*backend_, matrix), matrix.rows)});
    };
    auto next = outputs.of_layers.begin();
    for (const Side side : network_.sides()) {
      for (Index layer = 0; layer < network_.constants(side).layers; ++layer, next += size) {
        all.push_back(
            {fmt::format("{}.layers.{}.output", name_of(side), layer), shape, {next, next + size}});
      }
      add_activation(name_of(side) + "_input", values_->input(side));
      add_activation(side == network_.sides().back() ? "output" : "encoder_output",
                     values_->output(side));
    }
    for_each_tensor([&](const Frame& frame, int module, Part part, const Matrix& tensor) {
      const bool is_matrix = frame.module(module).is_matrix(part);
      all.push_back(
          {network_.tensor_name(frame.block, frame.module(module), part),
           is_matrix ? std::vector{tensor.rows, tensor.columns} : std::vector{tensor.columns},
           values_of(*backend_, tensor)});
    });
    return all;
  }

 private:
  void lay_out(Arena& arena) {
    weights_.emplace(arena, network_);
    values_.emplace(arena, network_, Keep::nothing);
  }

  Frame frame_at(Index number) {
    return {*backend_, network_.block(number), *weights_, *values_, *values_};
  }

  /// Rounds to float32.
  void set(const Matrix& matrix, std::vector<double> values) {
    for (double& value : values) value = static_cast<float>(value);
    backend_->upload(matrix, values.data());
  }

  template <class Visit>
  void for_each_tensor(Visit visit) {
    for (Index number = 0; number < network_.blocks(); ++number) {
      const Frame frame = frame_at(number);
      for (int module = 0; module < frame.modules(); ++module) {
        for (const Part part : both_parts) {
          const Matrix matrix = part_of(frame.parameters(module), part);
          if (!matrix.absent()) visit(frame, module, part, matrix);
        }
      }
    }
  }

  std::unique_ptr<Backend> backend_;
  const Network& network_;
  Memory memory_{nullptr, nullptr};
  std::optional<StoredWeights> weights_;
  std::optional<Store> values_;
};

double greatest_difference(const std::vector<double>& a, const std::vector<double>& b) {
  double greatest = 0;
  for (std::size_t i = 0; i < a.size(); ++i) greatest = worse(greatest, std::abs(a[i] - b[i]));
  return greatest;
}

void leave_alpha_off(Graph& graph) {
  for (Node& node : graph.nodes) {
    if (auto* product = std::get_if<LinearOp>(&node.op)) product->residual_scale = 1;
    if (auto* sum = std::get_if<AddOp>(&node.op); sum != nullptr && node.inputs.size() == 2)
      sum->weights[0] = {};
  }
}

double alpha_of(const Block& block) {
  return Factor{block.kind->run.alpha, block.kind->run.layer_number_powers.alpha}.at(
      std::max<Index>(block.layer, 0));
}

/// LN(x + f/α) with the same ε is LN(α·x + f) with ε·α².
void move_alpha_to_branch(const Block& block, Graph& graph) {
  for (Node& node : graph.nodes) {
    auto* norm = std::get_if<NormalizeOp>(&node.op);
    if (norm == nullptr || !block.kind->run.norm_sites.sum ||
        node.inputs[0].value != block.kind->norm_input)
      continue;
    norm->epsilon *= alpha_of(block) * alpha_of(block);
  }
}

}  // namespace

KnownAnswer known_answer(const Simulation& simulation) {
  validate(simulation);
  const Constants constants = derive(simulation.model, simulation.recipes.front());
  const Network network(simulation.model, constants,
                        {simulation.shape, simulation.batch, simulation.sequence_length});
  ForwardModel exact(network, Precision::float64);
  ForwardModel rounded(network, Precision::float32);
  exact.draw(simulation.seed);
  rounded.copy_from(exact);
  using Outputs = ForwardModel::Outputs;
  const Outputs in_float32 = rounded.outputs();
  const Outputs on_branch = exact.outputs(move_alpha_to_branch);
  const Outputs right = exact.outputs();
  // Another implementation rounds otherwise, so it gets ten times our own float32 error.
  const auto tolerance_for = [&](std::vector<double> Outputs::*part) {
    const double rounding = greatest_difference(in_float32.*part, right.*part);
    if (!std::isfinite(rounding))
      throw InputError("this stack's output is not finite in float32. Check its constants.");
    return std::max(1e-5, 10 * rounding) + greatest_difference(on_branch.*part, right.*part);
  };
  KnownAnswer answer{exact.tensors(right), tolerance_for(&Outputs::of_stacks),
                     tolerance_for(&Outputs::of_layers), std::nullopt};
  Index first = 0;
  for (const Side side : network.sides()) {
    const Index sublayers = constants[side].sublayers;
    for (const Index position : {Index{0}, sublayers / 2, sublayers - 1}) {
      if (alpha_of(network.block(first + position)) == 1) continue;
      const Outputs faulty = exact.outputs([&](const Block& block, Graph& graph) {
        if (block.number == first + position) leave_alpha_off(graph);
      });
      const double error = greatest_difference(faulty.of_stacks, right.of_stacks);
      answer.missing_alpha_error = std::min(error, answer.missing_alpha_error.value_or(error));
    }
    first += network.blocks(side);
  }
  return answer;
}

}  // namespace deepnorm
