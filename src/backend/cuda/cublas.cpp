#include "backend/cuda/cublas.hpp"

#include <dlfcn.h>

#include <type_traits>

namespace deepnorm::gpu {
namespace {

Cublas load_cublas() {
  Cublas loaded;
  const std::string name = "libcublas.so." + std::to_string(CUBLAS_VER_MAJOR);
  void* library = dlopen(name.c_str(), RTLD_NOW);
  if (library == nullptr) library = dlopen((DEEPNORM_CUBLAS_FOLDER "/" + name).c_str(), RTLD_NOW);
  if (library == nullptr) {
    loaded.problem = "cuBLAS (" + name + ") is missing; install it, or add it to LD_LIBRARY_PATH";
    return loaded;
  }
  const auto find = [&](auto& function, const char* symbol) {
    function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(library, symbol));
    if (function == nullptr) loaded.problem = name + " lacks " + symbol;
  };
  find(loaded.create, "cublasCreate_v2");
  find(loaded.destroy, "cublasDestroy_v2");
  find(loaded.set_math_mode, "cublasSetMathMode");
  find(loaded.gemm, "cublasSgemmStridedBatched");
  return loaded;
}

}  // namespace

const Cublas& cublas() {
  static const Cublas loaded = load_cublas();
  return loaded;
}

}  // namespace deepnorm::gpu
