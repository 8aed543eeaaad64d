#include "formats/safetensors.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "deepnorm/error.hpp"
#include "formats/files.hpp"
#include "formats/json.hpp"
#include "support/numbers.hpp"
#include "support/text.hpp"

namespace deepnorm {
namespace {

std::ifstream open_weights(const std::string& path) {
  std::error_code ignored;
  if (is_stream(path) || std::filesystem::is_directory(path, ignored)) {
    throw InputError(in_quotes(path) + " is not a plain file. Give a saved .safetensors file.");
  }
  std::ifstream file(path, std::ios::binary);
  if (!file) refuse_file("read", path, errno);
  return file;
}

std::string read_up_to(std::ifstream& file, std::int64_t offset, std::size_t count) {
  std::string bytes(count, '\0');
  file.clear();
  file.seekg(offset).read(bytes.data(), std::ssize(bytes));
  bytes.resize(file.gcount());
  return bytes;
}

/// A zip archive's first header has the length of the name at byte 26, and the name at byte 30.
std::string_view first_zip_member(std::string_view start) {
  if (start.size() < 30) return {};
  std::uint16_t length = 0;
  std::memcpy(&length, &start[26], sizeof length);
  return start.substr(30, length);
}

[[noreturn]] void refuse_other_format(const std::string& path, std::string_view start) {
  const std::string source = in_quotes(path);
  require_contents(path, start);
  const bool is_zip = start.starts_with("PK\x03\x04");
  const std::string extension = std::filesystem::path(path).extension();
  if (is_zip && (extension == ".npz" || first_zip_member(start).ends_with(".npy"))) {
    throw InputError(fmt::format(
        "{} is a NumPy .npz archive, not safetensors. Convert it with:\npython -c \"import sys, "
        "numpy, safetensors.numpy as s; s.save_file({{k: v.copy() for k, v in "
        "numpy.load(sys.argv[1]).items()}}, sys.argv[1] + '.safetensors')\" {}",
        source, shell_word(path)));
  }
  if ((is_zip && extension != ".keras") ||
      (start.size() > 8 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5)) {
    throw InputError(
        fmt::format("{} is {}, not safetensors. Convert it with:\npython -c \"import sys, torch, "
                    "safetensors.torch as s; s.save_file({{k: v.contiguous().clone() for k, v in "
                    "torch.load(sys.argv[1], 'cpu', weights_only=True).items()}}, sys.argv[1] + "
                    "'.safetensors')\" {}",
                    source,
                    is_zip && !first_zip_member(start).ends_with(".pkl")
                        ? "a zip archive, such as torch.save writes"
                        : "a PyTorch pickle",
                    shell_word(path)));
  }
  throw InputError(fmt::format(
      "{} is {}. Save the weights with safetensors.torch.save_file.", source,
      start.size() <= 8 ? "cut short, or not a safetensors file" : "not a safetensors file"));
}

/// Hands `use` the tensor's bytes in pieces of whole values.
template <class Use>
void stream_bytes(const StoredTensor& tensor, Use use) {
  const std::int64_t bytes = tensor.elements * static_cast<std::int64_t>(tensor.type->bits / 8);
  // Small enough to stay in the cache between the read and the sums.
  const std::int64_t chunk = std::min<std::int64_t>(bytes, 256 << 10);
  std::vector<char> buffer(chunk);
  std::ifstream file = open_weights(tensor.path);
  file.seekg(tensor.offset);
  for (std::int64_t done = 0; done < bytes; done += chunk) {
    const std::int64_t count = std::min(chunk, bytes - done);
    if (!file.read(buffer.data(), count)) {
      throw InputError(fmt::format("cannot read {} from {}. Is the file still being written?",
                                   in_quotes(tensor.name), in_quotes(tensor.path)));
    }
    use(std::string_view(buffer.data(), count));
  }
}

}  // namespace

std::vector<StoredTensor> read_safetensors_header(const std::string& path) {
  std::ifstream file = open_weights(path);
  const std::string source = in_quotes(path);
  const std::string start = read_up_to(file, 0, 1024);
  if (start.size() <= 8) refuse_other_format(path, start);
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), sizeof length);
  // White space may come before the header's brace, but is no sign of the format by itself.
  const bool is_padded = length <= max_header_bytes &&
                         std::string_view(" \t\r\n").find(start[8]) != std::string_view::npos;
  if (start[8] != '{' && !is_padded) refuse_other_format(path, start);
  if (length > max_header_bytes) {
    throw InputError(
        fmt::format("{} declares a header of {}, over the limit of {}. Save it again, in shards if "
                    "it is whole.",
                    source, bytes_text(static_cast<double>(length)), bytes_text(max_header_bytes)));
  }
  const std::string text = read_up_to(file, sizeof length, length);
  if (text.size() < length) {
    throw InputError(source + " is cut short inside its header. Save or download it again.");
  }
  return parse_safetensors_header(text, path, static_cast<std::int64_t>(sizeof length + length),
                                  file.seekg(0, std::ios::end).tellg());
}

