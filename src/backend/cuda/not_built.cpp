#include "backend/cuda/cuda.hpp"
#include "deepnorm/error.hpp"

namespace deepnorm {

CudaStatus cuda_status() {
  return {.problem = "this build leaves it out; build with a CUDA toolkit and -DDEEPNORM_CUDA=ON"};
}

std::unique_ptr<Backend> make_cuda_backend() { throw InputError(cuda_status().problem); }

}  // namespace deepnorm
