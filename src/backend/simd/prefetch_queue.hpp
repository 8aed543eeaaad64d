#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "backend/simd/tile.hpp"

namespace deepnorm::simd {

/// Memory that is about to be used. The matrix product fetches a little of it with each term, so a
/// tape streams in from main memory while the multipliers work, not while they wait.
class PrefetchQueue {
 public:
  void add(const float* first, Index floats) {
    // More than this would push the work at hand out of a core's cache.
    constexpr Index most_floats = 48 * 1024;
    if (floats > most_floats) return;
    if (added_ - taken_ == spans_.size()) ++taken_;
    spans_[added_++ % spans_.size()] = {first, first + floats};
  }

  /// The start of the next `floats` to fetch, or null. They may run past the span's end.
  const float* take(Index floats) {
    if (taken_ == added_) return nullptr;
    Span& span = spans_[taken_ % spans_.size()];
    const float* first = span.next;
    span.next += std::min(floats, span.end - span.next);
    if (span.next == span.end) ++taken_;
    return first;
  }

 private:
  struct Span {
    const float* next;
    const float* end;
  };

  std::array<Span, 16> spans_{};
  std::size_t added_ = 0;
  std::size_t taken_ = 0;
};

}  // namespace deepnorm::simd
