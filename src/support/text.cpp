#include "support/text.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>

namespace deepnorm {
namespace {

/// The bytes of the printable character that starts `text`, or 0 if there is none.
std::size_t printable_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7F ? 1 : 0;
  if (lead < 0xC2 || lead > 0xF4) return 0;
  const std::size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  if (text.size() < length) return 0;
  unsigned code = lead & (0x7FU >> length);
  for (std::size_t i = 1; i < length; ++i) {
    const auto next = static_cast<unsigned char>(text[i]);
    if ((next & 0xC0U) != 0x80) return 0;
    code = (code << 6U) | (next & 0x3FU);
  }
  const unsigned least = length == 2 ? 0xA0 : length == 3 ? 0x800 : 0x10000;
  const bool surrogate = code >= 0xD800 && code <= 0xDFFF;
  const bool reorders = (code >= 0x202A && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
  const bool noncharacter = code == 0xFFFE || code == 0xFFFF;
  return code < least || code > 0x10FFFF || surrogate || reorders || noncharacter ? 0 : length;
}

}  // namespace

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  while (true) {
    const std::size_t end = text.find(separator);
    std::string_view piece = text.substr(0, end);
    while (piece.starts_with(' ')) piece.remove_prefix(1);
    while (piece.ends_with(' ')) piece.remove_suffix(1);
    pieces.push_back(piece);
    if (end == std::string_view::npos) return pieces;
    text.remove_prefix(end + 1);
  }
}

std::string join(const std::vector<std::string>& pieces, std::string_view separator) {
  return fmt::format("{}", fmt::join(pieces, separator));
}

std::string fold_name(std::string_view name) {
  std::string folded;
  for (const char letter : name) {
    if (letter == '-' || letter == '_' || letter == ' ') continue;
    folded += letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  }
  return folded;
}

std::string printable(std::string_view text) {
  std::string safe;
  while (!text.empty()) {
    const std::size_t length = printable_length(text);
    if (length == 0) safe += fmt::format("\\x{:02x}", static_cast<unsigned char>(text.front()));
    safe += text.substr(0, length);
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return safe;
}

std::string in_quotes(std::string_view text) {
  constexpr std::size_t longest = 200;
  return fmt::format("'{}{}'", printable(text.substr(0, longest)),
                     text.size() > longest ? "..." : "");
}

std::string shell_word(std::string_view text) {
  const auto is_plain = [](unsigned char c) {
    return (c < 0x80 && std::isalnum(c) != 0) || c == '.' || c == '-' || c == '/' || c == ',' ||
           c == '_';
  };
  if (!text.empty() && std::all_of(text.begin(), text.end(), is_plain)) return std::string(text);
  // Only $'...' has escapes for the other bytes.
  const bool has_escapes = printable(text) != text;
  std::string word;
  for (const char letter : text) {
    if (has_escapes && (letter == '\'' || letter == '\\')) word += '\\';
    word += letter == '\'' && !has_escapes ? std::string("'\\''") : std::string(1, letter);
  }
  return (has_escapes ? "$'" : "'") + printable(word) + "'";
}

std::string flag_words(const std::string& flag, std::string_view value) {
  return ' ' + flag + (value.starts_with('-') ? '=' : ' ') + shell_word(value);
}

std::string toned(const std::string& word, Tone tone) {
  return fmt::format("\x1b[1;{}m{}\x1b[0m", static_cast<int>(tone), word);
}

std::string without_colour(std::string text) {
  for (std::size_t at = 0; (at = text.find('\x1b', at)) != std::string::npos;)
    text.erase(at, text.find('m', at) - at + 1);
  return text;
}

std::string counted(long long count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace deepnorm
