// The matrix product.
// Compiled once for each instruction set, so the include guard toggles.
#if defined(DEEPNORM_SIMD_PRODUCT) == defined(HWY_TARGET_TOGGLE)
#ifdef DEEPNORM_SIMD_PRODUCT
#undef DEEPNORM_SIMD_PRODUCT
#else
#define DEEPNORM_SIMD_PRODUCT
#endif

#include "backend/simd/prefetch_queue.hpp"
#include "backend/simd/vector-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace deepnorm::simd::HWY_NAMESPACE {

/// A Product for one trial. Element (row, k) of the left factor is a[row·a_row + k·a_depth].
struct TileProduct {
  const float* a = nullptr;
  Index a_row = 0;
  Index a_depth = 0;
  Index depth = 0;
  Tile b{};
  bool transpose_b = false;
  float scale = 1;
  const float* bias = nullptr;
  Tile addend{};
  float addend_scale = 1;
  Tile gate{};
  PrefetchQueue* prefetches = nullptr;
  /// The sums start from the result, and not from 0.
  bool resumes = false;
};

inline TileProduct product_of(const Tile& a, bool transpose_a, const Tile& b, bool transpose_b) {
  return {.a = a.data,
          .a_row = transpose_a ? 1 : a.stride,
          .a_depth = transpose_a ? a.stride : 1,
          .depth = transpose_a ? a.rows : a.columns,
          .b = b,
          .transpose_b = transpose_b};
}

/// Six rows of this many vectors fill the registers: 24 sums of 32, or 12 of 16.
constexpr int panel_vectors = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM ? 4 : 2;
/// The part of b that stays in the cache while all of a passes by. The depth of a block fixes the
/// order of the additions, so it must not depend on how threads split the result.
constexpr Index block_depth = 128;
constexpr Index block_columns = 64;

HWY_INLINE Vector where_positive(Vector gate, Vector v) {
  return hn::IfThenElse(hn::Gt(gate, zeros()), v, poison(v));
}

/// Sums Rows × Vectors of the result in registers. The left factor is only ever broadcast, so
/// weights need no packing in either direction.
template <int Rows, int Vectors, class Access>
HWY_INLINE void multiply_in_registers(const Tile& out, const TileProduct& p, Index row,
                                      Access first) {
  // A little with each term, since a burst would hold up the loads behind it. At two thirds of this
  // pace, the queue falls behind the work, and then fetches what is no longer needed.
  constexpr Index pace = (Vectors * lanes + 1) / 2;
  const float* soon = p.prefetches == nullptr ? nullptr : p.prefetches->take(pace * p.depth);
  const Index soon_step = soon == nullptr ? 0 : pace;
  if (soon == nullptr) soon = p.a;
  Vector sums[Rows][Vectors];
  // Each step takes all sums, so that the tests are not repeated for each. `line` moves down to
  // each sum's row. It is a copy, since a vector store may alias anything that a reference reaches.
  const auto for_each_sum = [&](Tile line, const auto& visit) HWY_ATTR
      __attribute__((always_inline)) {
    line.data = line.at(row, first.column);
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        Access access = first;
        access.column = v * lanes;
        visit(sums[r][v], access, line, r);
      }
      line.data += line.stride;
    }
  };
  if (p.resumes) {
    for_each_sum(out, [](Vector& sum, Access at, const Tile& line, int)
                          HWY_ATTR { sum = at.load(line, 0); });
  } else {
    for_each_sum(out, [](Vector& sum, Access, const Tile&, int) HWY_ATTR { sum = zeros(); });
  }
  const Index a_row = p.a_row;
  const Index a_depth = p.a_depth;
  const Index b_stride = p.b.stride;
  const float* a = p.a + row * a_row;
  const float* b = p.b.at(0, first.column);
  assert(p.depth > 0);
  Index k = p.depth;
  do {
    for (Index i = 0; i < pace; i += line_floats) __builtin_prefetch(soon + i, 0, 2);
    Vector right[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) right[v] = hn::LoadU(floats, b + v * lanes);
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const Vector left = splat(a[r * a_row]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[r][v] = hn::MulAdd(left, right[v], sums[r][v]);
    }
    a += a_depth;
    b += b_stride;
    soon += soon_step;
  } while (--k > 0);
  if (p.bias != nullptr)
    for_each_sum(out, [bias = p.bias + row](Vector& sum, Access, const Tile&, int r)
                          HWY_ATTR { sum = hn::Add(sum, splat(bias[r])); });
  if (p.scale != 1) {
    for_each_sum(out, [scale = splat(p.scale)](Vector& sum, Access, const Tile&, int)
                          HWY_ATTR { sum = hn::Mul(sum, scale); });
  }
  if (p.addend) {
    for_each_sum(p.addend,
                 [scale = splat(p.addend_scale)](Vector& sum, Access at, const Tile& line, int)
                     HWY_ATTR { sum = hn::MulAdd(at.load(line, 0), scale, sum); });
  }
  if (p.gate.data == out.data) {
    for_each_sum(out, [](Vector& sum, Access, const Tile&, int)
                          HWY_ATTR { sum = where_positive(sum, sum); });
  } else if (p.gate) {
    for_each_sum(p.gate, [](Vector& sum, Access at, const Tile& line, int)
                             HWY_ATTR { sum = where_positive(at.load(line, 0), sum); });
  }
  for_each_sum(
      out, [](Vector& sum, Access at, const Tile& line, int) HWY_ATTR { at.store(line, 0, sum); });
}

