#pragma once

#include "formats/safetensors.hpp"

namespace deepnorm {

struct Checkpoint {
  std::vector<StoredTensor> tensors;
  /// By the names of those that were given, such as model-00001-of-00003.safetensors.
  std::int64_t missing_shards = 0;
};

/// The tensors of one model. Each path is a .safetensors file, a JSON index of shards, or a folder
/// that holds either. Throws InputError if a file is bad, or a name stands twice.
Checkpoint open_checkpoint(const std::vector<std::string>& paths);

}  // namespace deepnorm
