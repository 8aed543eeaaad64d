#include "formats/text_sample.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "deepnorm/error.hpp"
#include "formats/files.hpp"
#include "support/text.hpp"

namespace deepnorm {

TextSample sample_text(const std::string& path, std::int64_t least_bytes) {
  if (is_stream(path) && !std::filesystem::is_directory(path)) {
    throw InputError(in_quotes(path) +
                     " is a pipe or a device, and cannot be sampled. Save it to a file.");
  }
  std::error_code error;
  const auto size = static_cast<std::int64_t>(std::filesystem::file_size(path, error));
  if (error) throw InputError(fmt::format("cannot read {}: {}.", in_quotes(path), error.message()));
  if (size < least_bytes) {
    if (size > 0) require_contents(path, "?" + read_file(path, least_bytes));
    throw InputError(
        fmt::format("{} has {}, and training on it takes at least {}. Give a longer file.",
                    in_quotes(path), counted(size, "byte"), least_bytes));
  }
  constexpr std::int64_t one_in = 10;
  // Several held-out pieces, so that they do not all come from the file's end.
  const std::int64_t rounds = std::max((size - 1) / (one_in * max_text_piece_bytes) + 1,
                                       std::min<std::int64_t>(5, size / least_bytes));
  const std::int64_t pieces = std::min(max_text_pieces, one_in * rounds);
  TextSample sample{.file_bytes = size};
  std::ifstream file(path, std::ios::binary);
  for (std::int64_t i = 0; i < pieces; ++i) {
    std::string piece(std::min(size / pieces, max_text_piece_bytes), '\0');
    if (!file.seekg(size / pieces * i).read(piece.data(), std::ssize(piece))) {
      throw InputError(fmt::format("cannot read {}: {}.", in_quotes(path),
                                   file.eof() ? "it ends early" : std::strerror(errno)));
    }
    (i % one_in == one_in - 1 ? sample.held_out : sample.training).push_back(std::move(piece));
  }
  return sample;
}

}  // namespace deepnorm
