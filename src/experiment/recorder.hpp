#pragma once

#include <map>
#include <vector>

#include "deepnorm/training.hpp"
#include "model/frame.hpp"

namespace deepnorm {

bool is_snapshot_step(std::int64_t step, std::int64_t steps);

/// Takes the snapshots of one training run. Nothing is read back before finish().
class Recorder {
 public:
  Recorder(Arena& arena, const Network& network);

  [[nodiscard]] const std::vector<Station>& stations() const { return stations_; }
  void keep_first_output(Backend& backend, const Matrix& output) const;

  void begin(Backend& backend) const;
  /// For the slice of the batch that starts at `first_token`.
  void note_norm_input(const Frame& frame, Index first_token) const;
  /// Where to add the block's squared gradient; absent unless it is a station.
  [[nodiscard]] Matrix gradient_squares(const Block& block) const;
  /// `output` is that of the fixed batch, after the step.
  Snapshot finish(Backend& backend, std::int64_t step, const Matrix& output) const;

 private:
  enum Measure : Index { norm_input, gradient, update };

  [[nodiscard]] Matrix norm_input_at(Index station) const;

  Matrix first_output_;
  Matrix difference_;
  Matrix norm_inputs_;
  /// [measure][station].
  Matrix squares_;
  /// From a block's number to its station's.
  std::map<Index, Index> places_;
  std::vector<Station> stations_;
};

}  // namespace deepnorm
