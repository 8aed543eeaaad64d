#include "backend/cuda/cuda.hpp"

#include <cstdio>
#include <vector>

#include "backend/cuda/attention_kernels.cuh"
#include "backend/cuda/cublas.hpp"
#include "backend/cuda/element_kernels.cuh"
#include "backend/cuda/reduction_kernels.cuh"

namespace deepnorm {
namespace gpu {
namespace {

float narrow(double value) { return static_cast<float>(value); }

void check_cublas(cublasStatus_t status, const char* action) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw InputError(std::string("cuBLAS could not ") + action + ": status " +
                   std::to_string(static_cast<int>(status)) + '.');
}

/// A destructor cannot throw, but its failure is still worth a line.
void warn_unless(bool succeeded, const char* action) {
  if (!succeeded) std::fprintf(stderr, "warning: CUDA could not %s.\n", action);
}

struct DestroyHandle {
  void operator()(cublasHandle_t handle) const {
    warn_unless(cublas().destroy(handle) == CUBLAS_STATUS_SUCCESS, "release cuBLAS");
  }
};

/// Everything goes to the default stream in order. Only a download waits for the device.
class CudaBackend final : public Backend {
 public:
  CudaBackend() {
    if (!cublas().problem.empty()) throw InputError(cublas().problem);
    cublasHandle_t handle = nullptr;
    check_cublas(cublas().create(&handle), "start");
    handle_.reset(handle);
    // TF32 and emulation keep fewer bits than the measurement needs.
    check_cublas(cublas().set_math_mode(handle, CUBLAS_PEDANTIC_MATH), "choose true float32");
  }

  Memory allocate(Index elements) override {
    void* memory = nullptr;
    check(cudaMalloc(&memory, elements * sizeof(float)), "allocate memory");
    return {memory,
            [](void* block) { warn_unless(cudaFree(block) == cudaSuccess, "free memory"); }};
  }

  void upload(const Matrix& out, const double* values) override {
    std::vector<float> packed(out.trials * out.rows * out.columns);
    std::transform(values, values + packed.size(), packed.begin(), narrow);
    transfer(out, packed.data(), cudaMemcpyHostToDevice);
  }

  void download(double* values, const Matrix& in) override {
    std::vector<float> packed(in.trials * in.rows * in.columns);
    transfer(in, packed.data(), cudaMemcpyDeviceToHost);
    std::copy(packed.begin(), packed.end(), values);
  }

  void fill(const Matrix& out, double value) override {
    for_each_element(out, Fill{out, narrow(value)});
  }

  void draw_normal(const Matrix& out, const RandomStream& stream, double deviation) override {
    const Index groups = (out.rows + philox::rows_per_counter - 1) / philox::rows_per_counter;
    for_each_place(groups, out.columns, out.trials, DrawNormal{out, stream, narrow(deviation)});
  }

  void draw_one_hot(const Matrix& out, const RandomStream& stream) override {
    for_each_element(out, DrawOneHot{out, stream});
  }

  void multiply(const Matrix& out, const Product& p) override {
    assert(p.fits(out));
    const bool adds_to_itself = p.addend.memory == out.memory && p.addend.offset == out.offset;
    const float scale = narrow(p.scale);
    float keep = p.addend.absent() ? 0 : narrow(p.addend_scale);
    if (!p.bias.absent() || (!p.addend.absent() && !adds_to_itself)) {
      for_each_element(out, Combine{out, keep, p.addend, 0, Matrix{}, scale, p.bias});
      keep = 1;
    }
    // cuBLAS is column-major, and so sees each matrix transposed: outᵀ = op(b)ᵀ·op(a)ᵀ.
    const auto size = [](Index count) { return static_cast<int>(count); };
    check_cublas(
        cublas().gemm(handle_.get(), p.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N,
                      p.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N, size(out.columns), size(out.rows),
                      size(p.transpose_a ? p.a.rows : p.a.columns), &scale, p.b.data<float>(0),
                      size(p.b.stride), p.b.trial_stride, p.a.data<float>(0), size(p.a.stride),
                      p.a.trial_stride, &keep, out.data<float>(0), size(out.stride),
                      out.trial_stride, size(out.trials)),
        "multiply");
    if (!p.gate.absent()) activate_derivative(out, out, p.gate, Nonlinearity::relu);
  }

