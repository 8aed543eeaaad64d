#pragma once

#include <bit>
#include <cstddef>

#include "theory/names.hpp"

namespace deepnorm {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

enum class Dtype { f64, f32, f16, bf16 };
/// As a safetensors header spells them.
inline Spellings spellings(Dtype) { return {"F64", "F32", "F16", "BF16"}; }

constexpr std::size_t bytes_of(Dtype dtype) {
  return dtype == Dtype::f64 ? 8 : dtype == Dtype::f32 ? 4 : 2;
}

}  // namespace deepnorm
