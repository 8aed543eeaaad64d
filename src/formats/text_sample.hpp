#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace deepnorm {

/// Pieces of equal length, spread evenly over a file of any bytes. Every tenth is held out.
struct TextSample {
  std::int64_t file_bytes = 0;
  std::vector<std::string> training{};
  std::vector<std::string> held_out{};
};

inline constexpr std::int64_t max_text_pieces = 250;
inline constexpr std::int64_t max_text_piece_bytes = 65'536;

/// Throws InputError if the file cannot be read in pieces, or has under `least_bytes`.
TextSample sample_text(const std::string& path, std::int64_t least_bytes);

}  // namespace deepnorm