  void combine(const Matrix& out, double a, const Matrix& x, double b, const Matrix& y) override {
    for_each_element(out, Combine{out, narrow(a), x, narrow(b), y, 0, Matrix{}});
  }

  void hadamard(const Matrix& out, const Matrix& x, const Matrix& y,
                const Matrix& addend) override {
    for_each_element(out, Hadamard{out, x, y, addend});
  }

  void scale_rows(const Matrix& out, const Matrix& x, const Matrix& gain, const Matrix& shift,
                  const Matrix& addend) override {
    for_each_element(out, ScaleRows{out, x, gain, shift, addend});
  }

  void sum_rows(const Matrix& out, double scale, const Matrix& x, const Matrix& y,
                const Matrix& addend) override {
    for_each_element(out, SumRows{out, narrow(scale), x, y, addend});
  }

  void add_dot(const Matrix& total, double scale, const Matrix& x, const Matrix& y) override {
    // The shape alone fixes the blocks, and so the order of the additions.
    constexpr Index most_blocks = 1024;
    const Index blocks = std::min(x.rows * x.columns / (32 * block_threads), most_blocks);
    if (blocks < 2) return launch(1, x.trials, PartialDot{total, narrow(scale), x, y, total});
    if (x.trials > partial_trials_) {
      partial_sums_ = allocate(x.trials * most_blocks);
      partial_trials_ = x.trials;
    }
    const Matrix sums{partial_sums_.get(), 0, 1, blocks, blocks, x.trials, most_blocks};
    launch(blocks, x.trials, PartialDot{sums, 1, x, y, Matrix{}});
    launch(1, x.trials, PartialDot{total, narrow(scale), sums, Matrix{}, total});
  }

  void normalize(const Matrix& out, const Matrix& inverse_deviation, const Matrix& x, bool centre,
                 double epsilon) override {
    launch(ColumnShare::blocks_for(out), out.trials,
           Normalize{out, inverse_deviation, x, centre, narrow(epsilon)});
  }

  void normalize_derivative(const Matrix& out, const Matrix& v, const Matrix& normalized,
                            const Matrix& inverse_deviation, bool centre,
                            const Matrix& addend) override {
    launch(ColumnShare::blocks_for(out), out.trials,
           NormalizeDerivative{out, v, normalized, inverse_deviation, addend, centre});
  }

  void activate(const Matrix& out, const Matrix& x, Nonlinearity kind) override {
    for_each_element(out, Activate{out, Matrix{}, x, kind});
  }

  void activate_derivative(const Matrix& out, const Matrix& v, const Matrix& x,
                           Nonlinearity kind) override {
    for_each_element(out, Activate{out, v, x, kind});
  }

  void rotate(const Matrix& out, const Matrix& x, const Rotation& rotation) override {
    for_each_element(out, Rotate{out, x, rotation});
  }

  void attend(const Matrix& out, const Attention& a) override {
    scores(a, a.weights, a.inputs.key, a.inputs.query, false);
    for_each_place(a.heads, out.columns, out.trials, Softmax{a.weights, heads_of(a), a.causal});
    for_each_element(out, Mix{out, a.inputs.value, a.weights, heads_of(a), false});
  }

  void attend_backward(const QueryKeyValue& d, const Matrix& out_cotangent, const Attention& a,
                       const Matrix& scratch) override {
    for_each_element(d.value, MixBack{d.value, out_cotangent, a.weights, heads_of(a)});
    scores(a, scratch, a.inputs.value, out_cotangent, false);
    softmax_derivative(a, scratch);
    for_each_element(d.query, Mix{d.query, a.inputs.key, scratch, heads_of(a), false});
    for_each_element(d.key, MixBack{d.key, a.inputs.query, scratch, heads_of(a)});
  }

  void attend_tangent(const Matrix& out, const QueryKeyValue& tangents, const Attention& a,
                      const Matrix& scratch) override {
    scores(a, scratch, tangents.key, a.inputs.query, false);
    scores(a, scratch, a.inputs.key, tangents.query, true);
    softmax_derivative(a, scratch);
    for_each_element(out, Mix{out, tangents.value, a.weights, heads_of(a), false});
    for_each_element(out, Mix{out, a.inputs.value, scratch, heads_of(a), true});
  }

