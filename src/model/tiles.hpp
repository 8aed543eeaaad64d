#pragma once

#include <algorithm>
#include <functional>
#include <utility>

#include "model/arena.hpp"
#include "model/graph.hpp"

namespace deepnorm {

/// A part of a weight matrix, in a buffer that a core's cache holds.
struct WeightTile {
  Index row = 0;
  Index column = 0;
  Matrix values{};

  /// The rows of an activation that the tile's rows give, and those that its columns take.
  [[nodiscard]] Matrix outputs(const Matrix& y) const { return rows_of(y, row, values.rows); }
  [[nodiscard]] Matrix inputs(const Matrix& x) const { return rows_of(x, column, values.columns); }

 private:
  static Matrix rows_of(const Matrix& m, Index first, Index count) {
    return m.absent() ? m : m.block(first, 0, count, m.columns);
  }
};

/// Walks a product with a wide matrix tile by tile, so that the matrix is never whole.
class Tiles {
 public:
  /// A strip is the tiles behind this many rows of the product, and is one thread's task.
  static constexpr Index strip = 96;
  /// A multiple of the depth at which the simd product adds to its result, so it has the same bits.
  static constexpr Index depth = 256;

  /// Each has a buffer in every trial's arena.
  static constexpr int most_threads = 32;

  /// With no threads, it takes no memory and is not to be used.
  Tiles(Arena& arena, int threads)
      : buffers_(arena.take(threads, padded_stride(depth) * padded_stride(strip))) {}

  explicit operator bool() const { return !buffers_.absent(); }
  static Index strips(Index rows) { return (rows + strip - 1) / strip; }

  /// Calls visit(backend, tile, is_first_of_its_strip), for W·x or for Wᵀ·x.
  template <class Visit>
  void for_each(Backend& backend, const Module& module, bool transposed, const Visit& visit) const {
    const Index rows = transposed ? module.columns : module.rows;
    const Index terms = transposed ? module.rows : module.columns;
    const auto walk_strip = [&](Index index, int thread, Backend& own) {
      for (Index term = 0; term < terms; term += depth) {
        std::pair start{index * strip, term};
        std::pair size{std::min(strip, rows - start.first), std::min(depth, terms - term)};
        if (transposed) {
          std::swap(start.first, start.second);
          std::swap(size.first, size.second);
        }
        const Matrix values =
            buffers_.view(thread * buffers_.stride, size.first, padded_stride(size.second));
        visit(own,
              WeightTile{start.first, start.second, values.block(0, 0, size.first, size.second)},
              term == 0);
      }
    };
    backend.run_tasks(strips(rows), static_cast<int>(buffers_.rows), std::cref(walk_strip));
  }

 private:
  Matrix buffers_;
};

}  // namespace deepnorm
