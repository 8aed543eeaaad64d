#pragma once

#include "model/arena.hpp"
#include "model/sublayer.hpp"

namespace deepnorm {

/// The classifier on top of the last stack, with its cross-entropy loss.
struct Head {
  Head(Arena& arena, Index classes, const Dimensions& dimensions)
      : weight(arena.take(classes, dimensions.shape.width)),
        targets(arena.take(classes, dimensions.tokens())),
        logits(arena.take(classes, dimensions.tokens())),
        logit_cotangents(arena.take(classes, dimensions.tokens())),
        loss(arena.take(1, 1)) {}

  void draw(Backend& backend, const RandomStream& stream, double gain) const {
    backend.draw_normal(weight, stream, gain / std::sqrt(static_cast<double>(weight.columns)));
  }

  /// Writes the mean loss over the `scored` tokens, and its cotangent for the stack's output.
  void score(Backend& backend, const Matrix& output_cotangent, const Matrix& output,
             Index scored) const {
    backend.multiply(logits, {.a = weight, .b = output});
    backend.cross_entropy(loss, logit_cotangents, logits, targets, 1 / static_cast<double>(scored));
    backend.multiply(output_cotangent, {.a = weight, .b = logit_cotangents, .transpose_a = true});
  }

  /// [class][feature].
  Matrix weight;
  /// One-hot, [class][token].
  Matrix targets;
  Matrix logits;
  Matrix logit_cotangents;
  Matrix loss;
};

}  // namespace deepnorm
