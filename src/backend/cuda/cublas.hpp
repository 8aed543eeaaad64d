#pragma once

#include <cublas_v2.h>

#include <string>

namespace deepnorm::gpu {

/// The parts of cuBLAS that we call. Linking it would make it mandatory, and slow every start.
struct Cublas {
  decltype(&cublasCreate_v2) create = nullptr;
  decltype(&cublasDestroy_v2) destroy = nullptr;
  decltype(&cublasSetMathMode) set_math_mode = nullptr;
  decltype(&cublasSgemmStridedBatched) gemm = nullptr;
  /// Why it could not be loaded; empty if it was.
  std::string problem;
};

/// Loads the library on the first call.
const Cublas& cublas();

}  // namespace deepnorm::gpu
