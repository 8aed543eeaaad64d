#pragma once

// The CUDA back end includes this header, so it stays C++17.

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "backend/matrix.hpp"

namespace deepnorm {

/// scale·(op(a)·op(b) + bias) + addend_scale·addend. `bias` has one value for each row of the
/// result. `addend` may be the result itself.
struct Product {
  Matrix a{};
  Matrix b{};
  bool transpose_a = false;
  bool transpose_b = false;
  double scale = 1;
  Matrix bias{};
  Matrix addend{};
  double addend_scale = 1;
  /// Last, the result is multiplied by 0 wherever this is not positive. That is ReLU's derivative,
  /// or ReLU if this is the result itself.
  Matrix gate{};

  /// For assertions.
  [[nodiscard]] bool fits(const Matrix& out) const {
    const Index depth = transpose_a ? a.rows : a.columns;
    return (transpose_a ? a.columns : a.rows) == out.rows &&
           (transpose_b ? b.fits(out.columns, depth) : b.fits(depth, out.columns)) &&
           bias.fits(1, out.rows) && addend.fits(out.rows, out.columns) &&
           gate.fits(out.rows, out.columns);
  }
};

/// Names a stream of random numbers: see philox.hpp. Trial t of a batch is the run's trial
/// first_trial + t·trial_step, modulo trial_period.
struct RandomStream {
  std::uint64_t key = 0;
  std::uint32_t first_trial = 0;
  std::uint32_t trial_step = 1;
  /// A sweep repeats its trials for each learning rate.
  std::uint32_t trial_period = UINT32_MAX;
  /// For draw_normal: where the result lies in the stream's matrix. The row is a multiple of 8.
  Index first_row = 0;
  Index first_column = 0;
};

enum class Nonlinearity { relu, gelu, silu };

/// Multi-head attention's operands, each [head·size + feature][token], or their cotangents or
/// tangents. Key and value may have fewer heads, each of which then serves a group of query heads.
struct QueryKeyValue {
  Matrix query{};
  Matrix key{};
  Matrix value{};
};

struct Attention {
  QueryKeyValue inputs{};
  /// The softmax: heads·sequence_length packed rows of tokens, which the back end lays out.
  Matrix weights{};
  Index heads = 1;
  Index sequence_length = 1;
  bool causal = false;

  [[nodiscard]] Index head_size() const { return inputs.query.rows / heads; }
  /// The query heads that share a key.
  [[nodiscard]] Index group() const { return inputs.query.rows / inputs.key.rows; }
};

/// Rotary positions: in each head, features i and i + head_size/2 turn by angle(position, i).
struct Rotation {
  Index head_size = 2;
  Index sequence_length = 1;
  /// Of pair i, in radians for each position: ratio^i.
  double ratio = 1;
  /// −1 turns back, which is also the transpose.
  double direction = 1;
};

/// One step of Adam's moments. Each correction is 1/(1 − decay^step).
struct AdamStep {
  double first_decay = 0.9;
  double second_decay = 0.98;
  double first_correction = 1;
  double second_correction = 1;
  double epsilon = 1e-8;
  double learning_rate = 0;
};

/// An activation whose tokens are cut into several matrices.
using Slices = std::vector<Matrix>;
/// The simd back end's sums over tokens have the same bits for any cut at multiples of this.
inline constexpr Index slice_granule = 16;

using Memory = std::unique_ptr<void, void (*)(void*)>;

/// The kernels that a model is made of. Results come first in each signature. An elementwise
/// kernel's result may be one of its operands. A value that is not finite stays so. An object
/// serves one thread, and calls take effect in order.
class Backend {
 public:
  virtual ~Backend() = default;

  /// The spacing of its numbers near 1.
  [[nodiscard]] virtual double epsilon() const { return 0x1p-23; }

  /// Uninitialized elements. Throws std::bad_alloc or InputError.
  virtual Memory allocate(Index elements) = 0;
  /// The host's values are packed, [trial][row][column].
  virtual void upload(const Matrix& out, const double* values) = 0;
  virtual void download(double* values, const Matrix& in) = 0;

  /// Calls task(index, thread, backend) for each of `tasks`, on up to `threads` threads, and waits.
  /// This pays where kernels are too small to share one by one. A task must not throw.
  using Task = std::function<void(Index index, int thread, Backend&)>;
  virtual void run_tasks(Index tasks, int /*threads*/, const Task& task) {
    for (Index index = 0; index < tasks; ++index) task(index, 0, *this);
  }

  /// A hint that this memory is about to be used.
  virtual void prefetch(const Matrix& /*soon*/) {}

  virtual void fill(const Matrix& out, double value) = 0;
  virtual void draw_normal(const Matrix& out, const RandomStream& stream, double deviation) = 0;
  /// Each column is 0 but for a 1 in its row, unless that is negative. `rows` is [trial][column].
  virtual void upload_one_hot(const Matrix& out, const int* rows) {
    std::vector<double> values(static_cast<std::size_t>(out.trials * out.rows * out.columns));
    for (Index i = 0; i < out.trials * out.columns; ++i) {
      if (rows[i] >= 0)
        values[(i / out.columns * out.rows + rows[i]) * out.columns + i % out.columns] = 1;
    }
    upload(out, values.data());
  }
  /// Each column is 0 but for a 1 in a uniformly drawn row.
  virtual void draw_one_hot(const Matrix& out, const RandomStream& stream) = 0;

