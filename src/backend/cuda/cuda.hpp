#pragma once

#include <memory>
#include <string>

#include "backend/backend.hpp"

namespace deepnorm {

struct CudaStatus {
  bool built = false;
  /// What is missing; empty if the back end can run.
  std::string problem{};
  std::string device{};
  double free_bytes = 0;
};

/// Device memory that cuBLAS takes beside a model.
constexpr double cuda_overhead_bytes = 128e6;

/// The first call loads the driver and cuBLAS. Nothing else does, so start-up never pays for them.
CudaStatus cuda_status();
/// Every failed CUDA or cuBLAS call throws an InputError that names it.
std::unique_ptr<Backend> make_cuda_backend();

}  // namespace deepnorm
