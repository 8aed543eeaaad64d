#include "backend/simd/simd.hpp"

#include <array>
#include <cmath>

#include "backend/cholesky.hpp"
#include "backend/host_backend.hpp"
#include "backend/simd/turns.hpp"

// The kernels keep vectors in arrays, which SVE's sizeless types forbid. The later AVX-512 variants
// add nothing that they use.
#define HWY_DISABLED_TARGETS \
  (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE4 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/simd/simd.cpp"
#include <hwy/foreach_target.h>  // Must come before highway.h.

#include "backend/simd/activation-inl.hpp"
#include "backend/simd/attention-inl.hpp"
#include "backend/simd/random-inl.hpp"
#include "backend/simd/short_attention-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace deepnorm::simd::HWY_NAMESPACE {

inline float narrow(double value) { return static_cast<float>(value); }

/// Runs the kernels over the trials, and shares each among the pool. Threads split results, never
/// sums, so the bits do not depend on them.
class SimdBackend final : public HostBackend<float> {
 public:
  explicit SimdBackend(ThreadPool& pool) : pool_(pool) {}

  void run_tasks(Index tasks, int most_threads, const Task& task) override {
    const Index threads = std::min<Index>({tasks, most_threads, pool_.size()});
    if (threads <= 1) return Backend::run_tasks(tasks, 1, task);
    while (std::ssize(helpers_) < threads) helpers_.emplace_back(new SimdBackend(alone_));
    pool_.run(static_cast<int>(threads), [&](int thread) {
      for (Index i = tasks * thread / threads; i < tasks * (thread + 1) / threads; ++i)
        task(i, thread, *helpers_[thread]);
    });
  }

  void prefetch(const Matrix& soon) override {
    if (!soon.absent())
      prefetches_.add(soon.data<float>(0), (soon.rows - 1) * soon.stride + soon.columns);
  }

  void draw_normal(const Matrix& out, const RandomStream& stream, double deviation) override {
    for (Index t = 0; t < out.trials; ++t) {
      share(pool_, out.rows, philox::rows_per_counter, out.rows * out.columns,
            [=, tile = Tile(out, t)](Range rows) HWY_ATTR {
              HWY_NAMESPACE::draw_normal(tile, rows, stream, trial_of(stream, t),
                                         narrow(deviation));
            });
    }
  }

  void multiply(const Matrix& out, const Product& p) override {
    assert(p.fits(out));
    const bool is_gram = p.transpose_a && !p.transpose_b && p.a.memory == p.b.memory &&
                         p.a.offset == p.b.offset && p.a.stride == p.b.stride &&
                         out.rows == out.columns && p.bias.absent() && p.addend.absent() &&
                         p.gate.absent();
    for (Index t = 0; t < out.trials; ++t) {
      TileProduct tiles = product_of({p.a, t}, p.transpose_a, {p.b, t}, p.transpose_b);
      tiles.scale = narrow(p.scale);
      tiles.bias = Tile(p.bias, t).data;
      tiles.addend = {p.addend, t};
      tiles.addend_scale = narrow(p.addend_scale);
      tiles.gate = {p.gate, t};
      share_area(pool_, out.rows, out.columns, out.rows * out.columns * tiles.depth / (2 * lanes),
                 [&, t](Range rows, Range columns) HWY_ATTR {
                   TileProduct own = tiles;
                   // Only the owner, which has the first part, may touch the prefetch queue.
                   if (rows.begin == 0 && columns.begin == 0) own.prefetches = &prefetches_;
                   if (is_gram && rows.size() == out.rows && columns.size() == out.columns) {
                     return multiply_symmetric({out, t}, own);
                   }
                   HWY_NAMESPACE::multiply({out, t}, own, rows, columns);
                 });
    }
  }

  void multiply_slices(const Matrix& out, double scale, const Slices& x, const Slices& y) override {
    const Index tokens = x.front().columns * std::ssize(x);
    for (Index t = 0; t < out.trials; ++t) {
      share_area(pool_, out.rows, out.columns, out.rows * out.columns * tokens / (2 * lanes),
                 [&, t](Range rows, Range columns) HWY_ATTR {
                   for (std::size_t i = 0; i < x.size(); ++i) {
                     TileProduct p = product_of({x[i], t}, false, {y[i], t}, true);
                     if (i + 1 == x.size()) p.scale = narrow(scale);
                     if (rows.begin == 0 && columns.begin == 0) p.prefetches = &prefetches_;
                     multiply_in_one_chain({out, t}, p, rows, columns, i > 0);
                   }
                 });
    }
  }

  HWY_FLATTEN void sum_slices(const Matrix& out, double scale, const Slices& x, const Slices& y,
                              Index first_row, bool adds) override {
    const float factor = narrow(scale);
    for (Index t = 0; t < out.trials; ++t) {
      const auto sum = [&](auto count, Index top) HWY_ATTR {
        constexpr int rows = count();
        Vector partial[rows];
        const auto for_each_row = [&](const auto& visit) HWY_ATTR {
#pragma GCC unroll 4
          for (int r = 0; r < rows; ++r) visit(partial[r], first_row + top + r);
        };
        for_each_row([](Vector& own, Index) HWY_ATTR { own = zeros(); });
        for (std::size_t i = 0; i < x.size(); ++i) {
          const Tile first(x[i], t);
          const Tile second = y.empty() ? Tile{} : Tile(y[i], t);
          for_each_vector({0, first.columns}, [&](auto at) HWY_ATTR {
            for_each_row([&](Vector& own, Index row) HWY_ATTR {
              own = second ? hn::MulAdd(at.load(first, row), at.load(second, row), own)
                           : hn::Add(at.load(first, row), own);
            });
          });
        }
        for_each_row([&, sums = out.data<float>(t)](Vector& own, Index row) HWY_ATTR {
          float& total = sums[row - first_row];
          total = factor * lane_sum(own) + (adds ? total : 0);
        });
      };
      Index top = 0;
      for (; top + 4 <= out.columns; top += 4) sum(std::integral_constant<int, 4>{}, top);
      for (; top < out.columns; ++top) sum(std::integral_constant<int, 1>{}, top);
    }
  }

  void combine(const Matrix& out, double a, const Matrix& x, double b, const Matrix& y) override {
    elementwise(
        [a = narrow(a), b = narrow(b)](auto at, Index row, Tile result, Tile first, Tile second)
            HWY_ATTR {
              const Vector scaled = hn::Mul(at.load(first, row), splat(a));
              at.store(result, row,
                       second ? hn::MulAdd(at.load(second, row), splat(b), scaled) : scaled);
            },
        out, x, y);
  }

  void hadamard(const Matrix& out, const Matrix& x, const Matrix& y,
                const Matrix& addend) override {
    elementwise(
        [](auto at, Index row, Tile result, Tile first, Tile second, Tile more) HWY_ATTR {
          at.store(result, row,
                   hn::MulAdd(at.load(first, row), at.load(second, row),
                              more ? at.load(more, row) : zeros()));
        },
        out, x, y, addend);
  }

  void scale_rows(const Matrix& out, const Matrix& x, const Matrix& gain, const Matrix& shift,
                  const Matrix& addend) override {
    elementwise(
        [](auto at, Index row, Tile result, Tile in, Tile gains, Tile shifts, Tile more) HWY_ATTR {
          const Vector value = hn::MulAdd(at.load(in, row), splat(gains.data[row]),
                                          splat(shifts ? shifts.data[row] : 0));
          at.store(result, row, more ? hn::Add(value, at.load(more, row)) : value);
        },
        out, x, gain, shift, addend);
  }

  void sum_rows(const Matrix& out, double scale, const Matrix& x, const Matrix& y,
                const Matrix& addend) override {
    for (Index t = 0; t < out.trials; ++t) {
      share(pool_, x.rows, line_floats, x.rows * x.columns / lanes, [&](Range rows) HWY_ATTR {
        const Tile first(x, t);
        const Tile second(y, t);
        const Tile more(addend, t);
        float* sums = out.data<float>(t);
        const float factor = narrow(scale);
        for (Index row = rows.begin; row < rows.end; ++row)
          sums[row] =
              factor * lane_sum(row_products(first, second, row)) + (more ? more.data[row] : 0);
      });
    }
  }

  void add_dot(const Matrix& total, double scale, const Matrix& x, const Matrix& y) override {
    // The shape alone fixes the chunks, and so the order of the additions.
    constexpr Index most_chunks = 64;
    const Index chunks = std::clamp<Index>(x.rows * x.columns / 16384, 1, most_chunks);
    std::array<float, most_chunks> sums{};
    for (Index t = 0; t < x.trials; ++t) {
      share(pool_, chunks, 1, x.rows * x.columns / lanes, [&](Range range) HWY_ATTR {
        const Tile first(x, t);
        const Tile second(y, t);
        for (Index chunk = range.begin; chunk < range.end; ++chunk) {
          Vector sum = zeros();
          const Index end = x.rows * (chunk + 1) / chunks;
          for (Index row = x.rows * chunk / chunks; row < end; ++row) {
            sum = hn::Add(sum, row_products(first, second, row));
          }
          sums[chunk] = lane_sum(sum);
        }
      });
      double sum = 0;
      for (Index chunk = 0; chunk < chunks; ++chunk) sum += sums[chunk];
      *total.data<float>(t) += narrow(scale * sum);
    }
  }

  void normalize(const Matrix& out, const Matrix& inverse_deviation, const Matrix& x, bool centre,
                 double epsilon) override {
    by_columns(out, [&](Index t, Range columns) HWY_ATTR {
      HWY_NAMESPACE::normalize({out, t}, {inverse_deviation, t}, {x, t}, columns, centre,
                               narrow(epsilon));
    });
  }

  void normalize_derivative(const Matrix& out, const Matrix& v, const Matrix& normalized,
                            const Matrix& inverse_deviation, bool centre,
                            const Matrix& addend) override {
    by_columns(out, [&](Index t, Range columns) HWY_ATTR {
      HWY_NAMESPACE::normalize_derivative({out, t}, {v, t}, {normalized, t}, {inverse_deviation, t},
                                          {addend, t}, columns, centre);
    });
  }

  void activate(const Matrix& out, const Matrix& x, Nonlinearity kind) override {
    activate_derivative(out, {}, x, kind);
  }

  void activate_derivative(const Matrix& out, const Matrix& v, const Matrix& x,
                           Nonlinearity kind) override {
    if (kind == Nonlinearity::relu) gated<Nonlinearity::relu>(out, v, x);
    if (kind == Nonlinearity::gelu) gated<Nonlinearity::gelu>(out, v, x);
    if (kind == Nonlinearity::silu) gated<Nonlinearity::silu>(out, v, x);
  }

  void rotate(const Matrix& out, const Matrix& x, const Rotation& rotation) override {
    const Tile turns = turns_.table_for(rotation, out.columns);
    const Index half = rotation.head_size / 2;
    by_columns(out, [&](Index t, Range columns) HWY_ATTR {
      const Tile in(x, t);
      const Tile result(out, t);
      const Vector direction = splat(narrow(rotation.direction));
      for (Index top = 0; top < out.rows; top += 2 * half) {
        for (Index pair = 0; pair < half; ++pair) {
          for_each_vector(columns, [&](auto at) HWY_ATTR {
            const Vector cosine = at.load(turns, pair);
            const Vector sine = hn::Mul(at.load(turns, half + pair), direction);
            const Vector a = at.load(in, top + pair);
            const Vector b = at.load(in, top + half + pair);
            at.store(result, top + pair, hn::NegMulAdd(b, sine, hn::Mul(a, cosine)));
            at.store(result, top + half + pair, hn::MulAdd(a, sine, hn::Mul(b, cosine)));
          });
        }
      }
    });
  }

  void attend(const Matrix& out, const Attention& attention) override {
    for_each_head(attention, [&](const auto& head) HWY_ATTR { head.forward(out); });
  }

  void attend_backward(const QueryKeyValue& cotangents, const Matrix& out_cotangent,
                       const Attention& attention, const Matrix& scratch) override {
    for_each_head(attention, [&](const auto& head)
                                 HWY_ATTR { head.backward(cotangents, out_cotangent, scratch); });
  }

  void attend_tangent(const Matrix& out_tangent, const QueryKeyValue& tangents,
                      const Attention& attention, const Matrix& scratch) override {
    for_each_head(attention,
                  [&](const auto& head) HWY_ATTR { head.tangent(out_tangent, tangents, scratch); });
  }

  void cross_entropy(const Matrix& loss, const Matrix& gradient, const Matrix& logits,
                     const Matrix& targets, double weight) override {
    for (Index t = 0; t < logits.trials; ++t) {
      *loss.data<float>(t) =
          HWY_NAMESPACE::cross_entropy({gradient, t}, {logits, t}, {targets, t}, narrow(weight));
    }
  }

  void adam_first_direction(const Matrix& gradient, double epsilon) override {
    elementwise(
        [epsilon = narrow(epsilon)](auto at, Index row, Tile tile) HWY_ATTR {
          const Vector g = at.load(tile, row);
          at.store(tile, row, hn::Div(g, hn::Add(hn::Abs(g), splat(epsilon))));
        },
        gradient);
  }

  void adam_update(const Matrix& weights, const Matrix& first_moment, const Matrix& second_moment,
                   const Matrix& gradient, const AdamStep& step) override {
    const float keep_m = narrow(step.first_decay);
    const float take_m = narrow(1 - step.first_decay);
    const float keep_v = narrow(step.second_decay);
    const float take_v = narrow(1 - step.second_decay);
    const float root_correction = narrow(std::sqrt(step.second_correction));
    const float epsilon = narrow(step.epsilon);
    const float factor =
        narrow(step.first_correction * (weights.absent() ? 1 : -step.learning_rate));
    elementwise(
        [=](auto at, Index row, Tile gradients, Tile first, Tile second, Tile values) HWY_ATTR {
          const Vector g = at.load(gradients, row);
          const Vector m =
              hn::MulAdd(at.load(first, row), splat(keep_m), hn::Mul(g, splat(take_m)));
          const Vector v = hn::MulAdd(at.load(second, row), splat(keep_v),
                                      hn::Mul(hn::Mul(g, g), splat(take_v)));
          at.store(first, row, m);
          at.store(second, row, v);
          const Vector ratio =
              hn::Div(m, hn::MulAdd(hn::Sqrt(v), splat(root_correction), splat(epsilon)));
          if (values) {
            at.store(values, row, hn::MulAdd(ratio, splat(factor), at.load(values, row)));
          } else {
            at.store(gradients, row, hn::Mul(ratio, splat(factor)));
          }
        },
        gradient, first_moment, second_moment, weights);
  }

  void cholesky(const Matrix& lower, const Matrix& inverse, const Matrix& gram) override {
    for (Index t = 0; t < gram.trials; ++t)
      factor_rows<Tile>(gram.rows, {lower, t}, {inverse, t}, {gram, t});
  }

  void match_norm(const Matrix& x, const Matrix& wanted, const Matrix& own) override {
    elementwise(
        [](auto at, Index row, Tile tile, Tile target, Tile present) HWY_ATTR {
          if (*target.data == 0 || *present.data == 0) return;
          const Vector factor =
              hn::Div(hn::Sqrt(splat(*target.data)), hn::Sqrt(splat(*present.data)));
          at.store(tile, row, hn::Mul(at.load(tile, row), factor));
        },
        x, wanted, own);
  }

 private:
  /// Partial sums of one row of x∘y, or of x if y is absent.
  static HWY_INLINE Vector row_products(Tile x, Tile y, Index row) {
    Vector sum = zeros();
    if (y) {
      for_each_vector({0, x.columns}, [&](auto at) HWY_ATTR {
        sum = hn::MulAdd(at.load(x, row), at.load(y, row), sum);
      });
    } else {
      for_each_vector({0, x.columns},
                      [&](auto at) HWY_ATTR { sum = hn::Add(at.load(x, row), sum); });
    }
    return sum;
  }

  /// The activation of x if v is absent, and otherwise its derivative times v.
  template <Nonlinearity Kind>
  void gated(const Matrix& out, const Matrix& v, const Matrix& x) {
    elementwise(
        [](auto at, Index row, Tile result, Tile direction, Tile in) HWY_ATTR {
          const Vector z = at.load(in, row);
          const Gate g = gate<Kind>(z);
          at.store(result, row,
                   direction ? hn::Mul(hn::MulAdd(z, g.slope, g.value), at.load(direction, row))
                             : hn::Mul(z, g.value));
        },
        out, v, x);
  }

  /// Everything is passed by value, so that the compiler knows that no store changes it.
  template <class Kernel, class... Tiles>
  static HWY_NOINLINE void over_area(Kernel kernel, Range rows, Range columns, Tiles... tiles) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      Index column = columns.begin;
      for (; column + lanes <= columns.end; column += lanes) {
        kernel(WholeVector{column}, row, tiles...);
      }
      if (column < columns.end) kernel(PartVector{column, columns.end - column}, row, tiles...);
    }
  }

  /// Calls kernel(access, row, tiles…) over the area of `first`.
  template <class Kernel, class... Others>
  void elementwise(const Kernel& kernel, const Matrix& first, const Others&... others) {
    // Besides whole operands, there are vectors along the rows, and single numbers.
    assert(((others.fits(first.rows, first.columns) || others.fits(1, first.rows) ||
             others.fits(1, 1)) &&
            ...));
    for (Index t = 0; t < first.trials; ++t) {
      share_area(pool_, first.rows, first.columns, 4 * first.rows * first.columns / lanes,
                 [&, t](Range rows, Range columns) HWY_ATTR {
                   over_area(kernel, rows, columns, Tile(first, t), Tile(others, t)...);
                 });
    }
  }

  template <class Kernel>
  void by_columns(const Matrix& out, const Kernel& kernel) {
    for (Index t = 0; t < out.trials; ++t) {
      share(pool_, out.columns, line_floats, 8 * out.rows * out.columns / lanes,
            [&, t](Range columns) HWY_ATTR { kernel(t, columns); });
    }
  }

  template <class Kernel>
  void for_each_head(const Attention& a, const Kernel& kernel) {
    const Matrix& query = a.inputs.query;
    for (Index t = 0; t < query.trials; ++t) {
      if constexpr (constexpr Index length = ShortHead<WholeVector>::length; lanes >= length) {
        if (a.sequence_length == length) {
          share(pool_, query.columns, line_floats, 2 * query.rows * query.columns * length / lanes,
                [&, t](Range tokens) HWY_ATTR {
                  for (Index head = 0; head < a.heads; ++head)
                    for_each_vector(tokens,
                                    [&](auto at) HWY_ATTR { kernel(ShortHead(a, t, head, at)); });
                });
          continue;
        }
      }
      share(pool_, query.columns / a.sequence_length * a.heads, a.group(),
            2 * query.rows * query.columns * a.sequence_length / lanes,
            [&, t](Range range) HWY_ATTR {
              for (Index i = range.begin; i < range.end; ++i) {
                kernel(Head(a, t, i % a.heads, i / a.heads));
              }
            });
    }
  }

  ThreadPool& pool_;
  PrefetchQueue prefetches_;
  Turns turns_;
  /// One for each thread of run_tasks(). They share no kernel themselves.
  ThreadPool alone_;
  std::vector<std::unique_ptr<Backend>> helpers_;
};