/// Asks for the left factor's rows before they are needed. The hardware does not foresee short
/// runs, and a wide matrix does not fit a core's own caches.
HWY_INLINE void prefetch_rows(const TileProduct& p, Index row) {
  if (p.a_depth == 1) {
    for (Index r = row; r < row + 6; ++r) {
      for (Index k = 0; k < p.depth; k += line_floats) __builtin_prefetch(p.a + r * p.a_row + k);
    }
  } else if (row % line_floats < 6) {
    for (Index k = 0; k < p.depth; ++k) __builtin_prefetch(p.a + row + k * p.a_depth, 0, 2);
  }
}

/// The `rows`, of which there are a multiple of Rows, in panels from `first` to the column `end`.
template <int Rows, int Vectors, class Access>
HWY_NOINLINE void multiply_panels(const Tile& out, const TileProduct& p, Range rows, Access first,
                                  Index end) {
  constexpr Index rows_ahead = 18;
  const bool is_large =
      Rows == 6 && (out.rows > block_depth || std::max(p.a_row, p.a_depth) > block_depth);
  for (Index row = rows.begin; row < rows.end; row += Rows) {
    if (is_large && row + rows_ahead + 6 <= out.rows) prefetch_rows(p, row + rows_ahead);
    for (Access at = first; at.column < end; at.column += Vectors * lanes)
      multiply_in_registers<Rows, Vectors>(out, p, row, at);
  }
}

/// All rows of those panels, Rows at a time as far as that goes.
template <int Rows, int Vectors, class Access>
HWY_INLINE void multiply_rows(const Tile& out, const TileProduct& p, Access first, Index end) {
  if (first.column >= end) return;
  Index tall = out.rows / Rows * Rows;
  // Eight rows are better split as four and four, since two leave the multipliers waiting.
  if (Rows == 6 && tall > 0 && tall + 2 == out.rows) tall -= Rows;
  const Index fours = tall + (out.rows - tall) / 4 * 4;
  if (tall > 0) multiply_panels<Rows, Vectors>(out, p, {0, tall}, first, end);
  if (fours > tall) multiply_panels<4, Vectors>(out, p, {tall, fours}, first, end);
  if (out.rows > fours) multiply_panels<1, Vectors>(out, p, {fours, out.rows}, first, end);
}

