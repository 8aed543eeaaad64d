#pragma once

// How kernels see matrices, and the shapes of launch that they share. In each, the grid's y is the
// trial, so one launch serves a whole batch.

#include <cuda_runtime.h>

#include <algorithm>
#include <string>

#include "backend/matrix.hpp"
#include "deepnorm/error.hpp"

namespace deepnorm::gpu {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw InputError(std::string("CUDA could not ") + action + ": " + cudaGetErrorString(status) +
                   (status == cudaErrorMemoryAllocation ? ". Lower --max-memory." : "."));
}

/// A Matrix on the device, in the block's own trial.
struct View {
  float* data;
  Index rows;
  Index columns;
  Index stride;
  Index trial_stride;

  View(const Matrix& m)
      : data(m.absent() ? nullptr : m.data<float>(0)),
        rows(m.rows),
        columns(m.columns),
        stride(m.stride),
        trial_stride(m.trial_stride) {}

  __device__ bool present() const { return data != nullptr; }
  __device__ float& operator()(Index row, Index column) const {
    return data[blockIdx.y * trial_stride + row * stride + column];
  }
  /// For an optional operand.
  __device__ float or_zero(Index row, Index column) const {
    return present() ? (*this)(row, column) : 0.0F;
  }
};

constexpr int block_threads = 256;

template <class Body>
__global__ void run_body(Body body) {
  body();
}

/// Calls body() in every thread of `blocks` blocks for each trial.
template <class Body>
void launch(Index blocks, Index trials, Body body) {
  void* arguments[] = {&body};
  const dim3 grid(static_cast<unsigned>(blocks), static_cast<unsigned>(trials));
  check(cudaLaunchKernel(run_body<Body>, grid, dim3(block_threads), arguments, 0, nullptr),
        "launch a kernel");
}

template <class Body>
struct EachElement {
  Index rows;
  Index columns;
  Body body;

  __device__ void operator()() const {
    const Index step = Index{gridDim.x} * block_threads;
    for (Index i = Index{blockIdx.x} * block_threads + threadIdx.x; i < rows * columns; i += step) {
      body(i / columns, i % columns);
    }
  }
};

/// Calls body(row, column) once for each place, with neighbouring columns in neighbouring threads.
template <class Body>
void for_each_place(Index rows, Index columns, Index trials, Body body) {
  constexpr Index most_blocks = 4096;
  const Index blocks = std::min((rows * columns + block_threads - 1) / block_threads, most_blocks);
  launch(blocks, trials, EachElement<Body>{rows, columns, body});
}

template <class Body>
void for_each_element(const Matrix& matrix, Body body) {
  for_each_place(matrix.rows, matrix.columns, matrix.trials, body);
}

/// Sums `value` over the block's threads whose index is equal modulo `width`, a power of two, and
/// gives each its sum. Every thread of the block must call it.
__device__ inline float sum_across_block(float value, unsigned width) {
  __shared__ float partial[block_threads];
  partial[threadIdx.x] = value;
  __syncthreads();
  for (unsigned half = block_threads / 2; half >= width; half /= 2) {
    if (threadIdx.x < half) partial[threadIdx.x] += partial[threadIdx.x + half];
    __syncthreads();
  }
  const float sum = partial[threadIdx.x % width];
  __syncthreads();  // The next call overwrites the sums.
  return sum;
}

}  // namespace deepnorm::gpu
