#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "deepnorm/error.hpp"
#include "deepnorm/model.hpp"

namespace deepnorm {
namespace {

std::int64_t greatest_divisor(std::int64_t number, std::int64_t most) {
  std::int64_t divisor = std::min(number, most);
  while (number % divisor != 0) --divisor;
  return divisor;
}

}  // namespace

void Shape::validate() const {
  if (width < 1 || width > max_width || ffn < 1 || ffn > max_ffn || heads < 1) {
    throw InputError(fmt::format(
        "width {}, feed-forward {} and {} heads are out of range. The width is 1 to {}, the "
        "feed-forward width 1 to {}, and there is at least one head.",
        width, ffn, heads, max_width, max_ffn));
  }
  if (!head_size && width % heads != 0) {
    throw InputError(
        fmt::format("{} heads do not divide the width {}. Use --heads {} or --width {}.", heads,
                    width, greatest_divisor(width, heads), (width / heads + 1) * heads));
  }
  if (key_value_heads() < 1 || size_of_head() < 1 || size_of_head() > max_ffn / heads) {
    throw InputError(fmt::format(
        "--kv-heads and --head-size must be positive, and the heads together at most {} wide.",
        max_ffn));
  }
  if (heads % key_value_heads() != 0) {
    throw InputError(
        fmt::format("{} key and value heads do not divide the {} heads. Use --kv-heads {}.",
                    *kv_heads, heads, greatest_divisor(heads, *kv_heads)));
  }
  if (positions == Positions::rotary && size_of_head() % 2 != 0) {
    throw InputError(
        fmt::format("rotary positions turn pairs of features, and the head size is {}. Use "
                    "--head-size {}, or --positions none.",
                    size_of_head(), size_of_head() + 1));
  }
}

Shape Shape::at_width(std::int64_t other) const {
  if (other == width) return *this;
  if (other < 1 || other > max_width || heads * other % width != 0) {
    throw InputError(fmt::format(
        "--widths has {}, which gives no whole number of heads of size {}. Give multiples of {}, "
        "or more --heads.",
        other, size_of_head(), width / std::gcd(width, heads)));
  }
  Shape shape = *this;
  shape.width = other;
  shape.ffn = std::max<std::int64_t>(1, (ffn * other + width / 2) / width);
  shape.heads = heads * other / width;
  // Too few heads share their keys as nearly as they can in the same ratio.
  shape.kv_heads = shape.heads / std::gcd(heads / key_value_heads(), shape.heads);
  shape.head_size = size_of_head();
  shape.validate();
  return shape;
}

Shape Shape::narrowed(std::int64_t narrow_width) const {
  validate();
  // More would leave each head under eight features, where its softmax and its norm act otherwise.
  const std::int64_t most_heads = std::max<std::int64_t>(1, narrow_width / 8);
  if (width <= narrow_width) return *this;
  const auto scaled = [&](std::int64_t size, std::int64_t parts) {
    return std::max<std::int64_t>(1, std::llround(static_cast<double>(size * narrow_width) /
                                                  static_cast<double>(width * parts)));
  };
  const std::int64_t group = std::min(heads / key_value_heads(), most_heads);
  Shape narrow = *this;
  narrow.width = narrow_width;
  narrow.ffn = scaled(ffn, 1);
  // Heads keep their size where they can.
  narrow.kv_heads =
      std::min(key_value_heads(), std::max<std::int64_t>(group > 2 ? 1 : 2, scaled(heads, group)));
  narrow.heads = group * *narrow.kv_heads;
  narrow.head_size = 2 * scaled(heads * size_of_head(), 2 * narrow.heads);
  return narrow;
}

}  // namespace deepnorm
