#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "formats/dtype.hpp"

namespace deepnorm {

struct NamedTensor {
  std::string name;
  std::vector<std::int64_t> shape;
  /// Row by row.
  std::vector<double> values;
};

/// A whole .safetensors file, with each value rounded to the nearest of `dtype`. Throws
/// std::invalid_argument if a tensor's values do not fill its shape.
std::string safetensors_bytes(
    const std::vector<NamedTensor>& tensors, Dtype dtype,
    const std::vector<std::pair<std::string, std::string>>& metadata = {});

}  // namespace deepnorm
