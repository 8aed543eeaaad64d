#include "model/sliced_passes.hpp"

#include <algorithm>
#include <atomic>
#include <numeric>

namespace deepnorm {

SlicedPasses::SlicedPasses(Arena& arena, const Network& network, Tape tape, Index slices,
                           int threads)
    : network_(network), window_(tape == Tape::recent ? window_blocks : 1), threads_(threads) {
  assert(threads == 1 || tape == Tape::recent);
  const Dimensions& d = network.dimensions();
  const auto activation = [&] { return arena.take(d.shape.width, d.tokens()); };
  for (const Side side : network.sides()) {
    inputs[side] = activation();
    input_cotangents[side] = activation();
  }
  output = activation();
  output_cotangent = activation();
  const Index unit = slice_granule / std::gcd(slice_granule, d.sequence_length);
  const Index units = (d.batch + unit - 1) / unit;
  slices = std::min(slices, units);
  for (Index slice = 0; slice < slices; ++slice) {
    const Index first = units * slice / slices * unit;
    const Index end = std::min(d.batch, units * (slice + 1) / slices * unit);
    slices_.emplace_back(arena, network.with_batch(end - first), tape, threads,
                         first * d.sequence_length);
  }
}

template <class Work, class Spare>
void SlicedPasses::pipeline(Backend& backend, bool is_downward, const Pause& pause,
                            const Work& work, const Spare& get_ahead) const {
  const Index windows = (network_.blocks() + window_ - 1) / window_;
  const auto window_at = [&](Index turn) { return is_downward ? windows - 1 - turn : turn; };
  const auto end_of = [&](Index window) {
    return std::min((window + 1) * window_, network_.blocks());
  };
  for (Index tick = 0; tick < windows + threads_ - 1; ++tick) {
    alignas(128) std::atomic<int> at_work = threads_;
    const auto own_stage = [&](Index owner, int thread, Backend& own) {
      for (Index stage = 0; stage < threads_ && stage <= tick; ++stage) {
        const Index window = window_at(tick - stage);
        if (tick - stage >= windows || window % threads_ != owner) continue;
        const Turn turn{window * window_, end_of(window), stage, thread, own};
        work(turn);
        for (--at_work; at_work > 0;) {
          if (!get_ahead(turn)) break;
        }
        return;
      }
      --at_work;
    };
    backend.run_tasks(threads_, threads_, std::cref(own_stage));
    if (const Index done = tick + 1 - threads_; done >= 0)
      pause(window_at(done) * window_, end_of(window_at(done)));
  }
}

void SlicedPasses::forward(Backend& backend, Weights& weights, const Visit& visit,
                           const Pause& pause) const {
  for (const Slice& slice : slices_) {
    for (const Side side : network_.sides()) {
      copy(backend, slice.passes.values().input(side), slice.part_of(inputs[side]));
    }
  }
  const Index slices = std::ssize(slices_);
  const auto work = [&](const Turn& turn) {
    for (Index i = turn.stage; i < slices; i += threads_) {
      // The window's next slice, in this stage or else in the next.
      const Index later = i + threads_ < slices       ? i + threads_
                          : turn.stage + 1 < threads_ ? turn.stage + 1
                                                      : slices;
      for (Index number = turn.begin; number < turn.end; ++number) {
        if (number + 1 < turn.end) {
          slices_[i].passes.prefetch(turn.backend, weights, number + 1, Fetch::weights);
        } else if (later < slices) {
          slices_[later].passes.prefetch(turn.backend, weights, turn.begin,
                                         turn.begin < number ? Fetch::weights : Fetch::tape);
        } else {
          slices_[0].passes.prefetch(turn.backend, weights, turn.begin + window_ * threads_,
                                     Fetch::weights);
        }
        const Frame frame = slices_[i].frame(turn.backend, weights, number);
        slices_[i].passes.forward(frame);
        visit(frame, slices_[i].first_token);
      }
    }
  };
  pipeline(backend, false, pause, work, [](const Turn&) { return false; });
  for (const Slice& slice : slices_) {
    copy(backend, slice.part_of(output), slice.passes.values().output());
  }
}

void SlicedPasses::backward(Backend& backend, Weights& weights, const Update& update,
                            const Pause& pause) const {
  for (const Slice& slice : slices_) {
    copy(backend, slice.passes.cotangents().output(), slice.part_of(output_cotangent));
  }
  // The update takes about as long as the pass, so each gets half of the stages.
  const Index slices = std::ssize(slices_);
  const Index passing = std::min<Index>(slices, (threads_ + 1) / 2);
  const Index updating = std::max<Index>(threads_ - passing, 1);
  // For each owner, how many blocks of its window have had their update.
  struct alignas(128) Count {
    Index blocks = 0;
  };
  std::vector<Count> counts(threads_);
  const auto updated = [&](const Turn& turn) -> Index& {
    return counts[turn.begin / window_ % threads_].blocks;
  };
  const auto update_one = [&](const Turn& turn) {
    if (turn.stage + 1 < passing || turn.begin + updated(turn) == turn.end) return false;
    update(network_.block(turn.begin + updated(turn)++), turn.thread, turn.backend);
    return true;
  };
  const auto work = [&](const Turn& turn) {
    for (Index number = turn.end - 1; turn.stage < passing && number >= turn.begin; --number) {
      for (Index i = turn.stage; i < slices; i += passing) {
        if (i + passing < slices) {
          slices_[i + passing].passes.prefetch(turn.backend, weights, number, Fetch::tape);
        } else if (number > turn.begin || threads_ == 1) {
          slices_[turn.stage].passes.prefetch(turn.backend, weights, number - 1, Fetch::weights);
        }
        slices_[i].passes.backward(slices_[i].frame(turn.backend, weights, number));
      }
    }
    if (turn.stage == 0) updated(turn) = 0;
    const Index shares = turn.stage + 1 - (threads_ - updating);
    while (updated(turn) < (turn.end - turn.begin) * shares / updating) update_one(turn);
    if (turn.stage > 0 && turn.stage + 1 == threads_)
      slices_[0].passes.prefetch(turn.backend, weights, turn.begin - window_ * (threads_ - 1) - 1,
                                 Fetch::weights);
  };
  pipeline(backend, true, pause, work, update_one);
  for (const Slice& slice : slices_) {
    for (const Side side : network_.sides()) {
      copy(backend, slice.part_of(input_cotangents[side]), slice.passes.cotangents().input(side));
    }
  }
}

void SlicedPasses::operands(const Block& block, const Module& module, Slices& x, Slices& dy) const {
  x.clear();
  dy.clear();
  for (const Slice& slice : slices_) {
    x.push_back(slice.passes.values().at(block, module.input));
    dy.push_back(slice.passes.cotangents().at(block, module.output));
  }
}

void SlicedPasses::prefetch(Backend& backend, const Block& block, const Module& module) const {
  for (const Slice& slice : slices_) {
    backend.prefetch(slice.passes.values().at(block, module.input));
    backend.prefetch(slice.passes.cotangents().at(block, module.output));
  }
}

}  // namespace deepnorm
