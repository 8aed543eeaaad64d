#pragma once

#include <string>
#include <string_view>

#include "formats/json_field.hpp"

namespace deepnorm {

/// `path`, or the config inside it if it is a folder.
std::string config_in(const std::string& path);
/// Reads JSON, YAML or TOML. The file is opened once, so it may be a pipe.
JsonField read_config_file(const std::string& path);

/// Each takes UTF-8, and throws an InputError that begins with `source`.
JsonField parse_yaml(const std::string& text, const std::string& source);
JsonField parse_toml(std::string_view text, const std::string& source);
/// A parser's time and memory follow the count of values, which commas and opening brackets bound.
void require_config_size(std::string_view text, const std::string& source, std::string_view format,
                         std::size_t max_bytes, std::size_t max_marks);

}  // namespace deepnorm