  virtual void multiply(const Matrix& out, const Product& product) = 0;
  /// a·x + b·y, where y may be absent.
  virtual void combine(const Matrix& out, double a, const Matrix& x, double b, const Matrix& y) = 0;
  /// x∘y + addend, which may be absent.
  virtual void hadamard(const Matrix& out, const Matrix& x, const Matrix& y,
                        const Matrix& addend) = 0;
  /// gain[row]·x + shift[row] + addend. The last two may be absent.
  virtual void scale_rows(const Matrix& out, const Matrix& x, const Matrix& gain,
                          const Matrix& shift, const Matrix& addend) = 0;
  /// The vector of scale·Σ x∘y over each row; of scale·Σ x if y is absent.
  /// `addend` may be absent.
  virtual void sum_rows(const Matrix& out, double scale, const Matrix& x, const Matrix& y,
                        const Matrix& addend) = 0;
  /// scale·x·yᵀ, which sums over the tokens of all slices.
  virtual void multiply_slices(const Matrix& out, double scale, const Slices& x, const Slices& y) {
    for (std::size_t i = 0; i < x.size(); ++i)
      multiply(out, {x[i], y[i], false, true, scale, {}, i == 0 ? Matrix{} : out});
  }
  /// sum_rows over all slices, from `first_row` on. y may be empty.
  virtual void sum_slices(const Matrix& out, double scale, const Slices& x, const Slices& y,
                          Index first_row, bool adds) {
    const auto rows_of = [&](const Matrix& m) {
      return m.block(first_row, 0, out.columns, m.columns);
    };
    for (std::size_t i = 0; i < x.size(); ++i)
      sum_rows(out, scale, rows_of(x[i]), y.empty() ? Matrix{} : rows_of(y[i]),
               adds || i > 0 ? out : Matrix{});
  }
  /// Adds scale·Σ x∘y to the 1 × 1 `total`.
  virtual void add_dot(const Matrix& total, double scale, const Matrix& x, const Matrix& y) = 0;

  /// Scales each column to a mean square of 1, after removing its mean if `centre` is set. The
  /// factors go to the single row `inverse_deviation`; one that overflows is NaN, not 0.
  virtual void normalize(const Matrix& out, const Matrix& inverse_deviation, const Matrix& x,
                         bool centre, double epsilon) = 0;
  /// normalize's Jacobian times v, plus an optional addend. The Jacobian is symmetric, so this
  /// serves both the backward and the tangent pass.
  virtual void normalize_derivative(const Matrix& out, const Matrix& v, const Matrix& normalized,
                                    const Matrix& inverse_deviation, bool centre,
                                    const Matrix& addend) = 0;

  virtual void activate(const Matrix& out, const Matrix& x, Nonlinearity kind) = 0;
  /// f′(x)∘v.
  virtual void activate_derivative(const Matrix& out, const Matrix& v, const Matrix& x,
                                   Nonlinearity kind) = 0;

  /// `out` must not be x.
  virtual void rotate(const Matrix& out, const Matrix& x, const Rotation& rotation) = 0;

  /// Also writes attention.weights, which the two derivatives read. `scratch` has their shape.
  virtual void attend(const Matrix& out, const Attention& attention) = 0;
  virtual void attend_backward(const QueryKeyValue& cotangents, const Matrix& out_cotangent,
                               const Attention& attention, const Matrix& scratch) = 0;
  virtual void attend_tangent(const Matrix& out_tangent, const QueryKeyValue& tangents,
                              const Attention& attention, const Matrix& scratch) = 0;

  /// Writes weight·Σ −targets∘log softmax(logits) to the 1 × 1 `loss`, and its gradient. A column
  /// of `targets` is one-hot, or all 0 for a token that is not scored.
  virtual void cross_entropy(const Matrix& loss, const Matrix& gradient, const Matrix& logits,
                             const Matrix& targets, double weight) = 0;

  /// Replaces g by g/(|g| + ε): what Adam's first step descends along.
  virtual void adam_first_direction(const Matrix& gradient, double epsilon) = 0;
  /// Updates both moments. Then subtracts learning_rate·m̂/(√v̂ + ε) from `weights`, or, if they are
  /// absent, replaces the gradient by m̂/(√v̂ + ε).
  virtual void adam_update(const Matrix& weights, const Matrix& first_moment,
                           const Matrix& second_moment, const Matrix& gradient,
                           const AdamStep& step) = 0;
  /// Writes the lower triangular L with L·Lᵀ = gram, and its inverse. Where a pivot is 0 or less,
  /// that column of L and row of the inverse are 0.
  virtual void cholesky(const Matrix& lower, const Matrix& inverse, const Matrix& gram) = 0;
  /// Multiplies x by √(wanted/own), two 1 × 1 sums of squares, unless either is 0.
  virtual void match_norm(const Matrix& x, const Matrix& wanted, const Matrix& own) = 0;
};

/// A matrix's values on the host, [trial][row][column].
inline std::vector<double> values_of(Backend& backend, const Matrix& matrix) {
  std::vector<double> values(
      static_cast<std::size_t>(matrix.trials * matrix.rows * matrix.columns));
  backend.download(values.data(), matrix);
  return values;
}

/// Packed values of `rows` rows, transposed: [token][feature] to [feature][token], or back.
inline std::vector<double> transposed(const std::vector<double>& values, Index rows) {
  const Index columns = static_cast<Index>(values.size()) / rows;
  std::vector<double> result(values.size());
  for (Index row = 0; row < rows; ++row) {
    for (Index column = 0; column < columns; ++column) {
      result[column * rows + row] = values[row * columns + column];
    }
  }
  return result;
}

}  // namespace deepnorm
