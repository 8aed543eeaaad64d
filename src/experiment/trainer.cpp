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
                 const TrainerLayout& layout)
    : network_(network),
      optimizer_(optimizer),
      trained_(trained),
      weights_(arena, network),
      passes_(arena, network, layout.tape, layout.slices),
      head_(arena, task_symbols, network.dimensions()),
      head_tensor_(with_moments(arena, head_.weight)) {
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
  const Index gathered = layout.slices > 1 ? std::max(d.shape.width, d.shape.ffn) : 0;
  for (int hand = 0; hand < layout.hands; ++hand) {
    desks_.push_back({arena.take(1, largest), arena.take(gathered, d.tokens()),
                      arena.take(gathered, d.tokens()), arena.take(1, 2)});
  }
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

void Trainer::initialize_block(Backend& backend, const Block& block, const Draw& run) {
  for (int unit = 0; unit < std::ssize(block.graph->units); ++unit) {
    deepnorm::initialize(backend, weights_.get(backend, block, unit), block, unit, run);
  }
  for (const auto& moment : moments_) {
    if (moment) backend.fill(moment->stored(block), 0);
  }
}

void Trainer::initialize(const Hands& hands, const Draw& run, const Pause& pause) {
  const Index window = desks_.size() > 1 ? recent_blocks * recent_blocks : 1;
  for (Index begin = 0; begin < network_.blocks(); begin += window) {
    const Index end = std::min(begin + window, network_.blocks());
    hands.run(end - begin, [&](Index index, int /*hand*/, Backend& backend) {
      initialize_block(backend, network_.block(begin + index), run);
    });
    pause(begin, end);
  }
  Backend& backend = hands.own();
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

const Matrix& Trainer::evaluate(const Hands& hands, const ReversalBatch& batch,
                                const SlicedPasses::Visit& visit, const Pause& pause) {
  Backend& backend = hands.own();
  for (const Embedding& embedding : embeddings_) {
    const Matrix& input = passes_.inputs[embedding.side];
    if (!embedding.is_position) {
      upload_one_hot(backend, embedding.one_hot, batch.inputs[embedding.side]);
    }
    backend.multiply(input, {.a = embedding.table.value,
                             .b = embedding.one_hot,
                             .scale = embedding_scale,
                             .addend = embedding.is_position ? input : Matrix{}});
  }
  passes_.forward(hands, weights_, visit, pause);
  return passes_.output;
}

double Trainer::score(Backend& backend, const ReversalBatch& batch) {
  upload_one_hot(backend, head_.targets, batch.answers);
  const Index unscored = std::count(batch.answers.begin(), batch.answers.end(), batch.unscored);
  head_.score(backend, passes_.output_cotangent, passes_.output,
              std::ssize(batch.answers) - unscored);
  return values_of(backend, head_.loss).front();
}

void Trainer::update(Backend& backend, const Desk& desk, const Tensor& tensor,
                     const Matrix& gradient, const AdamStep& step) const {
  if (optimizer_ == Optimizer::adam) {
    return backend.adam_update(tensor.value, tensor.moments[0], tensor.moments[1], gradient, step);
  }
  if (optimizer_ == Optimizer::lamb) {
    backend.adam_update({}, tensor.moments[0], tensor.moments[1], gradient, step);
    rescale_to(backend, gradient, tensor.value, desk.sums);
  }
  backend.combine(tensor.value, -step.learning_rate, gradient, 1, tensor.value);
}

void Trainer::update_table(Backend& backend, const Tensor& table, Product gradient,
                           const AdamStep& step) const {
  const Matrix room = desks_.front().gradient.carve(0, table.value.rows, table.value.columns);
  gradient.transpose_b = true;
  backend.multiply(room, gradient);
  update(backend, desks_.front(), table, room, step);
}

void Trainer::update_block(Backend& backend, const Desk& desk, const Block& block,
                           const AdamStep& step, const Matrix& squares) {
  const std::vector<Unit>& units = block.graph->units;
  for (int unit = 0; unit < std::ssize(units); ++unit) {
    const Unit& own = units[unit];
    const Matrix x = passes_.value(backend, desk.input, block, own.input);
    const Matrix dy = passes_.cotangent(backend, desk.cotangent, block, own.output);
    for (const Part part : both_parts) {
      if (!moves(own, part, trained_)) continue;
      const Tensor tensor = tensor_of(backend, block, unit, part);
      if (part == Part::weight && !own.is_norm()) {
        for (const Matrix& soon : {tensor.moments[0], tensor.moments[1], tensor.value}) {
          backend.expect(soon);
        }
        if (&own != &units.back()) passes_.expect(backend, block, units[unit + 1]);
      }
      const Matrix gradient = part_of(own.in(desk.gradient), part);
      write_gradient(backend, gradient, own, part, x, dy);
      if (!squares.absent()) backend.add_dot(squares, 1, gradient, gradient);
      AdamStep scaled = step;
      scaled.learning_rate *= block.constants->lr_multiplier[optimizer_][own.group[part]];
      scaled.epsilon = block.constants->adam_epsilon[own.group[part]];
      update(backend, desk, tensor, gradient, scaled);
    }
  }
}

void Trainer::descend(const Hands& hands, std::int64_t step, double learning_rate,
                      const std::function<Matrix(const Block&)>& gradient_squares,
                      const Pause& pause) {
  AdamStep plain{.learning_rate = learning_rate};
  plain.first_correction = 1 / (1 - std::pow(plain.first_decay, static_cast<double>(step)));
  plain.second_correction = 1 / (1 - std::pow(plain.second_decay, static_cast<double>(step)));
  update_table(hands.own(), head_tensor_, {.a = head_.logit_cotangents, .b = passes_.output},
               plain);
  passes_.backward(hands, weights_, [&](Index begin, Index end) {
    hands.run(end - begin, [&](Index index, int hand, Backend& backend) {
      const Block block = network_.block(begin + index);
      update_block(backend, desks_[hand], block, plain, gradient_squares(block));
    });
    pause(begin, end);
  });
  for (const Embedding& embedding : embeddings_) {
    update_table(hands.own(), embedding.table,
                 {.a = passes_.input_cotangents[embedding.side],
                  .b = embedding.one_hot,
                  .scale = embedding_scale},
                 plain);
  }
}

}  // namespace deepnorm
