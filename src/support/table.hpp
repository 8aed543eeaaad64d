#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace deepnorm {

using Row = std::vector<std::string>;

/// Rows in aligned columns, indented by two spaces. `alignment` has an `l` or `r` for each column;
/// its last letter holds for any further ones. Colour codes take no width.
std::string table_text(const std::vector<Row>& rows, std::string_view alignment);

/// Breaks a paragraph into lines of at most 100 columns, each ending in a newline. Lines after the
/// first are indented by `hang`.
std::string wrapped(std::string_view paragraph, std::size_t hang = 0);

/// Rows as RFC 4180 CSV.
std::string csv_text(const std::vector<Row>& rows);
/// A number that round-trips; empty if it is not finite.
std::string csv_number(double value);
/// A user's text, made printable, with a `'` before it if a spreadsheet would run it as a formula.
std::string csv_label(const std::string& text);

}  // namespace deepnorm
