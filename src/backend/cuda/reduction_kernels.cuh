#pragma once

// Kernels whose threads sum together. None uses atomics, so the sums have a fixed order.

#include <cmath>

#include "backend/cuda/launch.cuh"

namespace deepnorm::gpu {

/// A thread's share of a block that covers a warp's width of columns, and all their rows.
class ColumnShare {
 public:
  static constexpr unsigned width = 32;

  static Index blocks_for(const Matrix& matrix) { return (matrix.columns + width - 1) / width; }

  __device__ explicit ColumnShare(const View& matrix)
      : column(Index{blockIdx.x} * width + threadIdx.x % width),
        first_row(threadIdx.x / width),
        // A thread beyond the last column has no rows, but still meets the others at each barrier.
        end_row(column < matrix.columns ? matrix.rows : 0),
        per_row_(1 / static_cast<float>(matrix.rows)) {}

  /// The column's mean, from each thread's sum over its own rows.
  __device__ float mean(float own_sum) const { return sum_across_block(own_sum, width) * per_row_; }

  static constexpr Index row_step = block_threads / width;
  const Index column;
  const Index first_row;
  const Index end_row;

 private:
  float per_row_;
};

struct Normalize {
  View out, inverse_deviation, x;
  bool centre;
  float epsilon;

  __device__ void operator()() const {
    const ColumnShare s(x);
    float sum = 0;
    for (Index r = s.first_row; r < s.end_row; r += s.row_step) sum += x(r, s.column);
    const float mean = centre ? s.mean(sum) : 0;
    float squares = 0;
    for (Index r = s.first_row; r < s.end_row; r += s.row_step) {
      squares += (x(r, s.column) - mean) * (x(r, s.column) - mean);
    }
    const float variance = s.mean(squares);
    const float factor = 1 / sqrtf(variance + epsilon) + 0 * variance;
    if (s.first_row == 0 && s.end_row > 0) inverse_deviation(0, s.column) = factor;
    for (Index r = s.first_row; r < s.end_row; r += s.row_step) {
      out(r, s.column) = (x(r, s.column) - mean) * factor;
    }
  }
};

struct NormalizeDerivative {
  View out, v, normalized, inverse_deviation, addend;
  bool centre;

  __device__ void operator()() const {
    const ColumnShare s(v);
    float sum = 0;
    float products = 0;
    for (Index r = s.first_row; r < s.end_row; r += s.row_step) {
      sum += v(r, s.column);
      products += v(r, s.column) * normalized(r, s.column);
    }
    const float mean = centre ? s.mean(sum) : 0;
    const float along = s.mean(products);
    for (Index r = s.first_row; r < s.end_row; r += s.row_step) {
      const float across = v(r, s.column) - mean - along * normalized(r, s.column);
      out(r, s.column) = across * inverse_deviation(0, s.column) + addend.or_zero(r, s.column);
    }
  }
};

/// Block b writes scale times its share of Σ x∘y, or of Σ x, plus any addend, to column b of
/// `sums`.
struct PartialDot {
  View sums;
  float scale;
  View x, y, addend;

  __device__ void operator()() const {
    const Index step = Index{gridDim.x} * block_threads;
    float sum = 0;
    for (Index i = Index{blockIdx.x} * block_threads + threadIdx.x; i < x.rows * x.columns;
         i += step) {
      const Index row = i / x.columns;
      const Index column = i % x.columns;
      sum += y.present() ? x(row, column) * y(row, column) : x(row, column);
    }
    const float whole = sum_across_block(sum, 1);
    if (threadIdx.x == 0) sums(0, blockIdx.x) = scale * whole + addend.or_zero(0, 0);
  }
};

/// One block for each trial.
struct CrossEntropy {
  View loss, gradient, logits, targets;
  float weight;

  __device__ void operator()() const {
    float sum = 0;
    for (Index c = threadIdx.x; c < logits.columns; c += block_threads) {
      float top = logits(0, c);
      for (Index r = 1; r < logits.rows; ++r) top = fmaxf(top, logits(r, c));
      float total = 0;
      float scored = 0;
      for (Index r = 0; r < logits.rows; ++r) {
        total += expf(logits(r, c) - top);
        scored += targets(r, c);
      }
      for (Index r = 0; r < logits.rows; ++r) {
        sum += targets(r, c) * (logf(total) - (logits(r, c) - top));
        gradient(r, c) = weight * (scored * expf(logits(r, c) - top) / total - targets(r, c));
      }
    }
    const float whole = sum_across_block(sum, 1);
    if (threadIdx.x == 0) loss(0, 0) = weight * whole;
  }
};

}  // namespace deepnorm::gpu
