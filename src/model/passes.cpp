#include "model/passes.hpp"

namespace deepnorm {

Passes::Passes(Arena& arena, const Network& network, Tape tape, int threads)
    : network_(network),
      tape_(tape),
      recomputes_(tape == Tape::slots),
      values_(arena, network, recomputes_ ? Keep::nothing : Keep::values, threads),
      cotangents_(arena, network,
                  tape == Tape::everything ? Keep::cotangents
                  : tape == Tape::recent   ? Keep::recent_cotangents
                                           : Keep::nothing,
                  threads),
      slots_(arena.take(recomputes_ ? network.blocks() * network.dimensions().shape.width : 0,
                        network.dimensions().tokens())) {}

Matrix Passes::tape_of(const Block& block) const {
  const Index width = network_.dimensions().shape.width;
  return recomputes_ ? slots_.block(block.number * width, 0, width, slots_.columns)
                     : values_.kept_of(block);
}

void Passes::prefetch(Backend& backend, const Weights& weights, Index number, Fetch fetch) const {
  if (number < 0 || number >= network_.blocks()) return;
  const Block block = network_.block(number);
  if (fetch >= Fetch::weights) backend.prefetch(weights.stored(block));
  backend.prefetch(tape_of(block));
  if (fetch == Fetch::cotangents && tape_ == Tape::everything)
    backend.prefetch(cotangents_.kept_of(block));
}

void Passes::forward(const Frame& f) const {
  if (recomputes_) copy(f.backend, tape_of(f.block), f.value(input_value));
  deepnorm::forward(f);
}

void Passes::backward(const Frame& f) const {
  if (f.block.side == Side::decoder && f.block.is_last && network_.sides().size() == 2) {
    f.backend.fill(cotangents_.output(Side::encoder), 0);
  }
  if (recomputes_) {
    copy(f.backend, f.value(input_value), tape_of(f.block));
    deepnorm::forward(f);
    copy(f.backend, tape_of(f.block), f.cotangent(f.block.graph().output));
  }
  deepnorm::backward(f, true);
}

void Passes::forward(Backend& backend, Weights& weights, const Visit& visit) const {
  for (Index number = 0; number < network_.blocks(); ++number) {
    const Frame f = frame(backend, weights, network_.block(number));
    prefetch(backend, weights, number + 1, Fetch::weights);
    forward(f);
    visit(f);
  }
}

void Passes::backward(Backend& backend, Weights& weights, const Visit& visit) const {
  for (Index number = network_.blocks() - 1; number >= 0; --number) {
    const Frame f = frame(backend, weights, network_.block(number));
    prefetch(backend, weights, number - 1, Fetch::cotangents);
    backward(f);
    visit(f);
  }
}

void Passes::replay(Backend& backend, Weights& weights, const Visit& visit) const {
  for (Index number = 0; number < network_.blocks(); ++number) {
    const Frame f = frame(backend, weights, network_.block(number));
    prefetch(backend, weights, number + 1, Fetch::cotangents);
    if (recomputes_) {
      deepnorm::forward(f);
      copy(backend, f.cotangent(f.block.graph().output), tape_of(f.block));
      deepnorm::backward(f, false);
    }
    visit(f);
  }
}

}  // namespace deepnorm
