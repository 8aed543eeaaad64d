#include "support/table.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "support/text.hpp"

namespace deepnorm {
namespace {

std::size_t display_width(std::string_view text) {
  const std::string plain = without_colour(std::string(text));
  const auto starts_character = [](unsigned char byte) { return (byte & 0xC0U) != 0x80; };
  return std::count_if(plain.begin(), plain.end(), starts_character);
}

std::string csv_cell(const std::string& text) {
  if (text.find_first_of(",\"\r\n") == std::string::npos) return text;
  std::string cell = "\"";
  for (const char letter : text) cell.append(letter == '"' ? 2 : 1, letter);
  return cell + '"';
}

}  // namespace

std::string table_text(const std::vector<Row>& rows, std::string_view alignment) {
  std::vector<std::size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::max(widths[i], display_width(row[i]));
    }
  }
  std::string text;
  for (const Row& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - display_width(row[i]), ' ');
      const bool left = alignment[std::min(i, alignment.size() - 1)] == 'l';
      line += "  " + (left ? row[i] + padding : padding + row[i]);
    }
    text += line.erase(line.find_last_not_of(' ') + 1) + '\n';
  }
  return text;
}

std::string wrapped(std::string_view paragraph, std::size_t hang) {
  constexpr std::size_t columns = 100;
  std::string text;
  std::string line(std::min(paragraph.find_first_not_of(' '), paragraph.size()), ' ');
  bool starts_line = true;
  for (const std::string_view word : split(paragraph.substr(line.size()), ' ')) {
    if (!starts_line && display_width(line) + 1 + display_width(word) > columns) {
      text += line + '\n';
      line.assign(hang, ' ');
    } else if (!starts_line) {
      line += ' ';
    }
    line += word;
    starts_line = false;
  }
  return text + line + '\n';
}

std::string csv_text(const std::vector<Row>& rows) {
  std::string text;
  for (const Row& row : rows) text += join(row, ",", csv_cell) + '\n';
  return text;
}

std::string csv_number(double value) {
  return std::isfinite(value) ? fmt::format("{}", value) : "";
}

std::string csv_label(const std::string& text) {
  const std::size_t first = text.find_first_not_of(' ');
  const bool is_formula = first != std::string::npos && text.find_first_of("=+-@") == first;
  return (is_formula ? "'" : "") + printable(text);
}

}  // namespace deepnorm