/// One block. `p.b` is not transposed, and can be read in whole vectors.
inline void multiply_block(const Tile& out, const TileProduct& p) {
  const auto whole = [&](Index vectors) { return out.columns - out.columns % (vectors * lanes); };
  multiply_rows<6, panel_vectors>(out, p, WholeVector{0}, whole(panel_vectors));
  if constexpr (panel_vectors > 2)
    multiply_rows<8, 2>(out, p, WholeVector{whole(panel_vectors)}, whole(2));
  multiply_rows<8, 1>(out, p, WholeVector{whole(2)}, whole(1));
  multiply_rows<8, 1>(out, p, PartVector{whole(1), out.columns - whole(1)}, out.columns);
}

/// By value, so that the compiler knows that no store changes the tiles.
inline void transpose(Tile out, Tile in) {
  Index done_rows = 0;
  Index done_columns = 0;
#if HWY_TARGET != HWY_SCALAR
  // Each half of a vector turns its own 4 × 4 square.
  constexpr Index height = std::min<Index>(lanes, 8);
  const hn::FixedTag<float, height> column_of;
  const auto load = [&](Index row, Index column) HWY_ATTR {
    const hn::Full128<float> quad;
#if HWY_MAX_BYTES > 16
    return hn::Combine(column_of, hn::LoadU(quad, in.at(row + 4, column)),
                       hn::LoadU(quad, in.at(row, column)));
#else
    return hn::LoadU(quad, in.at(row, column));
#endif
  };
  done_rows = in.rows / height * height;
  done_columns = in.columns / 4 * 4;
  for (Index row = 0; row < done_rows; row += height) {
    for (Index column = 0; column < done_columns; column += 4) {
      const auto a = load(row, column);
      const auto b = load(row + 1, column);
      const auto c = load(row + 2, column);
      const auto d = load(row + 3, column);
      const auto low_ac = hn::InterleaveLower(column_of, a, c);
      const auto low_bd = hn::InterleaveLower(column_of, b, d);
      const auto high_ac = hn::InterleaveUpper(column_of, a, c);
      const auto high_bd = hn::InterleaveUpper(column_of, b, d);
      hn::StoreU(hn::InterleaveLower(column_of, low_ac, low_bd), column_of, out.at(column, row));
      hn::StoreU(hn::InterleaveUpper(column_of, low_ac, low_bd), column_of,
                 out.at(column + 1, row));
      hn::StoreU(hn::InterleaveLower(column_of, high_ac, high_bd), column_of,
                 out.at(column + 2, row));
      hn::StoreU(hn::InterleaveUpper(column_of, high_ac, high_bd), column_of,
                 out.at(column + 3, row));
    }
  }
#endif
  if (done_rows == in.rows && done_columns == in.columns) return;
  for (Index row = 0; row < in.rows; ++row) {
    for (Index column = row < done_rows ? done_columns : 0; column < in.columns; ++column) {
      *out.at(column, row) = *in.at(row, column);
    }
  }
}

/// A block of the right factor, [depth][column], in rows that are near each other and padded to
/// whole vectors: the factor itself if it is already so, and otherwise a copy in `buffer`.
inline Tile right_block(const TileProduct& p, Range depths, Range columns, float* buffer) {
  const Index padded = (columns.size() + lanes - 1) / lanes * lanes;
  if (!p.transpose_b && padded == columns.size() && p.b.stride <= 2 * block_columns) {
    return p.b.part(depths, columns);
  }
  const Tile packed(buffer, depths.size(), columns.size(), padded);
  if (p.transpose_b) {
    for (Index k = 0; padded != columns.size() && k < packed.rows; ++k) {
      WholeVector{padded - lanes}.store(packed, k, zeros());
    }
    transpose(packed, p.b.part(columns, depths));
    return packed;
  }
  const Tile source = p.b.part(depths, columns);
  for (Index k = 0; k < packed.rows; ++k) {
    for_each_vector({0, packed.columns}, [=](auto access) HWY_ATTR {
      WholeVector{access.column}.store(packed, k, access.load(source, k));
    });
  }
  return packed;
}

