#pragma once

#include <vector>

#include "backend/backend.hpp"

namespace deepnorm {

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
