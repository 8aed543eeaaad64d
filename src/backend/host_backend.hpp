#pragma once

#include <algorithm>
#include <cstddef>
#include <limits>

#include "backend/backend.hpp"
#include "backend/philox.hpp"

namespace deepnorm {

/// Aligned for any vector, and in huge pages where the system has them.
Memory allocate_host(std::size_t bytes);

/// What the CPU back ends share: their memory, and the kernels with no arithmetic.
template <class Real>
class HostBackend : public Backend {
 public:
  [[nodiscard]] double epsilon() const final { return std::numeric_limits<Real>::epsilon(); }

  Memory allocate(Index elements) final {
    return allocate_host(static_cast<std::size_t>(elements) * sizeof(Real));
  }

  void upload(const Matrix& out, const double* values) final {
    for_each_row(out, [&](Real* row) {
      for (Index i = 0; i < out.columns; ++i) row[i] = static_cast<Real>(*values++);
    });
  }

  void download(double* values, const Matrix& in) final {
    for_each_row(in, [&](const Real* row) { values = std::copy_n(row, in.columns, values); });
  }

  void fill(const Matrix& out, double value) final {
    // As a constant, 0 compiles to memset, which is several times as fast as the loop.
    if (value == 0)
      return for_each_row(out, [&](Real* row) { std::fill_n(row, out.columns, Real{0}); });
    for_each_row(out, [&](Real* row) { std::fill_n(row, out.columns, static_cast<Real>(value)); });
  }

  void upload_one_hot(const Matrix& out, const int* rows) final {
    fill(out, 0);
    for (Index trial = 0; trial < out.trials; ++trial) {
      for (Index column = 0; column < out.columns; ++column, ++rows) {
        if (*rows >= 0) out.data<Real>(trial)[*rows * out.stride + column] = 1;
      }
    }
  }

  void draw_one_hot(const Matrix& out, const RandomStream& stream) final {
    fill(out, 0);
    for (Index trial = 0; trial < out.trials; ++trial) {
      for (Index column = 0; column < out.columns; ++column) {
        const Index row =
            philox::uniform_index(stream.key, trial_of(stream, trial), column, out.rows);
        out.data<Real>(trial)[row * out.stride + column] = 1;
      }
    }
  }

 protected:
  static std::uint32_t trial_of(const RandomStream& stream, Index trial) {
    return (stream.first_trial + static_cast<std::uint32_t>(trial) * stream.trial_step) %
           stream.trial_period;
  }

 private:
  template <class Visit>
  static void for_each_row(const Matrix& matrix, Visit visit) {
    for (Index trial = 0; trial < matrix.trials; ++trial) {
      for (Index row = 0; row < matrix.rows; ++row) {
        visit(matrix.data<Real>(trial) + row * matrix.stride);
      }
    }
  }
};

}  // namespace deepnorm