/// Computes these rows and columns of the result.
inline void multiply(const Tile& out, const TileProduct& p, Range rows, Range columns) {
  alignas(64) float buffer[block_depth * block_columns];
  for (Index left = columns.begin; left < columns.end; left += block_columns) {
    const Range strip{left, std::min(left + block_columns, columns.end)};
    const Tile result = out.part(rows, strip);
    TileProduct block = p;
    block.addend = p.addend.part(rows, strip);
    if (p.bias != nullptr) block.bias = p.bias + rows.begin;
    for (Index k = 0; k < p.depth; k += block_depth) {
      block.a = p.a + rows.begin * p.a_row + k * p.a_depth;
      block.depth = std::min(block_depth, p.depth - k);
      block.b = right_block(p, {k, k + block.depth}, strip, buffer);
      block.gate = k + block_depth < p.depth ? Tile{} : p.gate.part(rows, strip);
      multiply_block(result, block);
      block.bias = nullptr;
      block.addend = result;
      block.addend_scale = 1;
    }
  }
}

/// Likewise, but each sum is one chain of additions, which a later call `resumes`. So it does not
/// matter where the depth is cut.
inline void multiply_in_one_chain(const Tile& out, const TileProduct& p, Range rows, Range columns,
                                  bool resumes) {
  constexpr Index depth = 64;
  alignas(64) float buffer[depth * block_columns];
  for (Index left = columns.begin; left < columns.end; left += block_columns) {
    const Range strip{left, std::min(left + block_columns, columns.end)};
    TileProduct block = p;
    for (Index k = 0; k < p.depth; k += depth) {
      block.a = p.a + rows.begin * p.a_row + k * p.a_depth;
      block.depth = std::min(depth, p.depth - k);
      block.b = right_block(p, {k, k + block.depth}, strip, buffer);
      block.scale = k + depth < p.depth ? 1 : p.scale;
      block.resumes = resumes || k > 0;
      multiply_block(out.part(rows, strip), block);
    }
  }
}

/// xᵀ·x is symmetric: only the panels on and below the diagonal are multiplied, and the rest is
/// their mirror image, which has the same bits.
inline void multiply_symmetric(const Tile& out, const TileProduct& p) {
  constexpr Index width = 2 * lanes;
  for (Index left = 0; left < out.columns; left += width) {
    const Range panel{left, std::min(left + width, out.columns)};
    multiply(out, p, {left, out.rows}, panel);
    if (panel.end == out.rows) return;
    const Range rest{panel.end, out.rows};
    transpose(out.part(panel, rest), out.part(rest, panel));
  }
}

/// scale·op(a)·op(b), added to `out` if `accumulate` is set.
inline void multiply(const Tile& out, TileProduct p, float scale = 1, bool accumulate = false) {
  p.scale = scale;
  if (accumulate) p.addend = out;
  multiply(out, p, {0, out.rows}, {0, out.columns});
}

inline double multiply_adds(Index rounds) {
  constexpr int chains = 6 * panel_vectors;
  Vector sums[chains];
#pragma GCC unroll 24
  for (int i = 0; i < chains; ++i) sums[i] = splat(static_cast<float>(i));
  const Vector factor = splat(1 / static_cast<float>(rounds + 1));
  for (Index round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (Vector& sum : sums) sum = hn::MulAdd(sum, factor, factor);
  }
  Vector total = zeros();
#pragma GCC unroll 24
  for (const Vector& sum : sums) total = hn::Add(total, sum);
  // The result depends on the sums, so that the compiler must compute them.
  return static_cast<double>(2 * chains * lanes * rounds) + lane_sum(poison(total));
}

}  // namespace deepnorm::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
