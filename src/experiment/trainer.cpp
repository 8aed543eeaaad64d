#include "experiment/trainer.hpp"

#include <algorithm>
#include <cmath>

#include "backend/transfer.hpp"
#include "deepnorm/training.hpp"
#include "model/gradient.hpp"

namespace deepnorm {
namespace {

/// (token + position)/√2 has variance 1.
const double embedding_scale = std::sqrt(0.5);
constexpr std::array both_parts{Part::weight, Part::bias};

void upload_one_hot(Backend& backend, const Matrix& out, const std::vector<int>& rows) {
  std::vector<double> values(out.rows * out.columns);
  for (Index column = 0; column < out.columns; ++column) {
    if (rows[column] != ReversalBatch::unscored) values[rows[column] * out.columns + column] = 1;
  }
  backend.upload(out, values.data());
}

}  // namespace

Trainer::Trainer(Arena& arena, const Network& network, Optimizer optimizer, Trained trained,
                 Tape tape)
    : network_(network),
      optimizer_(optimizer),
      trained_(trained),
      weights_(arena, network),
      passes_(arena, network, tape),
      head_(arena, task_symbols, network.dimensions()),
      head_tensor_(with_moments(arena, head_.weight)),
      sums_(arena.take(1, 2)) {
  for (auto& moment : moments_) {
    if (optimizer != Optimizer::sgd) moment.emplace(arena, network);
  }
  const Dimensions& d = network.dimensions();
  Index largest = largest_unit(network);
  for (const Side side : network.sides()) {
    for (const bool is_position : {false, true}) {
      const Index entries = is_position ? d.sequence_length : task_symbols + 1;
      embeddings_.push_back({side, is_position,
                             with_moments(arena, arena.take(d.shape.width, entries)),
                             arena.take(entries, d.tokens())});
      largest = std::max(largest, d.shape.width * entries);
    }
  }
  gradient_room_ = arena.take(1, largest);
}

Trainer::Tensor Trainer::with_moments(Arena& arena, const Matrix& value) const {
  Tensor tensor{.value = value};
  for (Matrix& moment : tensor.moments) {
    if (optimizer_ != Optimizer::sgd) moment = arena.take(value.rows, value.columns);
  }
  return tensor;
}

Trainer::Tensor Trainer::tensor_of(Backend& backend, const Block& block, int unit, Part part) {
  Tensor tensor{.value = part_of(weights_.get(backend, block, unit), part)};
  for (std::size_t i = 0; i < moments_.size(); ++i) {
    if (moments_[i]) tensor.moments[i] = part_of(moments_[i]->get(backend, block, unit), part);
  }
  return tensor;
}

std::vector<Matrix> Trainer::tables() const {
  std::vector<Matrix> all{head_.weight};
  for (const Embedding& embedding : embeddings_) all.push_back(embedding.table.value);
  return all;
}

void Trainer::clear_moments(Backend& backend, const Tensor& tensor) {
  for (const Matrix& moment : tensor.moments) {
    if (!moment.absent()) backend.fill(moment, 0);
  }
}

void Trainer::initialize(Backend& backend, const Draw& run, const Passes::Visit& on_block) {
  for (Index number = 0; number < network_.blocks(); ++number) {
    const Frame frame{backend, network_.block(number), weights_, passes_.values(),
                      passes_.cotangents()};
    for (int unit = 0; unit < frame.units(); ++unit) {
      deepnorm::initialize(backend, frame.parameters(unit), frame.block, unit, run);
      for (const Part part : both_parts) {
        clear_moments(backend, tensor_of(backend, frame.block, unit, part));
      }
    }
    on_block(frame);
  }
  head_.draw(backend, draw_for(run, Outside::head));
  clear_moments(backend, head_tensor_);
  std::vector<int> places(network_.dimensions().tokens());
  for (Index token = 0; token < std::ssize(places); ++token) {
    places[token] = static_cast<int>(token % network_.dimensions().sequence_length);
  }
  for (const Embedding& embedding : embeddings_) {
    const PerSide<Outside> names =
        embedding.is_position
            ? PerSide<Outside>{{Outside::encoder_positions, Outside::decoder_positions}}
            : PerSide<Outside>{{Outside::encoder_input, Outside::decoder_input}};
    backend.draw_normal(embedding.table.value, draw_for(run, names[embedding.side]), 1);
    clear_moments(backend, embedding.table);
    if (embedding.is_position) upload_one_hot(backend, embedding.one_hot, places);
  }
}

const Matrix& Trainer::evaluate(Backend& backend, const ReversalBatch& batch,
                                const Passes::Visit& on_block) {
  for (const Embedding& embedding : embeddings_) {
    const Matrix& input = passes_.values().input(embedding.side);
    if (!embedding.is_position) {
      upload_one_hot(backend, embedding.one_hot, batch.inputs[embedding.side]);
    }
    backend.multiply(input, {.a = embedding.table.value,
                             .b = embedding.one_hot,
                             .scale = embedding_scale,
                             .addend = embedding.is_position ? input : Matrix{}});
  }
  passes_.forward(backend, weights_, on_block);
  return passes_.values().output();
}

double Trainer::score(Backend& backend, const ReversalBatch& batch) {
  upload_one_hot(backend, head_.targets, batch.answers);
  const Index unscored = std::count(batch.answers.begin(), batch.answers.end(), batch.unscored);
  head_.score(backend, passes_.cotangents().output(), passes_.values().output(),
              std::ssize(batch.answers) - unscored);
  return values_of(backend, head_.loss).front();
}

void Trainer::update(Backend& backend, const Tensor& tensor, const Matrix& gradient,
                     const AdamStep& step) const {
  if (optimizer_ == Optimizer::adam) {
    return backend.adam_update(tensor.value, tensor.moments[0], tensor.moments[1], gradient, step);
  }
  if (optimizer_ == Optimizer::lamb) {
    backend.adam_update({}, tensor.moments[0], tensor.moments[1], gradient, step);
    rescale_to(backend, gradient, tensor.value, sums_);
  }
  backend.combine(tensor.value, -step.learning_rate, gradient, 1, tensor.value);
}

void Trainer::update_table(Backend& backend, const Tensor& table, Product gradient,
                           const AdamStep& step) const {
  const Matrix room = gradient_room_.carve(0, table.value.rows, table.value.columns);
  gradient.transpose_b = true;
  backend.multiply(room, gradient);
  update(backend, table, room, step);
}

void Trainer::descend(Backend& backend, std::int64_t step, double learning_rate,
                      const std::function<Matrix(const Block&)>& gradient_squares) {
  AdamStep plain{.learning_rate = learning_rate};
  plain.first_correction = 1 / (1 - std::pow(plain.first_decay, static_cast<double>(step)));
  plain.second_correction = 1 / (1 - std::pow(plain.second_decay, static_cast<double>(step)));
  update_table(backend, head_tensor_, {.a = head_.logit_cotangents, .b = passes_.values().output()},
               plain);
  passes_.backward(backend, weights_, [&](const Frame& frame) {
    const Matrix squares = gradient_squares(frame.block);
    for (int unit = 0; unit < frame.units(); ++unit) {
      const Unit& own = frame.unit(unit);
      for (const Part part : both_parts) {
        if (!moves(own, part, trained_)) continue;
        const Matrix gradient = part_of(own.in(gradient_room_), part);
        write_gradient(gradient, frame, unit, part);
        if (!squares.absent()) backend.add_dot(squares, 1, gradient, gradient);
        AdamStep scaled = plain;
        scaled.learning_rate *= frame.block.constants->lr_multiplier[optimizer_][own.group[part]];
        scaled.epsilon = frame.block.constants->adam_epsilon[own.group[part]];
        update(backend, tensor_of(backend, frame.block, unit, part), gradient, scaled);
      }
    }
  });
  for (const Embedding& embedding : embeddings_) {
    update_table(backend, embedding.table,
                 {.a = passes_.cotangents().input(embedding.side),
                  .b = embedding.one_hot,
                  .scale = embedding_scale},
                 plain);
  }
}

}  // namespace deepnorm
