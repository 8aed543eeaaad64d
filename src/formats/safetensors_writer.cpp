#include "formats/safetensors_writer.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "formats/json.hpp"

namespace deepnorm {
namespace {

template <class Value>
void append_bytes(std::string& bytes, Value value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

/// Rounds to a 16-bit float with `fraction_bits` after the point, ties to even.
std::uint16_t short_float(double value, int fraction_bits) {
  const int bias = (1 << (14 - fraction_bits)) - 1;
  const int infinity = (2 * bias + 1) << fraction_bits;
  int bits = std::isnan(value) ? infinity | (1 << (fraction_bits - 1)) : infinity;
  if (std::abs(value) < std::ldexp(2.0, bias)) {
    const int exponent = std::max(value == 0 ? -bias : std::ilogb(value), 1 - bias);
    // The leading 1 of the significand carries into the exponent field.
    bits = ((exponent + bias - 1) << fraction_bits) +
           static_cast<int>(std::nearbyint(std::ldexp(std::abs(value), fraction_bits - exponent)));
  }
  return static_cast<std::uint16_t>(std::signbit(value) ? bits | 0x8000 : bits);
}

void append_value(std::string& bytes, double value, Dtype dtype) {
  switch (dtype) {
    case Dtype::f64: return append_bytes(bytes, value);
    case Dtype::f32: return append_bytes(bytes, static_cast<float>(value));
    case Dtype::f16: return append_bytes(bytes, short_float(value, 10));
    case Dtype::bf16: return append_bytes(bytes, short_float(value, 7));
  }
}

}  // namespace

std::string safetensors_bytes(const std::vector<NamedTensor>& tensors, Dtype dtype,
                              const std::vector<std::pair<std::string, std::string>>& metadata) {
  Json::Object entries;
  if (!metadata.empty()) {
    entries.emplace_back("__metadata__", Json::Object(metadata.begin(), metadata.end()));
  }
  std::string data;
  for (const NamedTensor& tensor : tensors) {
    std::int64_t elements = 1;
    for (const std::int64_t size : tensor.shape) elements *= size;
    if (elements != std::ssize(tensor.values)) {
      throw std::invalid_argument("the values of " + tensor.name + " do not fill its shape.");
    }
    const std::int64_t begin = std::ssize(data);
    for (const double value : tensor.values) append_value(data, value, dtype);
    const std::vector<std::int64_t> offsets{begin, std::ssize(data)};
    entries.emplace_back(tensor.name, Json::object({{"dtype", name_of(dtype)},
                                                    {"shape", tensor.shape},
                                                    {"data_offsets", offsets}}));
  }
  std::string header = Json(std::move(entries)).dump();
  header.pop_back();
  // Readers that map the file need the data aligned.
  header.append((8 - header.size() % 8) % 8, ' ');
  std::string bytes;
  append_bytes(bytes, std::uint64_t{header.size()});
  return bytes + header + data;
}

}  // namespace deepnorm
