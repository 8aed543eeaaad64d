#include "cli/arguments.hpp"

#include <fmt/format.h>

#include <utility>

#include "deepnorm/error.hpp"
#include "formats/numbers.hpp"
#include "theory/text.hpp"

namespace deepnorm {
namespace {

/// The depths are better known by their short names.
std::string shown_name(std::string_view flag) {
  if (flag == "--encoder-layers") return "-N (--encoder-layers)";
  if (flag == "--decoder-layers") return "-M (--decoder-layers)";
  return std::string(flag);
}

std::int64_t whole_number(std::string_view flag, std::string_view text, std::int64_t least,
                          std::int64_t most) {
  const std::optional<std::uint64_t> value = parse_unsigned(text);
  if (!value || std::cmp_less(*value, least) || std::cmp_greater(*value, most)) {
    throw InputError(fmt::format("{} is {}. Give a whole number from {} to {}, in plain digits.",
                                 shown_name(flag), in_quotes(text), least, most));
  }
  return static_cast<std::int64_t>(*value);
}

}  // namespace

Arguments::Arguments(std::map<std::string, std::string> values, std::vector<std::string> files)
    : values_(std::move(values)), files_(std::move(files)) {}

std::optional<std::string> Arguments::text(const std::string& flag) const {
  return has(flag) ? std::optional(values_.at(flag)) : std::nullopt;
}

std::optional<std::int64_t> Arguments::whole(const std::string& flag, std::int64_t least,
                                             std::int64_t most) const {
  if (!has(flag)) return std::nullopt;
  return whole_number(flag, values_.at(flag), least, most);
}

std::vector<std::int64_t> Arguments::wholes(const std::string& flag, std::int64_t least,
                                            std::int64_t most) const {
  std::vector<std::int64_t> numbers;
  if (!has(flag)) return numbers;
  for (const std::string_view piece : split(values_.at(flag), ',')) {
    numbers.push_back(whole_number(flag, piece, least, most));
  }
  return numbers;
}

std::optional<double> Arguments::positive(const std::string& flag) const {
  if (!has(flag)) return std::nullopt;
  const std::optional<double> value = parse_real(values_.at(flag));
  if (!value || *value <= 0) {
    throw InputError(fmt::format("{} is {}. Give a positive, finite number, such as 0.5 or 1e-3.",
                                 flag, in_quotes(values_.at(flag))));
  }
  return value;
}

void Arguments::forbid_together(const std::string& first, const std::string& second) const {
  if (has(first) && has(second)) {
    throw InputError(fmt::format("{} and {} cannot be used together here. Keep one.",
                                 shown_name(first), shown_name(second)));
  }
}

}  // namespace deepnorm
