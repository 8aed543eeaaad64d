#include "backend/reference/reference.hpp"

#include <Eigen/Core>
#include <complex>
#include <limits>
#include <numbers>

#include "backend/host_backend.hpp"

namespace deepnorm {
namespace {

template <class Real>
class ReferenceBackend final : public HostBackend<Real> {
  using Array = Eigen::Array<Real, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  using View = Eigen::Map<Array, Eigen::Unaligned, Eigen::OuterStride<>>;
  using Row = Eigen::Array<Real, 1, Eigen::Dynamic>;

 public:
  void draw_normal(const Matrix& out, const RandomStream& stream, double deviation) override {
    for (Index t = 0; t < out.trials; ++t) {
      View result = at(out, t);
      for (Index top = 0; top < out.rows; top += philox::rows_per_counter) {
        for (Index column = 0; column < out.columns; ++column) {
          const philox::Words words = philox::words_for(
              stream.key, this->trial_of(stream, t),
              (stream.first_row + top) / philox::rows_per_counter, stream.first_column + column);
          Real normals[philox::rows_per_counter];
          for (int i = 0; i < 4; ++i) {
            philox::normal_pair(words.at[i], normals[2 * i], normals[2 * i + 1]);
          }
          for (Index row = top; row < std::min(out.rows, top + philox::rows_per_counter); ++row) {
            result(row, column) = real(deviation) * normals[row - top];
          }
        }
      }
    }
  }

  void multiply(const Matrix& out, const Product& p) override {
    assert(p.fits(out));
    for (Index t = 0; t < out.trials; ++t) {
      Array result = times(operand(p.a, t, p.transpose_a), operand(p.b, t, p.transpose_b));
      if (!p.bias.absent()) result.colwise() += at(p.bias, t).row(0).transpose();
      store(out, t, real(p.scale) * result, p.addend, p.addend_scale);
    }
    if (!p.gate.absent()) activate_derivative(out, out, p.gate, Nonlinearity::relu);
  }

  void combine(const Matrix& out, double a, const Matrix& x, double b, const Matrix& y) override {
    for (Index t = 0; t < out.trials; ++t) store(out, t, real(a) * at(x, t), y, b);
  }

  void hadamard(const Matrix& out, const Matrix& x, const Matrix& y,
                const Matrix& addend) override {
    for (Index t = 0; t < out.trials; ++t) store(out, t, at(x, t) * at(y, t), addend);
  }

  void scale_rows(const Matrix& out, const Matrix& x, const Matrix& gain, const Matrix& shift,
                  const Matrix& addend) override {
    for (Index t = 0; t < out.trials; ++t) {
      Array result = at(x, t).colwise() * at(gain, t).row(0).transpose();
      if (!shift.absent()) result.colwise() += at(shift, t).row(0).transpose();
      store(out, t, result, addend);
    }
  }

  void sum_rows(const Matrix& out, double scale, const Matrix& x, const Matrix& y,
                const Matrix& addend) override {
    for (Index t = 0; t < out.trials; ++t) {
      Array terms = at(x, t);
      if (!y.absent()) terms *= at(y, t);
      store(out, t, real(scale) * terms.rowwise().sum().transpose(), addend);
    }
  }

  void add_dot(const Matrix& total, double scale, const Matrix& x, const Matrix& y) override {
    for (Index t = 0; t < x.trials; ++t) {
      const Array terms = at(x, t) * at(y, t);
      at(total, t)(0, 0) += real(scale * terms.template cast<double>().sum());
    }
  }

  void normalize(const Matrix& out, const Matrix& inverse_deviation, const Matrix& x, bool centre,
                 double epsilon) override {
    for (Index t = 0; t < out.trials; ++t) {
      const Array z = centred(at(x, t), centre);
      const Row variance = column_sums(z * z) / real(z.rows());
      const Row factor = 1 / (variance + real(epsilon)).sqrt() + 0 * variance;
      at(inverse_deviation, t).row(0) = factor;
      at(out, t) = z.rowwise() * factor;
    }
  }

  void normalize_derivative(const Matrix& out, const Matrix& v, const Matrix& normalized,
                            const Matrix& inverse_deviation, bool centre,
                            const Matrix& addend) override {
    for (Index t = 0; t < out.trials; ++t) {
      const Array y = at(normalized, t);
      const Row along = column_sums(y * at(v, t)) / real(y.rows());
      const Array across = centred(at(v, t), centre) - y.rowwise() * along;
      const Row factor = at(inverse_deviation, t).row(0);
      store(out, t, across.rowwise() * factor, addend);
    }
  }

  void activate(const Matrix& out, const Matrix& x, Nonlinearity kind) override {
    for (Index t = 0; t < out.trials; ++t) {
      at(out, t) = at(x, t).unaryExpr([kind](Real z) { return z * gate(z, kind); });
    }
  }

