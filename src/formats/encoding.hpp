#pragma once

#include <string>

namespace deepnorm {

/// Converts a file's bytes to UTF-8 with no byte-order mark, and `\n` for a lone `\r`. It knows
/// UTF-16 and UTF-32 by their mark, or by the zeros in an ASCII first character. Bytes that are not
/// valid UTF-8 are taken as Windows-1252.
std::string to_utf8(std::string bytes);

}  // namespace deepnorm
