#include "experiment/trainer.hpp"

#include <algorithm>
#include <cmath>

#include "backend/backend.hpp"
#include "support/names.hpp"

namespace deepnorm {
namespace {

/// (token + position)/√2 has variance 1.
const double embedding_scale = std::sqrt(0.5);

/// A stack's learning rates: one for each group, and then these.
constexpr Index output_slot = PerGroup<int>{}.values.size();
constexpr Index down_slot = output_slot + 1;
constexpr Index embedding_slot = down_slot + 1;
constexpr Index head_slot = embedding_slot + 1;
constexpr Index rate_slots = head_slot + 1;

Index slot_of(const Block& block, const Module& own, Part part) {
  if (block.layer < 0) return embedding_slot;
  if (own.is_last_matrix(part)) return own.role == Role::down ? down_slot : output_slot;
  return static_cast<Index>(own.group[part]);
}

AdamStep scaled_step(AdamStep step, double rate_multiplier, double epsilon) {
  step.learning_rate *= rate_multiplier;
  step.epsilon = epsilon;
  return step;
}

/// `rows_of(run)` gives the row of each column's 1.
template <class Rows>
void upload_one_hot(Backend& backend, const Matrix& out, Rows rows_of) {
  static_assert(Batch::unscored < 0);
  std::vector<int> rows;
  for (Index trial = 0; trial < out.trials; ++trial)
    rows.insert(rows.end(), rows_of(trial).begin(), rows_of(trial).end());
  backend.upload_one_hot(out, rows.data());
}

}  // namespace

Trainer::Trainer(Arena& arena, const Network& network, Optimizer optimizer, Trained trained,
                 Index symbols, const TrainerLayout& layout)
    : network_(network),
      optimizer_(optimizer),
      rule_(rule_of(optimizer)),
      trained_(trained),
      weights_(arena, network),
      passes_(arena, network, layout.tape, layout.slices, layout.threads),
      head_(arena, symbols, network.dimensions()),
      head_tensor_(with_moments(arena, head_.weight)),
      rates_(layout.has_rate_for_each ? arena.take(1, 2 * rate_slots) : Matrix{}) {
  for (int i = 0; i < rule_.moments; ++i) moments_[i].emplace(arena, network);
  const Dimensions& d = network.dimensions();
  Index largest = network.largest_module();
  for (const Side side : network.sides()) {
    for (const bool is_position : {false, true}) {
      const Index entries = is_position ? d.sequence_length : symbols + 1;
      embeddings_.push_back({side, is_position,
                             with_moments(arena, arena.take(d.shape.width, entries)),
                             arena.take(entries, d.tokens())});
      largest = std::max(largest, d.shape.width * entries);
    }
  }
  const Index scratch =
      network.largest_module([this](const Module& m) { return rule_.scratch(m, m.rows); });
  for (int thread = 0; thread < layout.threads; ++thread) {
    buffers_.push_back({arena.take(1, largest), arena.take(1, scratch)});
  }
}

Trainer::Tensor Trainer::with_moments(Arena& arena, const Matrix& value) const {
  Tensor tensor{.value = value};
  for (int i = 0; i < rule_.moments; ++i) tensor.moments[i] = arena.take(value.rows, value.columns);
  return tensor;
}

Trainer::Tensor Trainer::tensor_of(Backend& backend, const Block& block, int module, Part part) {
  Tensor tensor{.value = part_of(weights_.get(backend, block, module), part)};
  for (int i = 0; i < rule_.moments; ++i) {
    tensor.moments[i] = part_of(moments_[i]->get(backend, block, module), part);
  }
  return tensor;
}

std::vector<Matrix> Trainer::tables() const {
  std::vector<Matrix> all{head_.weight};
  for (const Embedding& embedding : embeddings_) all.push_back(embedding.table.value);
  return all;
}

void Trainer::initialize_block(Backend& backend, const Block& block, const RandomStream& root) {
  for (int module = 0; module < std::ssize(block.graph().modules); ++module) {
    deepnorm::initialize(backend, weights_.get(backend, block, module), block, module, root);
  }
  for (const auto& moment : moments_) {
    if (moment) backend.fill(moment->stored(block), 0);
  }
}

void Trainer::initialize(Backend& backend, const RandomStream& root, const Pause& pause) {
  const Index window = buffers_.size() > 1 ? 256 : 1;
  for (Index begin = 0; begin < network_.blocks(); begin += window) {
    const Index end = std::min(begin + window, network_.blocks());
    backend.run_tasks(end - begin, static_cast<int>(buffers_.size()),
                      [&](Index index, int /*thread*/, Backend& own) {
                        initialize_block(own, network_.block(begin + index), root);
                      });
    pause(begin, end);
  }
  head_.draw(backend, stream_for(root, TaskTensor::head), network_.ends().head_gain);
  const auto clear_moments = [&](const Tensor& tensor) {
    for (int i = 0; i < rule_.moments; ++i) backend.fill(tensor.moments[i], 0);
  };
  clear_moments(head_tensor_);
  std::vector<int> places(network_.dimensions().tokens());
  for (Index token = 0; token < std::ssize(places); ++token) {
    places[token] = static_cast<int>(token % network_.dimensions().sequence_length);
  }
  for (const Embedding& embedding : embeddings_) {
    const TaskTensor name = embedding.is_position ? TaskTensor::positions : TaskTensor::input;
    backend.draw_normal(embedding.table.value, stream_for(root, name, embedding.side), 1);
    clear_moments(embedding.table);
    if (embedding.is_position)
      upload_one_hot(
          backend, embedding.one_hot, [&](Index) -> const auto& { return places; });
  }
}

const Matrix& Trainer::evaluate(Backend& backend, const std::vector<Batch>& batches,
                                const SlicedPasses::Visit& visit, const Pause& pause) {
  for (const Embedding& embedding : embeddings_) {
    const Matrix& input = passes_.inputs[embedding.side];
    if (!embedding.is_position) {
      upload_one_hot(
          backend, embedding.one_hot, [&](Index trial) -> const auto& {
            return batches[trial].inputs[embedding.side];
          });
    }
    backend.multiply(input, {.a = embedding.table.value,
                             .b = embedding.one_hot,
                             .scale = embedding_scale,
                             .addend = embedding.is_position ? input : Matrix{}});
  }
  passes_.forward(backend, weights_, visit, pause);
  return passes_.output;
}

std::vector<double> Trainer::score(Backend& backend, const std::vector<Batch>& batches) {
  upload_one_hot(
      backend, head_.targets, [&](Index trial) -> const auto& { return batches[trial].answers; });
  const std::vector<int>& answers = batches.front().answers;
  head_.score(backend, passes_.output_cotangent, passes_.output,
              std::ssize(answers) - std::count(answers.begin(), answers.end(), Batch::unscored));
  return values_of(backend, head_.loss);
}

Matrix Trainer::rate_for(Side side, Index slot) const {
  return rates_.absent() ? Matrix{}
                         : rates_.block(0, static_cast<Index>(side) * rate_slots + slot, 1, 1);
}

void Trainer::upload_rates(Backend& backend, const std::vector<double>& learning_rates) const {
  std::vector<double> values;
  for (const double rate : learning_rates) {
    for (const Side side : both_sides) {
      const StackConstants& own = network_.constants(side);
      const PerGroup<double>& groups = own.lr_multiplier[optimizer_];
      for (const double multiplier : groups.values) values.push_back(-rate * multiplier);
      for (const double multiplier :
           {groups[Group::matrices] * own.role_multiplier[optimizer_][Role::output],
            groups[Group::matrices] * own.role_multiplier[optimizer_][Role::down],
            own.ends.embedding_lr[optimizer_], own.ends.head_lr[optimizer_]})
        values.push_back(-rate * multiplier);
    }
  }
  backend.upload(rates_, values.data());
}

void Trainer::update_table(Backend& backend, const Tensor& table, Product gradient,
                           const AdamStep& step, const Matrix& rate) const {
  const Matrix buffer = buffers_.front().gradient.view(0, table.value.rows, table.value.columns);
  gradient.transpose_b = true;
  backend.multiply(buffer, gradient);
  rule_.descend(backend,
                {table.value, buffer, table.moments, buffers_.front().scratch, step, false, rate});
}

void Trainer::update_block(Backend& backend, Buffers& buffers, const Block& block,
                           const AdamStep& step, const Matrix& squares) {
  const std::vector<Module>& modules = block.graph().modules;
  for (int module = 0; module < std::ssize(modules); ++module) {
    const Module& own = modules[module];
    passes_.operands(block, own, buffers.input, buffers.cotangent);
    for (const Part part : both_parts) {
      if (!moves(own, part, trained_)) continue;
      const Tensor tensor = tensor_of(backend, block, module, part);
      if (own.is_matrix(part)) {
        for (const Matrix& soon : {tensor.moments[0], tensor.moments[1], tensor.value}) {
          backend.prefetch(soon);
        }
        if (&own != &modules.back()) passes_.prefetch(backend, block, modules[module + 1]);
      }
      const Matrix gradient = part_of(own.in(buffers.gradient), part);
      write_gradient(backend, gradient, own, part, buffers.input, buffers.cotangent);
      if (!squares.absent()) backend.add_dot(squares, 1, gradient, gradient);
      const AdamStep scaled = scaled_step(step, block.lr_multiplier(optimizer_, own, part),
                                          block.adam_epsilon(own.group[part]));
      rule_.descend(backend,
                    {tensor.value, gradient, tensor.moments, buffers.scratch, scaled,
                     own.is_matrix(part), rate_for(block.side, slot_of(block, own, part))});
    }
  }
}

void Trainer::descend(Backend& backend, std::int64_t step,
                      const std::vector<double>& learning_rates,
                      const std::function<Matrix(const Block&)>& gradient_squares,
                      const Pause& pause) {
  if (!rates_.absent()) upload_rates(backend, learning_rates);
  AdamStep plain{.learning_rate = learning_rates.front()};
  plain.first_correction = 1 / (1 - std::pow(plain.first_decay, static_cast<double>(step)));
  plain.second_correction = 1 / (1 - std::pow(plain.second_decay, static_cast<double>(step)));
  update_table(backend, head_tensor_, {.a = head_.logit_cotangents, .b = passes_.output},
               scaled_step(plain, network_.ends().head_lr[optimizer_], plain.epsilon),
               rate_for(network_.sides().back(), head_slot));
  const auto update = [&](const Block& block, int thread, Backend& own) {
    update_block(own, buffers_[thread], block, plain, gradient_squares(block));
  };
  passes_.backward(backend, weights_, update, pause);
  for (const Embedding& embedding : embeddings_) {
    const EndMultipliers& ends = network_.constants(embedding.side).ends;
    update_table(
        backend, embedding.table,
        {.a = passes_.input_cotangents[embedding.side],
         .b = embedding.one_hot,
         .scale = embedding_scale},
        scaled_step(plain, ends.embedding_lr[optimizer_], plain.epsilon * ends.embedding_epsilon),
        rate_for(embedding.side, embedding_slot));
  }
}

}  // namespace deepnorm
