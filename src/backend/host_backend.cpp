#include "backend/host_backend.hpp"

#include <sys/mman.h>

#include <cstdlib>
#include <new>

namespace deepnorm {

Memory allocate_host(std::size_t bytes) {
  constexpr std::size_t huge_page = std::size_t{2} << 20U;
  constexpr std::size_t cache_line = 64;
  void* memory = nullptr;
  if (posix_memalign(&memory, bytes >= huge_page ? huge_page : cache_line, bytes) != 0) {
    throw std::bad_alloc();
  }
#ifdef MADV_HUGEPAGE
  // Faulting a tape in by 4 kB pages takes as long as computing it. This is only a hint.
  if (bytes >= huge_page) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return {memory, [](void* block) { std::free(block); }};
}

}  // namespace deepnorm
