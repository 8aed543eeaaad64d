#include "runtime/selftest.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "runtime/engine.hpp"
#include "support/numbers.hpp"

namespace deepnorm {
namespace {

Point timed_point(const ProbeSettings& settings, const Execution& execution, TimedProbe& timing) {
  const auto start = std::chrono::steady_clock::now();
  const ProbeResult result = measure(settings, execution);
  timing = {result.backend, result.precision,
            std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count()};
  return result.series.front().points.front();
}

}  // namespace

bool SelfTest::passed() const {
  return probe_passed() && std::ranges::all_of(kernels, &KernelCheck::passed);
}

SelfTest self_test(const Execution& execution, std::optional<std::int64_t> layers,
                   std::optional<std::int64_t> trials) {
  const Engine engine = choose_engine(execution);
  const bool is_gpu = engine.used.kind == BackendKind::cuda;
  const std::int64_t depth = layers.value_or(is_gpu ? 100 : 24);
  ThreadPool alone;
  SelfTest test{.kernels = check_kernels(*engine.make(alone)),
                .probe = {.simulation = {.model = Model::encoder_decoder(depth, depth)},
                          .trials = trials.value_or(is_gpu ? 256 : 8)}};
  Execution peer = execution;
  peer.backend = is_gpu ? BackendKind::simd : BackendKind::reference;
  if (engine.used.kind == BackendKind::reference) peer.precision = Precision::float64;
  const Point got = timed_point(test.probe, execution, test.tested);
  const Point wanted = timed_point(test.probe, peer, test.peer);
  for (std::size_t i = 0; i < got.trials.size(); ++i) {
    const double error = std::abs(got.trials[i]->rate / wanted.trials[i]->rate - 1);
    test.probe_error = worse(test.probe_error, error);
  }
  return test;
}

}  // namespace deepnorm
