#include "model/sliced_passes.hpp"

#include <algorithm>

namespace deepnorm {

SlicedPasses::SlicedPasses(Arena& arena, const Network& network, Tape tape, Index slices)
    : network_(network), window_(tape == Tape::recent ? recent_blocks : 1) {
  const Dimensions& d = network.dimensions();
  const auto activation = [&] { return arena.take(d.shape.width, d.tokens()); };
  for (const Side side : network.sides()) {
    inputs[side] = activation();
    input_cotangents[side] = activation();
  }
  output = activation();
  output_cotangent = activation();
  for (Index slice = 0; slice < slices; ++slice) {
    const Index first = d.batch * slice / slices;
    slices_.emplace_back(arena, network.with_batch(d.batch * (slice + 1) / slices - first), tape,
                         first * d.sequence_length);
  }
}

void SlicedPasses::forward(Backend& backend, Weights& weights, const Visit& visit,
                           const Pause& pause) const {
  for (const Slice& slice : slices_) {
    for (const Side side : network_.sides()) {
      copy(backend, slice.passes.values().input(side), slice.part_of(inputs[side]));
    }
  }
  const Index window = window_ * window_;  // Nothing waits on these pauses, so they can be rarer.
  for (Index begin = 0; begin < network_.blocks(); begin += window) {
    const Index end = std::min(begin + window, network_.blocks());
    backend.run_tasks(std::ssize(slices_), static_cast<int>(slices_.size()),
                      [&](Index index, int /*thread*/, Backend& own) {
                        const Slice& slice = slices_[index];
                        slice.passes.forward(
                            own, weights,
                            [&](const Frame& frame) { visit(frame, slice.first_token); }, begin,
                            end);
                      });
    pause(begin, end);
  }
  for (const Slice& slice : slices_) {
    copy(backend, slice.part_of(output), slice.passes.values().output());
  }
}

void SlicedPasses::backward(Backend& backend, Weights& weights, const Pause& pause) const {
  for (const Slice& slice : slices_) {
    copy(backend, slice.passes.cotangents().output(), slice.part_of(output_cotangent));
  }
  for (Index end = network_.blocks(); end > 0; end -= window_) {
    const Index begin = std::max<Index>(end - window_, 0);
    backend.run_tasks(std::ssize(slices_), static_cast<int>(slices_.size()),
                      [&](Index index, int /*thread*/, Backend& own) {
                        slices_[index].passes.backward(
                            own, weights, [](const Frame&) {}, begin, end);
                      });
    pause(begin, end);
  }
  for (const Slice& slice : slices_) {
    for (const Side side : network_.sides()) {
      copy(backend, slice.part_of(input_cotangents[side]), slice.passes.cotangents().input(side));
    }
  }
}

template <class Pick>
Matrix SlicedPasses::gather(Backend& backend, const Matrix& buffer, Pick pick) const {
  const Matrix first = pick(slices_.front().passes);
  if (slices_.size() == 1) return first;
  const Matrix whole = buffer.view(0, first.rows, network_.dimensions().tokens());
  for (const Slice& slice : slices_) copy(backend, slice.part_of(whole), pick(slice.passes));
  return whole;
}

Matrix SlicedPasses::value(Backend& backend, const Matrix& buffer, const Block& block,
                           ValueId id) const {
  return gather(backend, buffer, [&](const Passes& own) { return own.values().at(block, id); });
}

Matrix SlicedPasses::cotangent(Backend& backend, const Matrix& buffer, const Block& block,
                               ValueId id) const {
  return gather(backend, buffer, [&](const Passes& own) { return own.cotangents().at(block, id); });
}

void SlicedPasses::prefetch(Backend& backend, const Block& block, const Module& module) const {
  for (const Slice& slice : slices_) {
    backend.prefetch(slice.passes.values().at(block, module.input));
    backend.prefetch(slice.passes.cotangents().at(block, module.output));
  }
}

}  // namespace deepnorm
