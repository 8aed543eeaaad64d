#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace deepnorm {

/// Splits at every `separator` and trims the spaces around each piece. Empty pieces are kept.
std::vector<std::string_view> split(std::string_view text, char separator);
std::string join(const std::vector<std::string>& pieces, std::string_view separator);
/// Joins `text_of(item)`, which may name a member.
template <class Items, class Text>
std::string join(const Items& items, std::string_view separator, Text text_of) {
  std::vector<std::string> pieces;
  pieces.reserve(items.size());
  for (const auto& item : items) pieces.emplace_back(std::invoke(text_of, item));
  return join(pieces, separator);
}
/// Lower case without `-`, `_` and spaces, so that `Pre-LN` equals `preln`.
std::string fold_name(std::string_view name);
/// Text that is safe on a terminal: control characters and invalid UTF-8 become `\xNN`.
std::string printable(std::string_view text);
/// A user's value for a message: printable, in quotes, and cut short if it is long.
std::string in_quotes(std::string_view text);
/// One printable word that a shell reads as exactly these bytes.
std::string shell_word(std::string_view text);
/// A flag and its value as they are typed, after a space.
std::string flag_words(const std::string& flag, std::string_view value);

enum class Tone { good = 32, bad = 31, unsure = 33 };
/// `word` in green, red or yellow.
std::string toned(const std::string& word, Tone tone);
std::string without_colour(std::string text);

/// "1 layer", "2 layers".
std::string counted(long long count, std::string_view noun);

}  // namespace deepnorm