std::vector<Moments> read_moments(const StoredTensor& tensor,
                                  const std::vector<std::int64_t>& stretches) {
  const Dtype dtype = tensor.dtype.value();
  const auto size = static_cast<std::int64_t>(bytes_of(dtype));
  std::vector<Moments> moments(stretches.size());
  std::size_t stretch = 0;
  std::int64_t left_in_stretch = stretches.front();
  stream_bytes(tensor, [&](std::string_view bytes) {
    const std::int64_t count = std::ssize(bytes) / size;
    for (std::int64_t at = 0; at < count;) {
      const std::int64_t taken = std::min(left_in_stretch, count - at);
      moments[stretch].add(bytes.data() + at * size, taken, dtype);
      at += taken;
      left_in_stretch -= taken;
      if (left_in_stretch > 0) continue;
      stretch = (stretch + 1) % stretches.size();
      left_in_stretch = stretches[stretch];
    }
  });
  return moments;
}

bool repeats(const StoredTensor& tensor) {
  std::ifstream file = open_weights(tensor.path);
  const auto size = static_cast<std::int64_t>(tensor.type->bits / 8);
  const std::int64_t columns = tensor.shape.back();
  const auto values = [&](std::int64_t first, std::int64_t count) {
    return read_up_to(file, tensor.offset + first * size, count * size);
  };
  for (const std::int64_t parts : {2, 3, 5, 7}) {
    for (const std::int64_t whole : {tensor.elements, columns}) {
      const std::int64_t lines = whole == columns ? columns : tensor.elements / columns;
      const std::int64_t count = std::min<std::int64_t>(32, whole / parts);
      if (lines % parts != 0 || count < 4) continue;
      const std::string first = values(0, count);
      // A constant repeats too, and is another fault.
      if (first.substr(size) != first.substr(0, first.size() - size) &&
          first == values(whole / parts, count))
        return true;
    }
  }
  return false;
}

bool holds_non_finite(const StoredTensor& tensor) {
  const StoredType& type = *tensor.type;
  if (type.name == "C64") {
    Moments parts;
    stream_bytes(tensor, [&](std::string_view bytes) {
      parts.add(bytes.data(), bytes.size() / sizeof(float), Dtype::f32);
    });
    return !std::isfinite(parts.squares);
  }
  if (type.not_finite_mask == 0) return false;
  bool found = false;
  stream_bytes(tensor, [&](std::string_view bytes) {
    found = found || has_byte(bytes, type.not_finite_mask, type.not_finite_bits);
  });
  return found;
}

std::string safetensors_bytes(const std::vector<NamedTensor>& tensors, const Json& metadata) {
  Json texts = Json::object();
  for (const auto& item : metadata.items()) {
    const Json& value = item.value();
    if (!value.is_null()) texts[item.key()] = value.is_string() ? value : Json(json_text(value));
  }
  // Appending, since the look-up of an ordered object is linear.
  Json::object_t entries{{"__metadata__", texts}};
  std::vector<float> data;
  for (const NamedTensor& tensor : tensors) {
    const std::size_t begin = data.size() * sizeof(float);
    data.insert(data.end(), tensor.values.begin(), tensor.values.end());
    entries.emplace_back(tensor.name, Json{{"dtype", "F32"},
                                           {"shape", tensor.shape},
                                           {"data_offsets", {begin, data.size() * sizeof(float)}}});
  }
  std::string header = json_text(std::move(entries));
  // Readers that map the file need the data aligned.
  header.append((8 - header.size() % 8) % 8, ' ');
  const std::uint64_t length = header.size();
  return (std::string(reinterpret_cast<const char*>(&length), sizeof length) + header)
      .append(reinterpret_cast<const char*>(data.data()), data.size() * sizeof(float));
}

}  // namespace deepnorm
