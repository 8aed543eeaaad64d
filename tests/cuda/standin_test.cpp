#include "backend/cuda/cuda.hpp"
#include "cuda_runtime.h"
#include "deepnorm/sweep.hpp"
#include "support/catch.hpp"
#include "support/simulation.hpp"

namespace deepnorm::test {
namespace {

const Execution on_cuda{.backend = BackendKind::cuda};

ProbeSettings tiny_probe(std::int64_t layers, std::int64_t trials) {
  return {.simulation = {.model = Model::encoder_decoder(layers, layers),
                         .shape = {.width = 12, .ffn = 20, .heads = 3},
                         .batch = 2,
                         .sequence_length = 3},
          .trials = trials};
}

void check_same_trials(const ProbeResult& got, const ProbeResult& wanted) {
  const Point& point = got.series[0].points[0];
  int compared = 0;
  for (std::size_t i = 0; i < point.trials.size(); ++i) {
    if (!point.trials[i]) continue;
    CHECK_CLOSE(point.trials[i]->rate, wanted.series[0].points[0].trials[i]->rate, 1e-3);
    ++compared;
  }
  CHECK(compared >= 2);
}

TEST_CASE("the CUDA kernels match the reference") { check_all_kernels(*make_cuda_backend()); }

TEST_CASE("the CUDA kernels match torchscale") {
  // The stand-in is slow, and each kernel has run with every optimizer in the case above.
  for (const std::string& name : exact_files()) {
    check_exact_file(name, *make_cuda_backend(), 1e-3, Tape::everything,
                     name == "encdec-deepnorm" ? Steps::every : Steps::two);
  }
}

TEST_CASE("a batch of trials on CUDA equals the same trials on the CPU, also as a shard") {
  ProbeSettings settings = tiny_probe(1, 4);
  check_same_trials(measure(settings, on_cuda), measure(settings));
  settings.simulation.optimizer = Optimizer::lamb;
  settings.simulation.shape.activation = Activation::swiglu;
  settings.simulation.shape.norm = Norm::rmsnorm;
  settings.learning_rate = 1e-2;
  check_same_trials(measure(settings, on_cuda, {}, Shard{2, 2}), measure(settings));
}

TEST_CASE("launches do not grow with the trials, nor copies with the depth") {
  const auto counts = [](std::int64_t layers, std::int64_t trials) {
    standin::device = {};
    measure(tiny_probe(layers, trials), on_cuda);
    return standin::device;
  };
  const standin::Device base = counts(1, 1);
  CHECK(counts(1, 3).launches == base.launches);
  CHECK(counts(3, 1).copies == base.copies);
}

TEST_CASE("a large dot product is spread over blocks") {
  const auto backend = make_cuda_backend();
  const Memory memory = backend->allocate(100'001);
  const Matrix x{memory.get(), 1, 100, 1000, 1000};
  const Matrix total = x.view(-1, 1, 1);
  backend->fill(x, 2);
  backend->fill(total, 1);
  standin::device = {};
  backend->add_dot(total, 0.5, x, x);
  CHECK(standin::device.launches == 2);
  CHECK(values_of(*backend, total) == std::vector<double>{200'001});
}

TEST_CASE("device memory is budgeted") {
  const ProbeSettings settings = tiny_probe(1, 3);
  standin::device = {};
  measure(settings, on_cuda);
  const std::size_t unlimited = standin::device.peak_bytes;
  standin::device = {};
  Execution tight = on_cuda;
  tight.max_memory = cuda_overhead_bytes + static_cast<double>(unlimited) / 2;
  check_same_trials(measure(settings, tight), measure(settings));
  CHECK(standin::device.peak_bytes <= unlimited / 2);
  CHECK_REFUSED(measure(tiny_probe(100'000'000, 1), on_cuda), "greatest depth that fits");
}

TEST_CASE("training on CUDA follows the CPU") {
  TrainingSettings settings(Model::decoder_only(1));
  settings.simulation.shape = {.width = 16, .ffn = 128};  // Rows of 128 are padded.
  settings.simulation.batch = settings.simulation.sequence_length = 2;
  settings.steps = 3;
  settings.learning_rate = 1e-2;
  const TrainingHistory got = train(settings, on_cuda).histories[0];
  const TrainingHistory wanted = train(settings).histories[0];
  CHECK_CLOSE(got.losses.at(2), wanted.losses.at(2), 1e-4);
  CHECK_CLOSE(got.first_update(), wanted.first_update(), 1e-3);
}

TEST_CASE("a sweep's runs share their launches, and follow the CPU") {
  SweepSettings settings{TrainingSettings(Model::decoder_only(1))};
  Simulation& simulation = settings.training.simulation;
  simulation.shape = {.width = 4, .ffn = 4};
  simulation.batch = simulation.sequence_length = 2;
  simulation.recipes = {{.base = Model::decoder_only(4)}};
  settings.training.steps = 3;
  const auto launches_for = [&](const std::vector<double>& rates, std::int64_t trials) {
    settings.learning_rates = rates;
    settings.trials = trials;
    standin::device = {};
    const SweepPoint got = sweep(settings, on_cuda).series[0].points[0];
    const SweepPoint wanted = sweep(settings).series[0].points[0];
    for (std::size_t i = 0; i < got.outcomes.size(); ++i)
      CHECK_CLOSE(got.outcomes[i].value().final_loss, wanted.outcomes[i].value().final_loss, 1e-3);
    return standin::device.launches;
  };
  CHECK(launches_for({1e-2}, 1) == launches_for({1e-2, 1e-1}, 2));
  for (const Optimizer optimizer : {Optimizer::sgd, Optimizer::lamb, Optimizer::muon}) {
    simulation.optimizer = optimizer;
    launches_for({1e-2, 1e-1}, 1);
  }
}

TEST_CASE("a sweep of more runs than a grid has rows starts on CUDA") {
  SweepSettings settings{TrainingSettings(Model::decoder_only(1))};
  Simulation& simulation = settings.training.simulation;
  simulation.shape = {.width = 4, .ffn = 4};
  simulation.batch = simulation.sequence_length = 2;
  settings.training.steps = 3;
  settings.learning_rates = {1e-4, 1e-3, 1e-2, 1e-1};
  settings.trials = 17'000;
  standin::device = {};
  CHECK(sweep(settings, on_cuda, [](double) { return standin::device.launches == 0; }).partial);
  CHECK(standin::device.launches > 0);
}

TEST_CASE("a failed CUDA call is an error that names it, and auto stays on the CPU") {
  CHECK(measure(tiny_probe(1, 1)).backend.kind == BackendKind::simd);
  standin::device = {.discovery = cudaErrorInsufficientDriver};
  CHECK_REFUSED(measure(tiny_probe(1, 1), on_cuda), "no NVIDIA driver");
  standin::device = {.discovery = cudaErrorNoDevice};
  CHECK_REFUSED(measure(tiny_probe(1, 1), on_cuda), "no NVIDIA GPU");
  standin::device = {.loading = cudaErrorInvalidValue};
  CHECK_CONTAINS(cuda_status().problem, "CMAKE_CUDA_ARCHITECTURES");
  standin::device = {.launch = cudaErrorInvalidValue};
  CHECK_REFUSED(measure(tiny_probe(1, 1), on_cuda), "could not launch a kernel");
  standin::device = {};
}

}  // namespace
}  // namespace deepnorm::test
