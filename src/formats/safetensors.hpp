#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/json_field.hpp"
#include "formats/moments.hpp"

namespace deepnorm {

/// Of a file's header, and of an index file.
inline constexpr std::size_t max_header_bytes = 16'000'000;

/// Any of the format's types.
struct StoredType {
  std::string_view name;
  std::uint64_t bits = 0;
  /// An 8-bit float is not finite if its bits under the mask are these. Other types have no mask.
  std::uint8_t not_finite_mask = 0;
  std::uint8_t not_finite_bits = 0;
};

struct StoredTensor {
  std::string name;
  std::vector<std::int64_t> shape{};
  std::int64_t elements = 1;
  /// Empty for integers, 8-bit floats and the like, whose moments are never taken.
  std::optional<Dtype> dtype{};
  std::string path{};
  /// Of the first value, from the start of the file.
  std::int64_t offset = 0;
  const StoredType* type = nullptr;
};

/// A .safetensors file's tensors, in the order of their data, which stays on disk. Throws
/// InputError if it is another kind of file, is cut short, or its header does not fit its data.
std::vector<StoredTensor> read_safetensors_header(const std::string& path);
/// Its part that takes the JSON: all that the safetensors library takes, and no other. The data
/// lies from `data_start` to the end of the file.
std::vector<StoredTensor> parse_safetensors_header(std::string_view text, const std::string& path,
                                                   std::int64_t data_start,
                                                   std::int64_t file_bytes);

/// Streams a tensor of floats through a small buffer. Its values are dealt in turn to stretches of
/// the given positive lengths, over and over, and each stretch has its own moments.
std::vector<Moments> read_moments(const StoredTensor& tensor,
                                  const std::vector<std::int64_t>& stretches);

/// Whether a matrix's rows, or its columns, begin again after a half, a third, a fifth or a
/// seventh.
bool repeats(const StoredTensor& tensor);

/// Streams a tensor that has no `dtype`, and says whether it holds NaN or infinity.
bool holds_non_finite(const StoredTensor& tensor);

struct Checkpoint {
  std::vector<StoredTensor> tensors;
  /// By the names of those that were given, such as model-00001-of-00003.safetensors.
  std::int64_t missing_shards = 0;
};

/// The tensors of one model. Each path is a .safetensors file, a JSON index of shards, or a folder
/// that holds either. Throws InputError if a file is bad, or a name stands twice.
Checkpoint open_checkpoint(const std::vector<std::string>& paths);

struct NamedTensor {
  std::string name;
  std::vector<std::int64_t> shape;
  /// Row by row.
  std::vector<double> values;
};

/// A whole .safetensors file in float32. The format takes only strings as metadata.
std::string safetensors_bytes(const std::vector<NamedTensor>& tensors, const Json& metadata);

}  // namespace deepnorm
