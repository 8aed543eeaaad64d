#include <algorithm>

#include "cublas_v2.h"

struct cublasContext {
  cublasMath_t mode = CUBLAS_DEFAULT_MATH;
};

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  *handle = new cublasContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  handle->mode = mode;
  return CUBLAS_STATUS_SUCCESS;
}

/// C = alpha·op(A)·op(B) + beta·C, column-major, where op(A) is m × k and op(B) is k × n. A leading
/// dimension is at least the stored matrix's rows, and C is not read if beta is 0.
cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t handle, cublasOperation_t transa,
                                         cublasOperation_t transb, int m, int n, int k,
                                         const float* alpha, const float* a, int lda,
                                         long long stride_a, const float* b, int ldb,
                                         long long stride_b, const float* beta, float* c, int ldc,
                                         long long stride_c, int batches) {
  // Stricter than cuBLAS: the back end must have asked for true float32.
  if (handle == nullptr || handle->mode != CUBLAS_PEDANTIC_MATH)
    return CUBLAS_STATUS_NOT_INITIALIZED;
  const bool plain_a = transa == CUBLAS_OP_N;
  const bool plain_b = transb == CUBLAS_OP_N;
  if (std::min({m, n, k, batches}) < 0 || lda < std::max(1, plain_a ? m : k) ||
      ldb < std::max(1, plain_b ? k : n) || ldc < std::max(1, m)) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  for (long long batch = 0; batch < batches; ++batch) {
    for (long long j = 0; j < n; ++j) {
      for (long long i = 0; i < m; ++i) {
        float sum = 0;
        for (long long p = 0; p < k; ++p) {
          sum += a[batch * stride_a + (plain_a ? i + p * lda : p + i * lda)] *
                 b[batch * stride_b + (plain_b ? p + j * ldb : j + p * ldb)];
        }
        float& result = c[batch * stride_c + i + j * ldc];
        result = *alpha * sum + (*beta == 0 ? 0 : *beta * result);
      }
    }
  }
  return CUBLAS_STATUS_SUCCESS;
}
