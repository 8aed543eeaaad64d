#pragma once

// A stand-in for the CUDA runtime, for tests only. It runs a kernel's blocks one after another on
// the calling thread, and a block's threads as fibers that take turns between barriers.

#include <cstddef>
#include <functional>

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's own names.
#define __global__
#define __device__
#define __shared__ static
void __syncthreads();
// NOLINTEND(bugprone-reserved-identifier)

#define CUDART_VERSION 0

struct dim3 {
  unsigned x;
  unsigned y;
  explicit dim3(unsigned first = 1, unsigned second = 1) : x(first), y(second) {}
};
extern dim3 threadIdx;
extern dim3 blockIdx;
extern dim3 gridDim;

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorMemoryAllocation,
  cudaErrorInvalidConfiguration,
  cudaErrorInsufficientDriver,
  cudaErrorNoDevice,
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
struct cudaFuncAttributes {};
struct cudaDeviceProp {
  char name[256];
};

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device);
cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total);
cudaError_t cudaMalloc(void** memory, std::size_t bytes);
cudaError_t cudaFree(void* memory);
cudaError_t cudaMemcpy2D(void* to, std::size_t to_pitch, const void* from, std::size_t from_pitch,
                         std::size_t width, std::size_t height, cudaMemcpyKind kind);

namespace standin {

/// What tests can set and observe.
struct Device {
  cudaError_t discovery = cudaSuccess;
  cudaError_t loading = cudaSuccess;
  cudaError_t launch = cudaSuccess;
  std::size_t capacity = 1'000'000'000;
  std::size_t peak_bytes = 0;
  std::size_t launches = 0;
  std::size_t copies = 0;
};
extern Device device;

cudaError_t run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel);

}  // namespace standin

template <class Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(Argument), dim3 grid, dim3 block, void** arguments,
                             std::size_t /*shared_bytes*/, void* /*stream*/) {
  return standin::run_grid(grid, block, [&] { kernel(*static_cast<Argument*>(arguments[0])); });
}

template <class Argument>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* /*attributes*/,
                                  void (* /*kernel*/)(Argument)) {
  return standin::device.loading;
}