  void cross_entropy(const Matrix& loss, const Matrix& gradient, const Matrix& logits,
                     const Matrix& targets, double weight) override {
    launch(1, logits.trials, CrossEntropy{loss, gradient, logits, targets, narrow(weight)});
  }

  void adam_first_direction(const Matrix& gradient, double epsilon) override {
    for_each_element(gradient, AdamFirstDirection{gradient, narrow(epsilon)});
  }

  void adam_update(const Matrix& weights, const Matrix& first_moment, const Matrix& second_moment,
                   const Matrix& gradient, const AdamStep& step) override {
    for_each_element(gradient,
                     AdamUpdate{weights, first_moment, second_moment, gradient,
                                narrow(1 - step.first_decay), narrow(1 - step.second_decay),
                                narrow(step.first_correction), narrow(step.second_correction),
                                narrow(step.epsilon), narrow(step.learning_rate)});
  }

  void cholesky(const Matrix& lower, const Matrix& inverse, const Matrix& gram) override {
    for_each_place(1, 1, gram.trials, Cholesky{lower, inverse, gram});
  }

  void match_norm(const Matrix& x, const Matrix& wanted, const Matrix& own) override {
    for_each_element(x, MatchNorm{x, wanted, own});
  }

 private:
  static void transfer(const Matrix& matrix, float* packed, cudaMemcpyKind direction) {
    const std::size_t row_bytes = matrix.columns * sizeof(float);
    const std::size_t pitch = matrix.stride * sizeof(float);
    for (Index trial = 0; trial < matrix.trials; ++trial) {
      float* host = packed + trial * matrix.rows * matrix.columns;
      float* device = matrix.data<float>(trial);
      check(direction == cudaMemcpyHostToDevice
                ? cudaMemcpy2D(device, pitch, host, row_bytes, row_bytes, matrix.rows, direction)
                : cudaMemcpy2D(host, row_bytes, device, pitch, row_bytes, matrix.rows, direction),
            "run its kernels and copy their result");
    }
  }

  static Heads heads_of(const Attention& a) {
    return {a.head_size(), a.sequence_length, a.group()};
  }

  static void scores(const Attention& a, const Matrix& square, const Matrix& keys,
                     const Matrix& queries, bool accumulates) {
    const float scale = 1 / std::sqrt(static_cast<float>(heads_of(a).width));
    for_each_element(square, Scores{square, keys, queries, heads_of(a), scale, accumulates});
  }

  static void softmax_derivative(const Attention& a, const Matrix& square) {
    for_each_place(a.heads, square.columns, square.trials,
                   SoftmaxDerivative{square, a.weights, heads_of(a)});
  }

  std::unique_ptr<cublasContext, DestroyHandle> handle_;
  Memory partial_sums_{nullptr, nullptr};
  Index partial_trials_ = 0;
};

void describe_device(CudaStatus& status) {
  int devices = 0;
  const cudaError_t found = cudaGetDeviceCount(&devices);
  if (found == cudaErrorInsufficientDriver) {
    throw InputError("there is no NVIDIA driver, or it is too old for CUDA " +
                     std::to_string(CUDART_VERSION / 1000));
  }
  if (found == cudaErrorNoDevice || (found == cudaSuccess && devices == 0)) {
    throw InputError("there is no NVIDIA GPU");
  }
  check(found, "list the GPUs");
  if (!cublas().problem.empty()) throw InputError(cublas().problem);
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, 0), "describe the GPU");
  // This fails if the build has no code that this GPU and its driver can run.
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, run_body<EachElement<Fill>>),
        "load its kernels; build with this GPU in CMAKE_CUDA_ARCHITECTURES");
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "read the GPU's free memory");
  status.device = properties.name;
  status.free_bytes = static_cast<double>(free);
}

}  // namespace
}  // namespace gpu

CudaStatus cuda_status() {
  CudaStatus status;
  status.built = true;
  try {
    gpu::describe_device(status);
  } catch (const InputError& error) {
    status.problem = error.what();
    if (status.problem.back() == '.') status.problem.pop_back();
  }
  return status;
}

std::unique_ptr<Backend> make_cuda_backend() { return std::make_unique<gpu::CudaBackend>(); }

}  // namespace deepnorm
