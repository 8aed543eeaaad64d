#include "support/numbers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "support/text.hpp"

namespace deepnorm {
namespace {

template <class Number>
std::optional<Number> parse_all(std::string_view text) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  while (text.ends_with(' ')) text.remove_suffix(1);
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || end != text.data() + text.size()) return std::nullopt;
  return value;
}

}  // namespace

std::optional<std::uint64_t> parse_unsigned(std::string_view text) {
  return parse_all<std::uint64_t>(text);
}

std::optional<double> parse_real(std::string_view text) {
  const std::optional<double> value = parse_all<double>(text);
  return value && std::isfinite(*value) ? value : std::nullopt;
}

std::optional<double> parse_bytes(std::string_view text) {
  const std::size_t digits = text.find_last_of("0123456789.") + 1;
  const std::optional<double> count = parse_real(text.substr(0, digits));
  std::string unit = fold_name(text.substr(digits));
  if (unit.ends_with('b')) unit.pop_back();
  if (!count || unit.empty()) return count;
  const std::size_t prefix = std::string_view("kmgt").find(unit.front());
  if (prefix == std::string_view::npos || (unit.size() > 1 && unit.substr(1) != "i")) {
    return std::nullopt;
  }
  return *count * std::pow(unit.size() == 1 ? 1000.0 : 1024.0, static_cast<double>(prefix + 1));
}

double rounded(double value, int digits) {
  return parse_real(fmt::format("{:.{}e}", value, digits - 1)).value_or(value);
}

std::string bytes_text(double bytes) {
  constexpr std::array units{"B", "kB", "MB", "GB", "TB", "PB"};
  std::size_t unit = 0;
  for (; bytes >= 999.5 && unit + 1 < units.size(); ++unit) bytes /= 1000;
  return fmt::format("{:.3g} {}", bytes, units.at(unit));
}

std::string duration_text(double seconds) {
  const long long whole = std::llround(std::min(seconds, 1e12));
  if (whole < 90) return fmt::format("{} s", whole);
  if (whole < 5400) return fmt::format("{} min {} s", whole / 60, whole % 60);
  return fmt::format("{} h {} min", whole / 3600, whole / 60 % 60);
}

std::string significant(double value, int digits) {
  if (!std::isfinite(value)) return "not finite";
  if (value == 0) return "0";
  std::string scientific = fmt::format("{:.{}e}", value, digits - 1);
  const int exponent = std::stoi(scientific.substr(scientific.find('e') + 1));
  if (exponent < -4 || exponent >= 10) return scientific;
  return fmt::format("{:.{}f}", value, std::max(0, digits - 1 - exponent));
}

}  // namespace deepnorm