  void activate_derivative(const Matrix& out, const Matrix& v, const Matrix& x,
                           Nonlinearity kind) override {
    const auto slope = [kind](Real z) { return gate(z, kind) + z * gate_slope(z, kind); };
    for (Index t = 0; t < out.trials; ++t) at(out, t) = at(v, t) * at(x, t).unaryExpr(slope);
  }

  void rotate(const Matrix& out, const Matrix& x, const Rotation& r) override {
    const Index half = r.head_size / 2;
    for (Index column = 0; column < out.columns; ++column) {
      for (Index pair = 0; pair < half; ++pair) {
        const double angle =
            r.direction * static_cast<double>(column % r.sequence_length) * std::pow(r.ratio, pair);
        const std::complex<Real> turn(std::polar(1.0, angle));
        for (Index t = 0; t < out.trials; ++t) {
          for (Index row = pair; row < out.rows; row += r.head_size) {
            const auto z = turn * std::complex(at(x, t)(row, column), at(x, t)(row + half, column));
            at(out, t)(row, column) = z.real();
            at(out, t)(row + half, column) = z.imag();
          }
        }
      }
    }
  }

  void attend(const Matrix& out, const Attention& a) override {
    for_each_head(a, [&](const Head& h) {
      Array scores = h.scale * times(h.shared(a.inputs.key).transpose(), h.of(a.inputs.query));
      for (Index key = 1; a.causal && key < scores.rows(); ++key) {
        scores.row(key).head(key) = -std::numeric_limits<Real>::infinity();
      }
      h.weights(a.weights) = softmax(scores);
      h.of(out) = times(h.shared(a.inputs.value), h.weights(a.weights));
    });
  }

  void attend_backward(const QueryKeyValue& cotangents, const Matrix& out_cotangent,
                       const Attention& a, const Matrix& /*scratch*/) override {
    this->fill(cotangents.key, 0);
    this->fill(cotangents.value, 0);
    for_each_head(a, [&](const Head& h) {
      const Array weights = h.weights(a.weights);
      const Array upstream = h.of(out_cotangent);
      const Array scores =
          h.scale *
          softmax_derivative(weights, times(h.shared(a.inputs.value).transpose(), upstream));
      h.shared(cotangents.value) += times(upstream, weights.transpose());
      h.of(cotangents.query) = times(h.shared(a.inputs.key), scores);
      h.shared(cotangents.key) += times(h.of(a.inputs.query), scores.transpose());
    });
  }

  void attend_tangent(const Matrix& out_tangent, const QueryKeyValue& tangents, const Attention& a,
                      const Matrix& /*scratch*/) override {
    for_each_head(a, [&](const Head& h) {
      const Array weights = h.weights(a.weights);
      const Array scores =
          h.scale * (times(h.shared(tangents.key).transpose(), h.of(a.inputs.query)) +
                     times(h.shared(a.inputs.key).transpose(), h.of(tangents.query)));
      h.of(out_tangent) = times(h.shared(tangents.value), weights) +
                          times(h.shared(a.inputs.value), softmax_derivative(weights, scores));
    });
  }

  void cross_entropy(const Matrix& loss, const Matrix& gradient, const Matrix& logits,
                     const Matrix& targets, double weight) override {
    for (Index t = 0; t < logits.trials; ++t) {
      const Array shifted = below_maximum(at(logits, t));
      const Array wanted = at(targets, t);
      const Row log_total = column_sums(exp(shifted)).log();
      at(loss, t)(0, 0) = -real(weight) * (wanted * (shifted.rowwise() - log_total)).sum();
      at(gradient, t) = real(weight) * (softmax(shifted).rowwise() * column_sums(wanted) - wanted);
    }
  }

  void adam_first_direction(const Matrix& gradient, double epsilon) override {
    for (Index t = 0; t < gradient.trials; ++t) {
      at(gradient, t) /= at(gradient, t).abs() + real(epsilon);
    }
  }

  void adam_update(const Matrix& weights, const Matrix& first_moment, const Matrix& second_moment,
                   const Matrix& gradient, const AdamStep& step) override {
    for (Index t = 0; t < gradient.trials; ++t) {
      View g = at(gradient, t);
      View m = at(first_moment, t);
      View v = at(second_moment, t);
      m = real(step.first_decay) * m + real(1 - step.first_decay) * g;
      v = real(step.second_decay) * v + real(1 - step.second_decay) * g * g;
      const Array direction = real(step.first_correction) * m /
                              ((real(step.second_correction) * v).sqrt() + real(step.epsilon));
      if (weights.absent()) {
        g = direction;
      } else {
        at(weights, t) -= real(step.learning_rate) * direction;
      }
    }
  }

