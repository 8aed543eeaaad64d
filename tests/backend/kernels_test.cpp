#include <algorithm>
#include <thread>

#include "backend/backend.hpp"
#include "backend/philox.hpp"
#include "backend/reference/reference.hpp"
#include "backend/simd/simd.hpp"
#include "support/catch.hpp"
#include "support/simulation.hpp"

namespace deepnorm::test {
namespace {

TEST_CASE("every SIMD kernel matches the reference, on every target that this machine runs") {
  ThreadPool alone;
  for (const SimdTarget& target : simd_targets()) {
    CAPTURE(target.name);
    check_all_kernels(*target.make(alone));
  }
}

TEST_CASE("so does the reference in float32") {
  check_all_kernels(*make_reference_backend(Precision::float32));
}

TEST_CASE("and so do kernels that a pool shares") {
  ThreadPool pool(2);
  const std::jthread first([&] { pool.help(); });
  const std::jthread second([&] { pool.help(); });
  while (pool.size() < 3) std::this_thread::yield();
  check_all_kernels(*simd_targets().front().make(pool));
  pool.close();
}

TEST_CASE("the exponential keeps its relative accuracy down to the smallest floats") {
  constexpr Index count = 1000;
  std::vector<double> x(count);
  for (Index i = 0; i < count; ++i) x[i] = static_cast<float>(-0.0797 * static_cast<double>(i + 1));
  ThreadPool alone;
  for (const SimdTarget& target : simd_targets()) {
    CAPTURE(target.name);
    const auto backend = target.make(alone);
    const Memory memory = backend->allocate(count);
    const Matrix row{memory.get(), 0, 1, count, count};
    backend->upload(row, x.data());
    backend->activate(row, row, Nonlinearity::silu);
    const std::vector<double> y = values_of(*backend, row);
    double worst = 0;
    for (Index i = 0; i < count; ++i)
      worst = std::max(worst, std::abs(y[i] * (1 + std::exp(-x[i])) / x[i] - 1));
    CHECK(worst < 4 * backend->epsilon());
  }
}

TEST_CASE("Philox gives Random123's known answers") {
  const auto words = [](philox::Words counter, std::uint64_t key) {
    const philox::Words out = philox::generate(counter, key);
    return std::vector<std::uint32_t>(std::begin(out.at), std::end(out.at));
  };
  CHECK(words({}, 0) == std::vector<std::uint32_t>{0x5f6fb709, 0x0d893f64, 0x4f121f81, 0x4f730a48});
  CHECK(words({{0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}}, 0x299f31d0a4093822) ==
        std::vector<std::uint32_t>{0x4dfccaba, 0x190a87f0, 0xc47362ba, 0xb6b5242a});
}

TEST_CASE("drawn numbers are independent and normal") {
  constexpr Index side = 400;
  constexpr double count = side * side;
  ThreadPool alone;
  const auto backend = simd_targets().front().make(alone);
  const Memory memory = backend->allocate(side * side);
  const Matrix matrix{memory.get(), 0, side, side, side};
  backend->draw_normal(matrix, {.key = 1}, 1);
  std::vector<double> x = values_of(*backend, matrix);
  for (const Index lag : {Index{1}, side, 2 * side, 8 * side}) {
    double products = 0;
    double square_products = 0;
    for (Index i = lag; i < side * side; ++i) {
      products += x[i] * x[i - lag];
      square_products += (x[i] * x[i] - 1) * (x[i - lag] * x[i - lag] - 1) / 2;
    }
    CHECK(std::abs(products) < 4 * std::sqrt(count));
    CHECK(std::abs(square_products) < 4 * std::sqrt(count));
  }
  std::sort(x.begin(), x.end());
  double distance = 0;
  for (std::size_t i = 0; i < x.size(); ++i) {
    const double share_below = std::erfc(-x[i] / std::sqrt(2)) / 2;
    distance = std::max(distance, std::abs(share_below - static_cast<double>(i) / count));
  }
  // Kolmogorov and Smirnov's limit at the 0.1% level.
  CHECK(distance < 1.95 / std::sqrt(count));
}

TEST_CASE("a value that is not finite surfaces") {
  ThreadPool alone;
  std::vector<std::unique_ptr<Backend>> backends;
  backends.push_back(make_reference_backend(Precision::float32));
  for (const SimdTarget& target : simd_targets()) backends.push_back(target.make(alone));
  for (const auto& backend : backends) {
    const Memory memory = backend->allocate(64);
    const auto square = [&](Index slot) { return Matrix{memory.get(), 4 * slot, 2, 2, 2}; };
    const auto first_of = [&](Index slot) { return values_of(*backend, square(slot))[0]; };
    const auto set = [&](Index slot, std::vector<double> values) {
      backend->upload(square(slot), values.data());
    };
    set(0, {std::nan(""), 1, 1, 1});
    set(1, {1, 0, 0, 1});
    set(2, {1e30, 0, -1e30, 0});
    set(4, {0, 0, 0, 0});
    for (const auto kind : {Nonlinearity::relu, Nonlinearity::gelu, Nonlinearity::silu}) {
      backend->activate(square(3), square(0), kind);
      CHECK(std::isnan(first_of(3)));
    }
    backend->multiply(square(3), {.a = square(1), .b = square(0), .gate = square(3)});
    CHECK(std::isnan(first_of(3)));
    backend->attend(square(3), {{square(1), square(0), square(1)}, square(4), 1, 2, false});
    CHECK(std::isnan(first_of(3)));
    backend->cross_entropy(square(3).block(0, 0, 1, 1), square(4), square(0), square(1), 1);
    CHECK(std::isnan(first_of(3)));
    // A variance that overflows must not pass for an output of 0.
    backend->normalize(square(3), square(4).block(0, 0, 1, 2), square(2), true, 1e-5);
    CHECK(std::isnan(first_of(3)));
  }
}

}  // namespace
}  // namespace deepnorm::test