inline std::unique_ptr<Backend> make(ThreadPool& pool) {
  return std::unique_ptr<Backend>(new SimdBackend(pool));  // NOLINT(modernize-make-unique)
}

}  // namespace deepnorm::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace deepnorm {

std::vector<SimdTarget> simd_targets() {
  using namespace simd;
  std::vector<SimdTarget> targets;
  const std::int64_t supported = hwy::SupportedTargets() & ~HWY_STATIC_TARGET;
  const auto add = [&](std::int64_t target, const SimdTarget& kernels) {
    if (kernels.make != nullptr && (supported & target) != 0) targets.push_back(kernels);
  };
  add(HWY_AVX3, {"AVX3", HWY_CHOOSE_AVX3(make), HWY_CHOOSE_AVX3(multiply_adds)});
  add(HWY_AVX2, {"AVX2", HWY_CHOOSE_AVX2(make), HWY_CHOOSE_AVX2(multiply_adds)});
  add(HWY_SSE4, {"SSE4", HWY_CHOOSE_SSE4(make), HWY_CHOOSE_SSE4(multiply_adds)});
  add(HWY_NEON, {"NEON", HWY_CHOOSE_NEON(make), HWY_CHOOSE_NEON(multiply_adds)});
  targets.push_back({hwy::TargetName(HWY_STATIC_TARGET), &HWY_STATIC_DISPATCH(make),
                     &HWY_STATIC_DISPATCH(multiply_adds)});
  return targets;
}

}  // namespace deepnorm
#endif