  // Column by column, as elimination: the same row operations turn the identity into the inverse.
  void cholesky(const Matrix& lower, const Matrix& inverse, const Matrix& gram) override {
    this->fill(lower, 0);
    for (Index t = 0; t < gram.trials; ++t) {
      Array rest = at(gram, t);
      View undo = at(inverse, t);
      undo.matrix().setIdentity();
      for (Index j = 0; j < gram.rows; ++j) {
        const Real factor = rest(j, j) <= 0 ? 0 : 1 / std::sqrt(rest(j, j));
        rest.row(j) *= factor;
        undo.row(j) *= factor;
        for (Index i = j; i < gram.rows; ++i) {
          at(lower, t)(i, j) = rest(j, i);
          if (i == j) continue;
          rest.row(i) -= rest(j, i) * rest.row(j);
          undo.row(i) -= rest(j, i) * undo.row(j);
        }
      }
    }
  }

  void match_norm(const Matrix& x, const Matrix& wanted, const Matrix& own) override {
    for (Index t = 0; t < x.trials; ++t) {
      const Real target = at(wanted, t)(0, 0);
      const Real present = at(own, t)(0, 0);
      if (target != 0 && present != 0) at(x, t) *= std::sqrt(target) / std::sqrt(present);
    }
  }

 private:
  /// One head of one sequence.
  struct Head {
    Index trial, head, sequence, width, length, group;
    Real scale;

    [[nodiscard]] View of(const Matrix& matrix) const {
      return at(matrix.block(head * width, sequence * length, width, length), trial);
    }
    /// Of a key or a value.
    [[nodiscard]] View shared(const Matrix& matrix) const {
      return at(matrix.block(head / group * width, sequence * length, width, length), trial);
    }
    [[nodiscard]] View weights(const Matrix& matrix) const {
      return at(matrix.block(head * length, sequence * length, length, length), trial);
    }
  };

  template <class Visit>
  static void for_each_head(const Attention& a, Visit visit) {
    const Matrix& query = a.inputs.query;
    const Index width = a.head_size();
    for (Index t = 0; t < query.trials; ++t) {
      for (Index head = 0; head < a.heads; ++head) {
        for (Index sequence = 0; sequence < query.columns / a.sequence_length; ++sequence) {
          visit(Head{t, head, sequence, width, a.sequence_length, a.group(),
                     1 / std::sqrt(real(width))});
        }
      }
    }
  }

  template <class Number>
  static Real real(Number value) {
    return static_cast<Real>(value);
  }

  static View at(const Matrix& matrix, Index trial) {
    return {matrix.data<Real>(trial), matrix.rows, matrix.columns,
            Eigen::OuterStride<>(matrix.stride)};
  }

  static Array operand(const Matrix& matrix, Index trial, bool transposed) {
    return transposed ? Array(at(matrix, trial).transpose()) : Array(at(matrix, trial));
  }

  static void store(const Matrix& out, Index trial, Array value, const Matrix& addend,
                    double addend_scale = 1) {
    if (!addend.absent()) value += real(addend_scale) * at(addend, trial);
    at(out, trial) = value;
  }

  static Array times(const Array& a, const Array& b) { return (a.matrix() * b.matrix()).array(); }
  static Row column_sums(const Array& x) { return x.colwise().sum(); }

  static Array centred(Array x, bool centre) {
    if (centre) x.rowwise() -= Row(column_sums(x) / real(x.rows()));
    return x;
  }

  /// Eigen's own exp clamps its argument, and so does not give 0 at −∞.
  static Array exp(const Array& x) {
    return x.unaryExpr([](Real z) { return std::exp(z); });
  }
  static Array below_maximum(const Array& x) { return x.rowwise() - Row(x.colwise().maxCoeff()); }

  /// Over each column.
  static Array softmax(const Array& scores) {
    const Array raised = exp(below_maximum(scores));
    return raised.rowwise() / column_sums(raised);
  }

  static Array softmax_derivative(const Array& weights, const Array& v) {
    return weights * (v.rowwise() - column_sums(weights * v));
  }

  /// Each activation is z·gate(z).
  static Real gate(Real z, Nonlinearity kind) {
    if (kind == Nonlinearity::relu) return z > 0 ? 1 : 0;
    if (kind == Nonlinearity::gelu) return std::erfc(-z / std::numbers::sqrt2_v<Real>) / 2;
    return 1 / (1 + std::exp(-z));
  }

  static Real gate_slope(Real z, Nonlinearity kind) {
    if (kind == Nonlinearity::relu) return 0;
    if (kind == Nonlinearity::silu) return gate(z, kind) * gate(-z, kind);
    return std::exp(-z * z / 2) / std::sqrt(2 * std::numbers::pi_v<Real>);
  }
};

}  // namespace

std::unique_ptr<Backend> make_reference_backend(Precision precision) {
  if (precision == Precision::float64) return std::make_unique<ReferenceBackend<double>>();
  return std::make_unique<ReferenceBackend<float>>();
}

}  // namespace deepnorm
