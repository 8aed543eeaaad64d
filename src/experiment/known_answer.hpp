#pragma once

#include <vector>

#include "deepnorm/probe.hpp"
#include "formats/safetensors.hpp"

namespace deepnorm {

/// Weights, inputs and the right outputs, to test someone else's layers with.
struct KnownAnswer {
  /// Parameters by torchscale's names; `encoder_input`, `decoder_input`, `output`, each layer's as
  /// in `decoder.layers.0.output`, and in an encoder-decoder `encoder_output`, each
  /// [sequence][token][feature]. The outputs are computed in float64 from the other tensors, which
  /// are exact in float32.
  std::vector<NamedTensor> tensors;
  /// The greatest absolute error to allow a float32 implementation.
  double tolerance = 0;
  /// The same for the layers' outputs, which no final norm has scaled down.
  double layer_tolerance = 0;
  /// The least error that comes of leaving α off one sublayer, over those tried: the lowest, middle
  /// and highest of each stack. Empty if α is 1.
  std::optional<double> missing_alpha_error;
};

/// For the simulation's first recipe. Throws InputError if the model is too large.
KnownAnswer known_answer(const Simulation& simulation);

}  // namespace deepnorm
