#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

#include "cuda_runtime.h"

#if DEEPNORM_SANITIZE
#include <sanitizer/common_interface_defs.h>
#endif

dim3 threadIdx;
dim3 blockIdx;
dim3 gridDim;

namespace standin {

Device device;

namespace {

std::map<const char*, std::size_t> allocations;

std::size_t bytes_in_use() {
  std::size_t total = 0;
  for (const auto& allocation : allocations) total += allocation.second;
  return total;
}

bool on_device(const void* pointer, std::size_t bytes) {
  const auto* start = static_cast<const char*>(pointer);
  auto owner = allocations.upper_bound(start);
  if (owner == allocations.begin()) return false;
  --owner;
  return start + bytes <= owner->first + owner->second;
}

[[noreturn]] void fail(const char* what) {
  std::fprintf(stderr, "CUDA stand-in: %s\n", what);
  std::abort();
}

struct Fiber {
  static constexpr std::size_t stack_bytes = 32768;

  ucontext_t context{};
  std::vector<char> stack = std::vector<char>(stack_bytes);
  bool finished = false;
};

ucontext_t scheduler;
const void* scheduler_stack = nullptr;
std::size_t scheduler_stack_bytes = 0;
Fiber* running = nullptr;
const std::function<void()>* current_kernel = nullptr;

/// AddressSanitizer must be told of each change of stack.
void leave_for([[maybe_unused]] const void* stack, [[maybe_unused]] std::size_t bytes,
               [[maybe_unused]] void** own_state) {
#if DEEPNORM_SANITIZE
  __sanitizer_start_switch_fiber(own_state, stack, bytes);
#endif
}

void arrive([[maybe_unused]] void* own_state, [[maybe_unused]] bool from_scheduler) {
#if DEEPNORM_SANITIZE
  __sanitizer_finish_switch_fiber(own_state, from_scheduler ? &scheduler_stack : nullptr,
                                  from_scheduler ? &scheduler_stack_bytes : nullptr);
#endif
}

void pause_fiber() {
  void* state = nullptr;
  leave_for(scheduler_stack, scheduler_stack_bytes, &state);
  swapcontext(&running->context, &scheduler);
  arrive(state, true);
}

/// A fiber serves the same thread of one block after another.
void fiber_main() {
  arrive(nullptr, true);
  while (true) {
    (*current_kernel)();
    running->finished = true;
    pause_fiber();
  }
}

/// Runs a thread to its next barrier or its end, and returns whether it ended.
bool resume(unsigned thread) {
  static std::map<unsigned, Fiber> fibers;
  const auto [place, is_new] = fibers.try_emplace(thread);
  running = &place->second;
  if (is_new) {
    getcontext(&running->context);
    running->context.uc_stack = {running->stack.data(), 0, Fiber::stack_bytes};
    makecontext(&running->context, fiber_main, 0);
    // Else AddressSanitizer forgets what it knows of the stack at every switch.
    running->context.uc_stack = {};
  }
  running->finished = false;
  threadIdx = dim3(thread, 0);
  void* state = nullptr;
  leave_for(running->stack.data(), Fiber::stack_bytes, &state);
  swapcontext(&scheduler, &running->context);
  arrive(state, false);
  const bool finished = running->finished;
  running = nullptr;
  return finished;
}

/// Threads run in an order that alternates between blocks, so a missing barrier gives a wrong
/// result in one of the two.
void run_block(unsigned threads) {
  static bool backwards = false;
  backwards = !backwards;
  const auto thread_at = [&](unsigned turn) { return backwards ? threads - 1 - turn : turn; };
  if (resume(thread_at(0))) {
    // It met no barrier, so the others may not either, and need no fibers.
    for (unsigned turn = 1; turn < threads; ++turn) {
      threadIdx = dim3(thread_at(turn), 0);
      (*current_kernel)();
    }
    return;
  }
  for (bool finished = false; true; finished = resume(thread_at(0))) {
    for (unsigned turn = 1; turn < threads; ++turn) {
      if (resume(thread_at(turn)) != finished) fail("only some threads reach a barrier");
    }
    if (finished) return;
  }
}

}  // namespace

cudaError_t run_grid(dim3 grid, dim3 block, const std::function<void()>& kernel) {
  if (grid.x == 0 || grid.y == 0 || grid.y > 65535 || block.x > 1024 || block.y != 1) {
    return cudaErrorInvalidConfiguration;
  }
  ++device.launches;
  current_kernel = &kernel;
  gridDim = grid;
  for (unsigned y = 0; y < grid.y; ++y) {
    for (unsigned x = 0; x < grid.x; ++x) {
      blockIdx = dim3(x, y);
      run_block(block.x);
    }
  }
  return device.launch;
}

}  // namespace standin

void __syncthreads() {  // NOLINT(bugprone-reserved-identifier)
  if (standin::running == nullptr) standin::fail("only some threads reach a barrier");
  standin::pause_fiber();
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "an error in the stand-in";
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return standin::device.discovery;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  std::snprintf(properties->name, sizeof properties->name, "stand-in");
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  *total = standin::device.capacity;
  *free = *total - standin::bytes_in_use();
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, std::size_t bytes) {
  const std::size_t in_use = standin::bytes_in_use() + bytes;
  if (in_use > standin::device.capacity) return cudaErrorMemoryAllocation;
  standin::device.peak_bytes = std::max(standin::device.peak_bytes, in_use);
  // All ones is NaN, so a read of memory that was never written shows in the result.
  *memory = std::memset(std::malloc(bytes), 0xFF, bytes);
  standin::allocations[static_cast<const char*>(*memory)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  if (standin::allocations.erase(static_cast<const char*>(memory)) == 0)
    return cudaErrorInvalidValue;
  std::free(memory);
  return cudaSuccess;
}

cudaError_t cudaMemcpy2D(void* to, std::size_t to_pitch, const void* from, std::size_t from_pitch,
                         std::size_t width, std::size_t height, cudaMemcpyKind kind) {
  const bool uploads = kind == cudaMemcpyHostToDevice;
  if (width > to_pitch || width > from_pitch ||
      standin::on_device(to, (height - 1) * to_pitch + width) != uploads ||
      standin::on_device(from, (height - 1) * from_pitch + width) == uploads) {
    return cudaErrorInvalidValue;
  }
  ++standin::device.copies;
  for (std::size_t row = 0; row < height; ++row) {
    std::memcpy(static_cast<char*>(to) + row * to_pitch,
                static_cast<const char*>(from) + row * from_pitch, width);
  }
  return cudaSuccess;
}
